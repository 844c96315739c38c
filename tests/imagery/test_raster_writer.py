import resource
import signal

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.crs import CRS

from imagery import Grid, RasterWriter


def grid(width, height):
    return Grid(width, height, CRS.from_epsg(32633), Affine(0.5, 0, 500000, 0, -0.5, 4000000))


def test_uneven_blocks_become_a_lossless_cog_and_the_rest_is_nodata(tmp_path):
    values = np.random.default_rng(0).integers(0, 3, (1, 700, 900), np.uint8)
    style = {"colours": {0: (1, 2, 3), 2: (200, 0, 0)}, "tags": {"CLASS_2": "forêt <old>"}}
    writer = RasterWriter(tmp_path / "draft", grid(900, 1100), ["class"], "uint8", 255, **style)
    for rows, cols in [(r, c) for r in (slice(0, 333), slice(333, 700)) for c in (slice(0, 450), slice(450, 900))]:
        writer.write(rows.start, cols.start, values[:, rows, cols])
    writer.save(tmp_path / "out")
    with rasterio.open(tmp_path / "out") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (file.nodata, file.transform, file.crs) == (255, grid(1, 1).transform, grid(1, 1).crs)
        assert file.overviews(1) and file.colormap(1)[2] == (200, 0, 0, 255) and file.tags()["CLASS_2"] == "forêt <old>"
        np.testing.assert_array_equal(file.read(), np.pad(values, ((0, 0), (0, 400), (0, 0)), constant_values=255))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("stage", ["write", "save"])
@pytest.mark.parametrize("room", [0.3, 0.999])
def test_a_full_disk_is_an_error_and_never_a_hole(tmp_path, stage, room):
    values = np.random.default_rng(0).integers(0, 255, (1, 600, 600), np.uint8)

    def write(name, limited=None, size=0):
        writer = RasterWriter(tmp_path / f"{name}.draft", grid(600, 600), ["class"], "uint8", 255)
        sizes, before = {}, resource.getrlimit(resource.RLIMIT_FSIZE)
        steps = {"write": lambda: writer.write(0, 0, values), "save": lambda: writer.save(tmp_path / name)}
        for (step, action), file in zip(steps.items(), (writer.draft, tmp_path / name), strict=True):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size if step == limited else before[0], before[1]))
            try:
                action()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)
            sizes[step] = file.stat().st_size
        return sizes

    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # Python's default: the write fails, and nothing dies.
    with pytest.raises(OSError, match="disk full"):
        write("cut", stage, int(room * write("whole")[stage]))


@pytest.mark.parametrize("side", [1, 128, 129, 512, 513])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_small_and_large_rasters_are_described_alike(tmp_path, side, count):
    values, names = np.random.default_rng(0).integers(0, 255, (count, side, side), np.uint8), tuple("abcd"[:count])
    style = {"scales": [0.5] * count, "offsets": [-2.0] * count, "tags": {"CLASS_1": "é"}}
    writer = RasterWriter(tmp_path / "draft", grid(side, side + 1), names, "uint8", 255, **style)
    for top, bottom in (side // 2, side), (0, side // 2):
        if top < bottom:
            writer.write(top, 0, values[:, top:bottom])
    writer.save(tmp_path / "out")
    with rasterio.open(tmp_path / "out") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and file.tags()["CLASS_1"] == "é"
        assert (file.descriptions, file.scales, file.offsets) == (names, (0.5,) * count, (-2.0,) * count)
        assert (file.nodata, file.transform, file.crs) == (255, grid(1, 1).transform, grid(1, 1).crs)
        assert [colour.name for colour in file.colorinterp] == ["gray", *["undefined"] * (count - 1)]
        np.testing.assert_array_equal(file.read(), np.pad(values, ((0, 0), (0, 1), (0, 0)), constant_values=255))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
