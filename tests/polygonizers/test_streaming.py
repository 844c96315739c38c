import tracemalloc

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio.features import rasterize, shapes
from scipy.ndimage import gaussian_filter
from shapely import affinity, box

from polygonizers import FRAME_FIELD_BANDS, Polygonizer, Polygons, make_method, polygonize


@pytest.fixture
def town(draw):
    """A terrace, a hall longer than any tile, and a courtyard block whose inner wall divides nothing."""
    terrace = [box(x, 20, x + 22, 45 + x % 7) for x in range(20, 130, 22)]
    houses = [*terrace, box(15, 65, 175, 85), box(30, 100, 150, 170) - box(50, 120, 130, 150)]
    houses = [affinity.rotate(house, 8, (95, 95)) for house in houses]
    maps = draw(houses, (190, 190))
    maps[1, 100:125, 90:92] = 1
    return maps


def assert_same(a, b, tolerance):
    a, b = (shapely.normalize(sorted(found, key=lambda shape: round(shape.centroid.x, 3))) for found in (a, b))
    assert len(a) == len(b)
    assert shapely.equals_exact(a, b, tolerance).all()


@pytest.mark.parametrize("strip", [1, 37, 190])
def test_pushed_strips_of_any_height_give_the_same(town, small_tiles, strip):
    small_tiles()
    polygonizer = Polygonizer(190, 190, FRAME_FIELD_BANDS)
    parts = [polygonizer.push(town[:, row : row + strip]) for row in range(0, 190, strip)]
    assert Polygons.join(parts).geometries.tolist() == polygonize(town).geometries.tolist()
    assert strip == 190 or len(Polygons.join(parts[:-1])) >= 5


@pytest.mark.parametrize("tile", [(16, 16), (50, 70), (95, 95), (190, 31)])
def test_a_building_across_many_windows_is_the_same_polygon(town, small_tiles, tile):
    whole = polygonize(town)
    assert sorted(shapely.get_num_coordinates(whole.geometries)) == [5] * 6 + [10]
    small_tiles(*tile)
    cut = polygonize(town)
    assert_same(cut.geometries, whole.geometries, 1e-7)
    assert sorted(cut.scores) == pytest.approx(sorted(whole.scores))


def test_a_town_moved_across_the_seams_keeps_its_shape(town):
    moved = polygonize(np.pad(town, [(0, 0), (440, 0), (1990, 0)]), transform=(1, 0, -1990, 0, 1, -440))
    assert_same(moved.geometries, polygonize(town).geometries, 1e-7)


def test_a_long_slanting_wall_of_a_mask_is_one_line(draw):
    for degrees in (0.2, 1, 5):
        hall = affinity.rotate(box(10, 70, 1490, 100), degrees)
        (found,) = polygonize(draw([hall], (170, 1500), blur=0, bands=1)).geometries
        assert shapely.get_num_coordinates(found) == 5
        assert found.hausdorff_distance(hall) < 0.7


def test_windows_without_data_change_nothing(town, small_tiles):
    small_tiles(64, 64)
    sparse = np.pad(town, [(0, 0), (200, 150), (150, 200)], constant_values=np.nan)
    found = polygonize(sparse, transform=(1, 0, -150, 0, 1, -200))
    assert_same(found.geometries, polygonize(town).geometries, 1e-7)


@pytest.mark.parametrize("method", ["walls", "classes"])
def test_blank_full_and_tiny_scenes(method):
    assert len(polygonize(np.full((30, 40), np.nan), method=method)) == 0
    assert len(polygonize(np.zeros((30, 40)), method=method)) == (method == "classes")
    for height, width in (1, 1), (512, 40), (513, 2):
        (found,) = polygonize(np.ones((height, width)), ground=10, method=method).geometries
        assert found.normalize() == box(0, 0, width, height).normalize()


def test_memory_does_not_grow_with_a_town_that_is_one_block(draw, small_tiles):
    small_tiles(120, 400)
    rows = [box(x, y, x + 30, y + 30) for y in range(-30, 90, 30) for x in range(-45 + y // 2, 330, 30)]
    pattern = draw(rows, (60, 300), bands=2)

    def peak(height):
        polygonizer = Polygonizer(height, 300, ("interior", "edge"))
        tracemalloc.start()
        count = sum(len(polygonizer.push(pattern)) for _ in range(height // 60))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert count == height // 60 * 21
        return most

    peak(60)
    assert peak(3600) < 1.2 * peak(360)


@given(seed=st.integers(0, 10_000), blur=st.floats(0, 4))
def test_class_polygons_cover_the_ground_and_lose_no_pixel(small_tiles, seed, blur):
    small_tiles(16, 24)
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(4, 36, 44)), (0, blur, blur))
    classes = np.array([0, 300, -7, np.nan], np.float32)[noise.argmax(axis=0)]
    found = polygonize(classes, method="classes")
    assert len(found) == len(list(shapes(classes, ~np.isnan(classes))))
    assert shapely.is_valid(found.geometries).all()
    assert shapely.coverage_is_valid(found.geometries)
    burnt = rasterize(zip(found.geometries, found.classes, strict=True), classes.shape, fill=np.nan, dtype="float32")
    np.testing.assert_array_equal(burnt, classes)
    filled = polygonize(np.nan_to_num(classes, nan=9), method="classes").geometries
    assert shapely.area(filled).sum() == pytest.approx(36 * 44)


def test_class_probabilities_give_straight_borders_and_scores():
    y, x = np.indices((60, 90))
    second = np.where(y > x / 3 + 10, 0.9, 0.3)
    second[40:50, 20:40] = 0.2
    found = polygonize(np.stack([1 - second, second]), method="classes")
    order = np.argsort(found.scores)
    assert found.scores[order] == pytest.approx([0.7, 0.8, 0.9])
    assert found.classes[order].tolist() == [0, 0, 1]
    assert shapely.get_num_coordinates(found.geometries[order[0]]) < 10
    assert found.geometries[order[1]].normalize() == box(20, 40, 40, 50).normalize()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Polygonizer(9, 9, ("red", "green")), "'interior'"),
        (lambda: Polygonizer(9, 9, ("interior", "c0_re")), "c0_im, c2_re, c2_im"),
        (lambda: Polygonizer(9, 9, method="wall"), "choose from walls"),
        (lambda: Polygonizer(9, 9, ground=0), "ground"),
        (lambda: Polygonizer(9, 9).push(np.zeros((1, 3, 8))), r"\(1, h, 9\)"),
        (lambda: Polygonizer(9, 9).push(np.zeros((1, 10, 9))), "10 rows"),
        (lambda: Polygonizer(9, 9).push(np.full((1, 9, 9), 255)), "holds 255"),
        (lambda: polygonize(np.full((9, 9), 0.5), method="classes"), "0.5"),
        (lambda: make_method("walls", threshold=128), "128"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_one_region_with_hundreds_of_holes_and_their_islands():
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(300, 300)), 1.2)
    mask = noise > -0.12
    found = polygonize(mask, ground=1.5).geometries
    assert shapely.get_num_interior_rings(found).max() > 500
    assert shapely.is_valid(found).all()
    assert shapely.area(found).sum() == pytest.approx(shapely.union_all(found).area, abs=1e-5)
    assert (rasterize(found, mask.shape) == mask).mean() > 0.8
    classes = polygonize(mask, method="classes")
    assert shapely.coverage_is_valid(classes.geometries)
    assert (rasterize(zip(classes.geometries, classes.classes, strict=True), mask.shape) == mask).all()
