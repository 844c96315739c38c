import logging

import numpy as np
import pytest
import shapely
import torch
from rasterio import features

from imagery import DataError, FrameFieldSegmentationDataset

SIDE = 48


@pytest.fixture
def tiles(files):
    """An index of tiles, each given as its wall's angle from the row axis (None for no wall) and the saved angle."""

    def write(*walls, boundary=True, **options):
        lines = ["image,polygon_mask,crossfield_mask" + ",boundary_mask" * boundary]
        for number, (degrees, saved) in enumerate(walls):
            line = shapely.affinity.rotate(shapely.LineString([(24, -60), (24, 108)]), -(degrees or 0))
            edge, inside = (
                features.rasterize([shape], (SIDE, SIDE)).astype(np.uint8) * (degrees is not None)
                for shape in (line.buffer(1.2), line.buffer(99, single_sided=True))
            )
            masks = [inside, edge * round(255 * saved / 180), *[edge] * boundary]
            paths = [files.raster(f"{number}-{n}.tif", mask, at=(SIDE * number, 0)) for n, mask in enumerate(masks)]
            image = files.image(f"{number}.tif", (SIDE, SIDE), at=(SIDE * number, 0))
            lines.append(",".join(path.name for path in [image, *paths]))
        files.path("index.csv").write_text("\n".join(lines))
        return FrameFieldSegmentationDataset(files.path("index.csv"), **options)

    return write


def angle(sample):
    down, across = sample["gt_field"][:, sample["gt_field"].norm(dim=0) > 0]
    return torch.atan2(across, down).rad2deg().round().remainder(180).median().item()


@pytest.mark.parametrize("boundary", [True, False])
@pytest.mark.parametrize(
    ("walls", "told"),
    [
        ([(30, 30), (None, 0), (110, 110)], "from the row axis"),
        ([(30, 60), (None, 0), (110, 160)], "from the column axis"),
        ([(30, 30), (20, 70), (110, 110)], "of 3 tiles, 2 measure from the row axis and 1 from the column axis"),
        ([(45, 45), (135, 135), (None, 0)], "too few walls"),
    ],
)
def test_the_convention_is_found_and_told(tiles, caplog, walls, told, boundary):
    caplog.set_level(logging.INFO)
    dataset = tiles(*walls, boundary=boundary)
    for sample, (degrees, _) in zip(dataset, walls, strict=True):
        assert angle(sample) == degrees if degrees else not sample["gt_field"].any()
    assert told in caplog.text


@pytest.mark.parametrize(("degrees", "saved"), [(0, 0), (0, 90), (90, 0), (90, 90)])
def test_walls_along_an_axis_tell_too(tiles, degrees, saved):
    assert angle(tiles((degrees, saved))[0]) == degrees


def test_a_tile_that_cannot_tell_follows_the_others(tiles):
    assert angle(tiles((30, 60), (40, 50))[1]) == 40


def test_tiles_that_are_opened_late_or_held_in_memory_or_resampled_tell_their_own(tiles, monkeypatch):
    monkeypatch.setattr("imagery.catalogue.SAMPLED_SITES", 1)
    walls = (30, 30), (30, 60), (30, 30), (30, 60)
    assert [angle(sample) for sample in tiles(*walls)] == [30] * 4
    resampled = tiles(*walls, pixel_size=2)
    resampled.measure()
    assert [angle(sample) for sample in resampled] == [30] * 4


def test_a_stated_convention_that_some_tiles_contradict_is_refused(tiles):
    with pytest.raises(DataError, match=r"Some angles .* from the column axis"):
        len(tiles((30, 30), (30, 60), angles_from="row"))
