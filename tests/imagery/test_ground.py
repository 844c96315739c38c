import numpy as np
import pytest
from affine import Affine
from rasterio import warp
from rasterio.crs import CRS

from imagery import Grid

# The lengths of a degree of longitude and of latitude at 60°, from tables for WGS 84.
DEGREE_EAST, DEGREE_NORTH = 55800.0, 111412.3


def grid_at(longitude, latitude, crs, across, down):
    (x,), (y,) = warp.transform("EPSG:4326", crs, [longitude], [latitude])
    return Grid(100, 100, CRS.from_user_input(crs), Affine(across, 0, x - 50 * across, 0, -down, y + 50 * down))


@pytest.mark.parametrize(
    ("crs", "across", "down"),
    [
        ("EPSG:32633", 0.9996, 0.9996),
        ("EPSG:4326", 1 / DEGREE_EAST, 1 / DEGREE_NORTH),
        ("EPSG:3857", 111319.49 / DEGREE_EAST, 2 * 111319.49 / DEGREE_NORTH),
        ("+proj=tmerc +lon_0=15 +datum=WGS84 +units=ft", 1 / 0.3048, 1 / 0.3048),
    ],
)
def test_a_metre_on_the_ground_in_any_crs(crs, across, down):
    np.testing.assert_allclose(grid_at(15, 60, crs, across, down).ground_matrix(), [[1, 0], [0, -1]], atol=1e-5)


def test_square_degrees_become_square_metres():
    grid = grid_at(15, 60, "EPSG:4326", 1e-5, 1e-5)
    assert grid.pixel_sides == pytest.approx((0.558, 1.114), rel=1e-3)
    square = grid.at_pixel_size(grid.pixel_size)
    assert square.pixel_sides == pytest.approx((0.788, 0.788), rel=0.01)
    assert square.bounds == pytest.approx(grid.bounds)


def test_a_rotated_grid():
    cos, sin = 2 * np.cos(0.5), 2 * np.sin(0.5)
    grid = Grid(10, 10, CRS.from_epsg(32633), Affine(cos, sin, 500000, sin, -cos, 4000000))
    np.testing.assert_allclose(grid.ground_matrix() * 0.9996, [[cos, sin], [sin, -cos]], atol=1e-4)


def test_the_antimeridian_and_the_pole():
    assert grid_at(180, 0, "EPSG:3832", 1, 1).pixel_size == pytest.approx(1, rel=0.01)
    assert grid_at(0, -90, "EPSG:3031", 1, 1).pixel_size == pytest.approx(1 / 0.9728, rel=1e-3)


def test_a_site_grid_uses_its_own_unit_and_a_wrong_crs_gives_no_size():
    site = CRS.from_wkt('LOCAL_CS["site",UNIT["foot",0.3048]]')
    assert Grid(9, 9, site, Affine.scale(2, -2)).pixel_size == pytest.approx(0.6096)
    assert Grid(9, 9, CRS.from_epsg(4326), Affine(1, 0, 500000, 0, -1, 4000000)).pixel_size is None


def test_a_world_map_overlaps_a_tile():
    world = Grid(360, 180, CRS.from_epsg(4326), Affine(1, 0, -180, 0, -1, 90))
    tile = grid_at(15, 60, "EPSG:32633", 1, 1)
    assert world.overlaps(tile)
    assert tile.overlaps(world)
    assert not tile.overlaps(grid_at(15.01, 60, "EPSG:3857", 1, 1))
