"""Some tiles with their masks drawn on them, read back from the files, to show labels that are out of place."""

import numpy as np
from PIL import Image

from callbacks import drawing
from engine.preparation.folder import Folder
from engine.preparation.indexes import Row
from engine.preparation.records import IMAGE, MASK
from imagery import IGNORE, open_classes, open_raster
from imagery.classes import BACKGROUND, Classes
from imagery.labels import RasterLabels
from imagery.preprocessing import evenly_spaced
from imagery.raster_file import Window

CONTACT_SHEET = "contact_sheet.png"
PANELS, ACROSS = 12, 4
SIDE = 256  # Never reduced: a shift of two pixels must show.
LONGEST_TITLE = 28
LONE_CLASS, TINT = (0, 255, 255), 30  # A colour that few roofs have, and its opacity inside an outline.


def write_contact_sheet(folder: Folder, rows: list[Row], classes: Classes) -> None:
    rows = [(scene, tile) for scene, tile in rows if tile.class_count != 1] or rows
    widest = max(min(tile.window[2:]) for _, tile in rows)
    rows = [(scene, tile) for scene, tile in rows if 4 * min(tile.window[2:]) >= widest]  # A sliver shows nothing.
    has_background = classes.names[0] == BACKGROUND
    colours = drawing.class_colours(len(classes.names) + 1)[1:]
    if has_background:
        colours = [(0, 0, 0), *([LONE_CLASS] if classes.binary else colours[:-1])]
    panels = {
        f"{number}. {tile.name[-LONGEST_TITLE:]}": _panel(folder, scene.cells(tile), classes, colours)
        for number, (scene, tile) in enumerate(evenly_spaced(rows, PANELS), 1)
    }
    legend = [*zip(classes.names, colours, strict=True), ("ignored", drawing.IGNORED)][has_background:]
    with folder.replacing(CONTACT_SHEET) as draft:
        Image.fromarray(drawing.sheet(panels, legend, ACROSS)).save(draft, "png", compress_level=1)


def _panel(folder: Folder, cells: dict[str, str], classes: Classes, colours: list[drawing.Colour]) -> np.ndarray:
    """The piece of a tile with the most outlines."""
    image = open_raster(folder.path / cells[IMAGE], expand_palette=True)
    labels = RasterLabels(open_classes(folder.path / cells[MASK], image, keep_nodata=True))
    as_saved = Classes(classes.names, {value: index for index, value in enumerate(classes.label_values)})
    pieces = evenly_spaced(list(Window(0, 0, image.height, image.width).pieces(SIDE)), 4)
    masks = {piece: labels.mask(piece, as_saved, None) for piece in pieces}
    piece, mask = max(masks.items(), key=lambda item: np.count_nonzero(_borders(item[1])))

    pixels = image.read(*piece)
    if image.count > 4 and (known := pixels[:, np.isfinite(pixels[0])]).size:  # Haze would hide the detail in one tint.
        pixels = (pixels - known.mean(axis=1)[:, None, None]) / (known.std(axis=1)[:, None, None] + 1e-12)
    photo = drawing.dimmed(drawing.true_colour(pixels, image.band_names))
    photo, mask = drawing.enlarge(photo, SIDE), drawing.enlarge(mask, SIDE)
    opacity = np.where(_borders(mask), np.uint8(255), np.uint8(TINT))
    opacity[mask == IGNORE] = 180
    if classes.names[0] == BACKGROUND:
        opacity[mask == 0] = 0
    panel = Image.new("RGB", (SIDE, SIDE), "white")
    panel.paste(Image.fromarray(photo))
    panel.paste(Image.fromarray(drawing.class_map(mask, colours)), mask=Image.fromarray(opacity))
    return np.asarray(panel)


def _borders(mask: np.ndarray) -> np.ndarray:
    wide = np.pad(mask, 1, "edge")
    return (wide[2:, 1:-1] != mask) | (wide[:-2, 1:-1] != mask) | (wide[1:-1, 2:] != mask) | (wide[1:-1, :-2] != mask)
