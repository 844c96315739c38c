import numpy as np
import pytest
from affine import Affine

from imagery import Mosaic, group_sheets, open_raster

WHOLE = np.random.default_rng(0).integers(1, 256, (2, 90, 120), np.uint8)


@pytest.fixture
def sheet(write_raster):
    def cut(name, row, col, height=30, width=40, shift=0.0, **options):
        place = Affine(0.5, 0, 500000 + (col + shift) / 2, 0, -0.5, 4000000 - row / 2)
        values = WHOLE[:, row : row + height, col : col + width]
        return open_raster(write_raster(name, values, transform=place, **options))

    return cut


@pytest.mark.parametrize("pixel_size", [None, 0.3, 1.1])
def test_sheets_read_as_the_uncut_scene(sheet, pixel_size):
    sheets = [sheet(f"{row}-{col}.tif", row, col) for row in (60, 0, 30) for col in (40, 80, 0)]
    assert group_sheets(sheets) == [list(range(9))]
    mosaic, uncut = Mosaic(sheets, pixel_size), sheet("all.tif", 0, 0, 90, 120).at_pixel_size(pixel_size)
    assert mosaic.grid.matches(uncut.grid)
    np.testing.assert_allclose(mosaic.read(-3, 5, 200, 200), uncut.read(-3, 5, 200, 200), atol=1e-3)


def test_a_nodata_collar_gives_way_to_the_neighbour(sheet, write_raster):
    collared = WHOLE[:, :30, :46].copy()
    collared[:, :, 40:] = 0
    sheets = [open_raster(write_raster("left.tif", collared, nodata=0)), sheet("right.tif", 0, 38)]
    assert group_sheets(sheets) == [[0, 1]]
    np.testing.assert_array_equal(Mosaic(sheets).read(0, 0, 30, 78), WHOLE[:, :30, :78])


def test_sheets_off_the_lattice_or_coarser_leave_no_gap(sheet, write_raster):
    coarse = write_raster("coarse.tif", WHOLE[:, :15, :20], transform=Affine(1, 0, 500039.85, 0, -1, 4000000))
    sheets = [open_raster(coarse), sheet("a.tif", 0, 0), sheet("b.tif", 0, 40, shift=-0.3)]
    assert group_sheets(sheets) == [[0, 1, 2]]
    mosaic = Mosaic(sheets)
    assert (mosaic.grid.height, mosaic.grid.width) == (30, 120)
    assert not np.isnan(mosaic.read(0, 0, 30, 120)).any()


def test_only_strips_need_a_cache(sheet):
    assert Mosaic([sheet("tiles.tif", 0, 0, tiled=True, blockxsize=16, blockysize=16)]).bytes_to_cache(10) == 0
    strips = sheet("strips.tif", 0, 0)
    assert Mosaic([strips]).bytes_to_cache(10) == 2 * 10 * 40
    assert Mosaic([strips], pixel_size=1).bytes_to_cache(10) == 2 * 20 * 40


def test_what_stays_apart(sheet, write_raster):
    first = sheet("a.tif", 0, 0)
    plain = [
        open_raster(write_raster(name, WHOLE, crs=None, transform=Affine.identity())) for name in ("p.tif", "q.tif")
    ]
    others = {
        "the same ground": sheet("b.tif", 0, 0),
        "half the same ground": sheet("c.tif", 0, 20),
        "a corner": sheet("d.tif", 30, 40),
        "a gap": sheet("e.tif", 0, 43),
        "another CRS": sheet("f.tif", 0, 40, crs="EPSG:32634"),
        "no place": plain[0],
    }
    for why, other in others.items():
        assert group_sheets([first, other]) == [[0], [1]], why
    assert group_sheets(plain) == [[0], [1]]


@pytest.mark.parametrize("name", ["{year}/{col}.tif", "s{col}_{year}.tif", "{col}/{year}.tif"])
def test_two_dates_of_the_same_sheets_are_two_scenes(sheet, name):
    order = [(2023, 0), (2024, 40), (2023, 40), (2024, 0), (2024, 80), (2023, 80)]
    sheets = [sheet(name.format(year=year, col=col), 0, col) for year, col in order]
    assert group_sheets(sheets) == [[0, 2, 5], [1, 3, 4]]
