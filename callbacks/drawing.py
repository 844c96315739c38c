"""Draws samples as labelled panels.

With NumPy and Pillow: a plotting library would hold the interpreter's lock, and so training, ten times as long.
"""

import colorsys
import importlib.util
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageFont

from imagery import IGNORE
from imagery.bands import RGB, name_key

Colour = tuple[int, int, int]
Legend = Sequence[tuple[str, Colour]]

IGNORED: Colour = (160, 160, 160)
_MARGIN, _LINE = 8, 22
# Sentinel-2 names its visible bands by number. Landsat's B4, B3 and B2 are red, green and blue too.
_VISIBLE_BANDS = (RGB, ("B04", "B03", "B02"), ("B4", "B3", "B2"))


def true_colour(image: np.ndarray, band_names: Sequence[str] = ()) -> np.ndarray:
    """C×H×W values of any range as H×W×3 bytes: the visible bands, else the first three, else the first as grey."""
    keys = [name_key(name) for name in band_names]
    named = ([keys.index(key) for key in map(name_key, names) if key in keys] for names in _VISIBLE_BANDS)
    bands = next((found for found in named if len(found) == 3), [0, 1, 2] if len(image) > 2 else [0, 0, 0])
    pixels = image[bands].transpose(1, 2, 0)
    known = np.isfinite(pixels).all(2)
    # One stretch for all three bands keeps their balance.
    low, high = np.percentile(pixels[known], [1, 99.5]) if known.any() else (0, 1)
    stretched = ((pixels - low) * (255 / (high - low or 1))).clip(0, 255).round()
    return np.where(known[..., None], stretched, IGNORED).astype(np.uint8)


def class_colours(count: int) -> list[Colour]:
    """Near black for the first class, which is often the background, and then hues that stay apart."""
    hues = (colorsys.hsv_to_rgb(index * 0.382 + 0.09, 0.75, 1 - index % 3 * 0.16) for index in range(count - 1))
    return [(40, 40, 48), *((int(255 * red), int(255 * green), int(255 * blue)) for red, green, blue in hues)]


def class_map(classes: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    table = np.full((max(len(colours), IGNORE + 1), 3), IGNORED, np.uint8)
    table[: len(colours)] = colours
    return table[classes]


def blend(base: np.ndarray, layers: np.ndarray, colours: Sequence[Colour], opacity: float = 1.0) -> np.ndarray:
    """Paints each 0..1 layer over an H×W×3 picture, in its colour."""
    picture = base.astype(np.float32)
    for layer, colour in zip(np.nan_to_num(layers).clip(0, 1), colours, strict=False):
        picture += (np.array(colour, np.float32) - picture) * (opacity * layer[..., None])
    return picture.astype(np.uint8)


def enlarge(picture: np.ndarray, side: int) -> np.ndarray:
    """By a whole factor, to about `side` pixels, so that single pixels stay sharp."""
    factor = max(1, round(side / max(picture.shape[:2])))
    return picture.repeat(factor, 0).repeat(factor, 1)


def with_crosses(picture: np.ndarray, field: np.ndarray, colour: Colour, spacing: int = 20) -> np.ndarray:
    """Draws a 4×H×W frame field's two directions on a grid over its picture, which may have been enlarged."""
    rows, columns = np.mgrid[spacing // 2 : picture.shape[0] : spacing, spacing // 2 : picture.shape[1] : spacing]
    factor = picture.shape[0] // field.shape[1]
    values = np.nan_to_num(field[:, rows // factor, columns // factor])
    c0, c2 = values[0] + 1j * values[1], values[2] + 1j * values[3]
    # The directions are the roots of z⁴ + c₂z² + c₀, with the row as the real part.
    squares = -c2 + np.multiply.outer([1, -1], np.sqrt(c2**2 - 4 * c0))
    arms, centres = 0.35 * spacing * np.exp(0.5j * np.angle(squares)), rows + 1j * columns
    canvas = Image.fromarray(picture)
    draw = ImageDraw.Draw(canvas)
    for start, end in zip((centres - arms).flat, (centres + arms).flat, strict=True):
        draw.line([round(value) for value in (start.imag, start.real, end.imag, end.real)], colour)
    return np.asarray(canvas)


def dimmed(picture: np.ndarray) -> np.ndarray:
    """So that thin lines stand out, even on a roof of their own colour."""
    return (picture * np.float32(0.7)).astype(np.uint8)


def draw_outlines(
    canvas: Image.Image,
    shapes: np.ndarray,
    colours: Sequence[Colour],
    scale: float,
    width: int = 1,
    dots: Colour | None = None,
) -> None:
    """Draws polygons, given in pixels that are `scale` times the canvas's. `dots` marks their vertices."""
    draw = ImageDraw.Draw(canvas)
    parts, owners = shapely.get_parts(shapes, return_index=True)
    for ring, part in zip(*shapely.get_rings(parts, return_index=True), strict=True):
        points = np.floor(shapely.get_coordinates(ring) * scale)
        draw.line(points.ravel().tolist(), colours[owners[part]], width)
    for x, y in np.floor(shapely.get_coordinates(shapes) * scale) if dots else ():
        draw.rectangle((x - 2, y - 2, x + 2, y + 2), dots, "black")


def draw_tags(canvas: Image.Image, texts: Sequence[str], centres: np.ndarray) -> None:
    draw, font = ImageDraw.Draw(canvas), _font().font_variant(size=11)
    for text, (x, y) in zip(texts, centres, strict=True):
        draw.text((x, y), text, "white", font, "mm", stroke_width=1, stroke_fill="black")


def sheet(panels: Mapping[str, np.ndarray], legend: Legend, per_row: int | None = None) -> np.ndarray:
    """Pictures of one size side by side under their titles, with a legend below."""
    per_row = min(per_row or len(panels), len(panels))
    height, width = next(iter(panels.values())).shape[:2]
    font = _font()
    pitch = max(width, *(round(font.getlength(title)) for title in panels)) + _MARGIN
    entry = max((round(font.getlength(_one_line(name))) for name, _ in legend), default=0) + 2 * _LINE
    total = _MARGIN + max(pitch * per_row, entry)
    row_pitch = _LINE + height + _MARGIN
    across, top = (total - _MARGIN) // entry, _MARGIN + -(-len(panels) // per_row) * row_pitch
    canvas = Image.new("RGB", (total, top + -(-len(legend) // across) * _LINE + _MARGIN), "white")
    draw = ImageDraw.Draw(canvas)
    for index, (title, picture) in enumerate(panels.items()):
        x, y = _MARGIN + index % per_row * pitch, _MARGIN + index // per_row * row_pitch
        draw.text((x, y), title, "black", font)
        canvas.paste(Image.fromarray(picture), (x, y + _LINE))
    for index, (name, colour) in enumerate(legend):
        x, y = _MARGIN + index % across * entry, top + index // across * _LINE
        draw.rectangle((x, y + 1, x + 14, y + 15), colour, "black")
        draw.text((x + _LINE, y), _one_line(name), "black", font)
    return np.asarray(canvas)


def _one_line(text: str) -> str:
    return " ".join(text.split())


@cache
def _font() -> ImageFont.FreeTypeFont:
    """Pillow's own has no accents, Greek or Cyrillic. Matplotlib's is found without the time that its import takes."""
    package = importlib.util.find_spec("matplotlib")
    assert package and package.origin
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", 14)
