import numpy as np
import pytest
import shapely
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio import features
from scipy import ndimage

from imagery import targets
from imagery.outlines import Outlines, grown
from imagery.raster_file import Window

WINDOW = Window(0, 0, 24, 32)


def shapes_of(polygons, window=WINDOW, transform=None):
    return Outlines(polygons).within(transform or Affine.identity(), window, targets.OUTLINE_MARGIN)


def draw(polygons, window=WINDOW, transform=None, **options):
    drawn = targets.frame_field_targets(shapes_of(polygons, window, transform), window[2:], **options)
    return *drawn["gt_polygons_image"], drawn["gt_field"]


def centres(shape=WINDOW[2:]):
    rows, cols = np.indices(shape) + 0.5
    return shapely.points(cols, rows)


def ragged_polygon(seed):
    """Concave, often with holes, and reaching beyond the window."""
    rng = np.random.default_rng(seed)
    solid, hole = (shapely.multipoints(rng.uniform(*span, (5, 2))).convex_hull for span in [(-12, 44), (4, 22)])
    return solid - hole


@given(st.integers(0, 10**6))
def test_every_target_agrees_with_exact_geometry(seed):
    polygon = ragged_polygon(seed)
    interior, edge, _, field = draw([polygon])
    pixels = shapely.buffer(centres(), 0.5, cap_style="square")
    np.testing.assert_allclose(interior, shapely.area(shapely.intersection(pixels, polygon)), atol=2e-4)
    np.testing.assert_allclose(
        edge, np.clip(targets.EDGE_WIDTH / 2 + 0.5 - shapely.distance(centres(), polygon.boundary), 0, 1), atol=1e-5
    )
    np.testing.assert_allclose(np.hypot(*field), edge > 0, atol=1e-6)
    mask = shapes_of([polygon]).fill(np.zeros(WINDOW[2:], np.uint8))
    np.testing.assert_array_equal(mask, features.rasterize([polygon], WINDOW[2:]))


@given(st.integers(0, 10**6), st.integers(0, 20), st.integers(0, 28))
def test_a_crop_is_a_piece_of_the_whole_with_no_edge_at_the_cut(seed, row, col):
    polygons = [ragged_polygon(seed)]
    for piece, whole in zip(draw(polygons, Window(row, col, 4, 4))[:3], draw(polygons)[:3], strict=True):
        np.testing.assert_allclose(piece, whole[row : row + 4, col : col + 4], atol=2e-4)


def test_a_crop_inside_a_building_is_all_interior():
    interior, edge, vertex, field = draw([shapely.box(-1e6, -1e6, 1e6, 1e6)])
    assert interior.min() == 1 and not edge.any() and not vertex.any() and not field.any()


def test_no_polygons_draw_nothing():
    assert not any(target.any() for target in draw([]))


@pytest.mark.parametrize("degrees", [0, 30, 90, 150])
def test_the_tangent_is_row_then_column(degrees):
    row, col = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    wall = shapely.LineString([(16 - 99 * col, 12 - 99 * row), (16 + 99 * col, 12 + 99 * row)])
    _, edge, _, field = draw([wall.buffer(99, single_sided=True)])
    assert (edge > 0).sum() > 40
    np.testing.assert_allclose(np.abs(field[0] * row + field[1] * col)[edge > 0], 1, atol=1e-6)


@pytest.mark.parametrize("wall", [15.0, 15.5, 15.3])
def test_a_shared_wall_is_an_edge_with_no_seam_in_the_interior(wall):
    houses = [shapely.box(4, 4, wall, 20), shapely.box(wall, 4, 28, 20, ccw=False)]
    interior, edge, _, _ = draw(houses)
    assert interior[4:20, 4:28].min() == 1 and edge[8:16, 15].min() == 1
    assert shapes_of(houses).fill(np.zeros(WINDOW[2:], np.uint8)).sum() == 16 * 24
    assert ndimage.label((interior > 0.5) & (edge < 0.5))[1] == 2


def test_vertices_mark_corners_but_not_nodes_on_a_straight_wall():
    house = shapely.Polygon([(5.2, 5), (15, 5), (25, 5), (25, 5), (25, 18.7), (5.2, 18.7)])
    vertex = draw([house])[2]
    blobs, count = ndimage.label(vertex)
    found = np.array(ndimage.center_of_mass(vertex, blobs, range(1, count + 1))) + 0.5
    np.testing.assert_allclose(found, [(5, 5.2), (5, 25), (18.7, 5.2), (18.7, 25)], atol=0.05)


def test_a_label_cut_to_its_image_has_no_wall_on_the_border():
    _, edge, vertex, _ = draw([shapely.box(0, 5, 10, 18)], border=(0, 0, 32, 24))
    assert not edge[8:15, :5].any() and not vertex[:, :5].any()
    assert edge[4:6, :10].min() == 1 and vertex[5, 10] == 1


def test_a_rotated_grid_gives_the_same_targets():
    transform = Affine(0.27, 0.13, 500_000, 0.13, -0.27, 4_000_000)
    polygon = ragged_polygon(3)
    on_map = shapely.affinity.affine_transform(polygon, transform.to_shapely())
    np.testing.assert_allclose(draw([on_map], transform=transform)[:3], draw([polygon])[:3], atol=2e-4)


@pytest.mark.parametrize("count", [0, 1, 2, 40])
def test_distances_and_sizes_agree_with_a_transform_for_each_object(count):
    reach, rng = targets.DISTANCE_REACH, np.random.default_rng(count)
    objects = np.zeros(grown(WINDOW, reach)[2:], np.int32)
    for number in range(1, count + 1):
        row, col = rng.integers(20, 80, 2)
        objects[row : row + rng.integers(1, 12), col : col + rng.integers(1, 12)] = number
    each = [ndimage.distance_transform_edt(objects != number) for number in np.unique(objects)[1:]]
    inner = np.s_[reach:-reach, reach:-reach]
    found = targets.weighting_targets(objects)
    expected = np.sort([*each, *np.full((2, *objects.shape), reach)], axis=0)[:2].sum(0)
    np.testing.assert_allclose(found["distances"][0], expected[inner], rtol=1e-6)
    for number in np.unique(objects[inner]):
        share = (objects == number).sum() / (24 * 32) if number else 1
        np.testing.assert_allclose(found["sizes"][0][objects[inner] == number], share, rtol=1e-6)


def test_a_traced_mask_has_straight_walls_and_none_against_unknown_ground():
    margin, window = targets.TRACING_MARGIN, Window(0, 0, 64, 64)
    house = shapely.affinity.rotate(shapely.box(14, 20, 50, 44), 30)
    mask = features.rasterize([house], grown(window, margin)[2:], transform=Affine.translation(-margin, -margin))
    _, edge, vertex, field = draw([house], window)
    traced = targets.frame_field_targets(targets.trace(mask), window[2:])
    walls = (edge == 1) & (vertex == 0)
    assert traced["gt_polygons_image"][1][walls].mean() > 0.85
    assert np.median(np.abs((traced["gt_field"] * field).sum(0))[walls]) > np.cos(np.radians(3))

    mask[:, margin + 32 :] = 255
    cut = targets.frame_field_targets(targets.trace(mask), window[2:])["gt_polygons_image"]
    assert not cut[1:, 26:38, 28:36].any()
