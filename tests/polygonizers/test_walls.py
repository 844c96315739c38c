import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from shapely import Point, Polygon, affinity, box

from imagery import open_raster, read_vectors
from polygonizers import make_method, polygonize, score_polygons

any_maps = pytest.mark.parametrize(("bands", "blur"), [(7, 1.0), (7, 2.0), (2, 0), (1, 0), (1, 1.0)])
with_edges = pytest.mark.parametrize(("bands", "blur"), [(7, 1.0), (7, 2.0), (2, 0)])


def outlines(maps, **options):
    return sorted(polygonize(maps, **options).geometries, key=lambda shape: shape.centroid.x)


def turned(shapes, degrees):
    return [affinity.rotate(shape, degrees, (50, 50)) for shape in shapes]


def angles(polygon):
    """The turn at each corner, in degrees."""
    walls = np.diff(shapely.get_coordinates(polygon.exterior) @ [1, 1j])
    return np.abs(np.angle(walls / np.roll(walls, 1), deg=True))


def corner_counts(polygons):
    return [len(angles(polygon)) for polygon in polygons]


def overlap(polygons):
    return sum(shapely.area(polygons)) - shapely.union_all(polygons).area


@pytest.mark.parametrize("bands", [1, 2, 7])
def test_rows_10_to_19_and_columns_20_to_39(draw, bands):
    maps = draw([box(20, 10, 40, 20)], blur=0, bands=bands)
    found = polygonize(maps, transform=(0.5, 0, 500000, 0, -0.5, 4000000), ground=0.5)
    assert found.geometries[0].normalize() == box(500010, 3999990, 500020, 3999995).normalize()
    assert found.geometries[0].exterior.is_ccw
    assert (found.scores.tolist(), found.classes.tolist()) == ([1], [1])


@pytest.mark.parametrize("ground", [2, (2, 4)])
def test_pixel_rectangles_of_every_size_are_exact(ground):
    sides = [1, 2, 3, 4, 5, 7, 10, 30]
    true = [box(40 * i, 40 * j, 40 * i + w, 40 * j + h) for i, w in enumerate(sides) for j, h in enumerate(sides)]
    mask = shapely.contains_xy(shapely.union_all(true), *np.indices((310, 310))[::-1] + 0.5)
    assert set(shapely.normalize(outlines(mask, ground=ground))) == set(shapely.normalize(true))


@any_maps
@pytest.mark.parametrize("degrees", [0, 3, 15, 30, 45])
def test_rectangles_have_four_square_corners(draw, degrees, bands, blur):
    true = turned([box(20, 35, 80, 65)], degrees)
    (found,) = outlines(draw(true, blur=blur, bands=bands))
    assert angles(found) == pytest.approx([90] * 4, abs=1e-3)
    assert found.hausdorff_distance(true[0]) < 0.6


@any_maps
@pytest.mark.parametrize("angle", [60, 80])
def test_a_corner_that_is_not_square_stays(draw, angle, bands, blur):
    true = turned([Polygon([(15, 30), (85, 30), (85 - 40 / np.tan(np.radians(angle)), 70), (15, 70)])], 12)
    (found,) = outlines(draw(true, blur=blur, bands=bands))
    assert sorted(angles(found)) == pytest.approx([angle, 90, 90, 180 - angle], abs=1.5)


@any_maps
def test_triangles_octagons_and_wings_keep_their_corners(draw, bands, blur):
    wings = box(15, 20, 85, 80) - box(40, 20, 60, 50) - box(77, 72, 85, 80)
    for true in turned([Polygon([(15, 20), (85, 20), (50, 80)]), Point(50, 50).buffer(38, quad_segs=2), wings], 20):
        (found,) = outlines(draw([true], blur=blur, bands=bands))
        assert corner_counts([found]) == corner_counts([true])
        assert found.hausdorff_distance(true) < 1.5


@any_maps
@pytest.mark.parametrize("radius", [14, 40])
def test_a_round_building_stays_round(draw, radius, bands, blur):
    true = Point(50.3, 49.6).buffer(radius)
    (found,) = outlines(draw([true], blur=blur, bands=bands))
    assert 10 <= len(angles(found)) <= 40
    assert found.hausdorff_distance(true) < 1
    assert found.area == pytest.approx(found.convex_hull.area, rel=1e-3)


@any_maps
def test_a_courtyard_with_a_shed(draw, bands, blur):
    true = turned([box(15, 15, 85, 85) - box(30, 30, 70, 70), box(48, 44, 62, 56)], 15)
    house, shed = outlines(draw(true, blur=blur, bands=bands))
    assert shapely.get_num_coordinates([house.exterior, *house.interiors, shed]).tolist() == [5, 5, 5]
    assert shapely.hausdorff_distance([house, shed], true).max() < 1


@with_edges
@pytest.mark.parametrize("degrees", [0, 15, 45])
def test_two_houses_share_one_wall(draw, degrees, bands, blur):
    true = turned([box(20, 35, 50, 65), box(50, 35, 80, 65)], degrees)
    found = outlines(draw(true, blur=blur, bands=bands))
    assert corner_counts(found) == [4, 4]
    assert shapely.hausdorff_distance(found, true).max() < 1
    wall = found[0] & found[1]
    assert (wall.geom_type, wall.length) == ("LineString", pytest.approx(30, abs=1))


@with_edges
@pytest.mark.parametrize("degrees", [0, 25])
def test_neighbours_along_a_wall_add_no_corner_to_it(draw, degrees, bands, blur):
    true = turned([box(15, 15, 45, 85), box(45, 25, 70, 50), box(45, 50, 85, 75)], degrees)
    found = outlines(draw(true, blur=blur, bands=bands))
    assert corner_counts(found) == [4, 4, 4]
    assert overlap(found) < 1e-6
    for neighbour in found[1:]:
        assert (found[0].buffer(1e-6) & neighbour.exterior).length == pytest.approx(25, abs=1)


@with_edges
def test_a_wall_with_a_step_is_shared_too(draw, bands, blur):
    left = box(15, 20, 45, 80) | box(45, 50, 57, 80)
    found = outlines(draw(turned([left.simplify(0), box(15, 20, 85, 80) - left], 20), blur=blur, bands=bands))
    assert corner_counts(found) == [6, 6]
    assert (found[0] & found[1]).length == pytest.approx(72, abs=2)


def test_a_house_within_a_house_fills_its_hole(draw):
    inner = box(40, 35, 70, 60)
    found = outlines(draw(turned([box(15, 15, 85, 85) - inner, inner], 10)))
    assert Polygon(found[0].interiors[0]).equals(found[1])


def test_a_weak_stretch_does_not_join_two_houses_nor_a_faint_line_split_one(draw):
    maps = draw([box(20, 20, 50, 80), box(50, 20, 80, 80)], bands=2)
    maps[1, 48:52, 45:55] *= 0.7
    maps[1, 23:77, 34:36] = 0.25
    assert shapely.area(outlines(maps)) == pytest.approx([1800, 1800], abs=10)


def test_corners_are_square_on_the_ground_where_pixels_are_not(draw):
    true = affinity.rotate(box(5, 18, 25, 32), 30)
    maps = draw([affinity.scale(true, 1 / 0.25, 1 / 0.5, origin=(0, 0))], (100, 120))
    (found,) = outlines(maps, transform=(0.25, 0, 0, 0, 0.5, 0), ground=(0.25, 0.5))
    assert angles(found) == pytest.approx([90] * 4, abs=1e-3)
    assert found.hausdorff_distance(true) < 0.1


def test_buildings_end_where_the_scene_or_its_data_does(draw):
    true = turned([box(-20, 30, 120, 60)], 17)
    maps = draw(true)
    maps[:, :, 80:] = np.nan
    (found,) = outlines(maps)
    assert (corner_counts([found]), found.bounds[::2]) == ([4], (0, 80))
    assert found.hausdorff_distance(true[0] & box(0, 0, 80, 100)) < 0.3


def test_specks_and_pinholes_go_by_their_area_on_the_ground():
    mask = np.zeros((60, 60))
    mask[5:40, 5:40], mask[20:23, 20:23], mask[50:53, 50:53] = 1, 0, 1
    assert shapely.area(outlines(mask, ground=0.3)).tolist() == [35 * 35]
    assert shapely.area(outlines(mask, ground=1.0)).tolist() == [35 * 35 - 9, 9]


def test_a_small_patch_must_be_sure_or_crisp(draw):
    shed = [box(20, 20, 32, 32)]
    sure, crisp = draw(shed, blur=1.5, bands=1), draw(shed, blur=0, bands=1)
    assert [len(polygonize(maps)) for maps in (sure, 0.8 * crisp, 0.8 * sure)] == [1, 1, 0]
    assert len(polygonize(0.8 * draw([box(20, 20, 60, 60)], blur=1.5, bands=1))) == 1
    lenient = make_method("walls")
    lenient.min_area = 0
    assert len(polygonize(0.8 * sure, method=lenient)) == 1


def test_a_noisy_wall_gets_no_teeth(draw):
    true = turned([box(-100, 35, 200, 65)], 7)
    maps = draw([affinity.translate(true[0], 110)], (100, 320), blur=1.5, bands=1)
    maps += np.random.default_rng(0).normal(0, 0.08, maps.shape)
    assert corner_counts(outlines(maps.clip(0, 1))) == [4]


@given(seed=st.integers(0, 10_000), blur=st.floats(0.3, 3), bands=st.sampled_from([1, 2, 7]))
def test_noise_gives_valid_polygons_that_do_not_overlap(seed, blur, bands):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(7, 70, 70)), (0, blur, blur))
    maps = noise / noise.std() / 2
    maps[:3] = (maps[:3] + np.reshape([0.7, 0.2, 0], (3, 1, 1))).clip(0, 1)
    found = polygonize(maps[:bands], transform=(0.9, 0.1, 9e6, 0.1, -0.9, 3e6), ground=1).geometries
    assert len(found)
    assert shapely.is_valid(found).all()
    assert overlap(shapely.transform(found, lambda xy: xy - [9e6, 3e6])) < 1e-5


@pytest.mark.parametrize(("name", "quality"), [("network", 0.43), ("ideal", 0.94)])
def test_quality_on_a_real_town(real_data, name, quality):
    maps = open_raster(real_data / "banepa" / f"maps-{name}.tif")
    truth = read_vectors(real_data / "banepa" / "buildings.geojson", maps.crs).polygons
    truth = [affinity.affine_transform(house, (~maps.transform).to_shapely()) for house in truth]
    found = polygonize(maps.read(), maps.band_names, ground=maps.grid.ground_matrix()).geometries
    scores = score_polygons(truth, found, box(0, 0, maps.width, maps.height))
    assert scores["quality"] > quality
    assert 0.85 < scores["vertex_ratio"] < 1.2
    assert (scores["invalid"], scores["overlap"]) == pytest.approx((0, 0), abs=1e-4)
