"""`simple`, `acm` and `asm`."""

import numpy as np
import pytest
import rasterio
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter, map_coordinates
from shapely import affinity, box

from imagery import read_vectors
from polygonizers import polygonize, score_polygons, stream
from polygonizers.energy import Energy
from polygonizers.frames import frame_corners

every_method = pytest.mark.parametrize("method", ["simple", "acm", "asm"])


def drawn(shapes, degrees=0, size=(100, 100), blur=1.0):
    """The seven maps of a perfect network, for shapes whose walls are turned by `degrees`."""
    y, x = np.indices(size) + 0.5
    interior = shapely.contains_xy(shapely.union_all(shapes), x, y)
    edge = shapely.contains_xy(shapely.union_all(shapely.boundary(shapes)).buffer(1.2), x, y)
    c0 = -((np.sin(np.radians(degrees)) + 1j * np.cos(np.radians(degrees))) ** 4)
    soft = [gaussian_filter(band.astype(np.float32), blur, mode="nearest") for band in (interior, edge)]
    return np.stack([*soft, *(np.full(size, value, np.float32) for value in (0, c0.real, c0.imag, 0, 0))])


def energy_of(nodes, edges, interior, field, weights):
    """The formula, in float64 and complex numbers."""
    data = ((map_coordinates(interior, nodes.T[::-1] - 0.5, order=1) - 0.5) ** 2).sum()
    x, y = (nodes[edges[:, 1]] - nodes[edges[:, 0]]).T
    col, row = nodes[edges].mean(axis=1).astype(int).T
    c0, c2 = field[::2, row, col] + 1j * field[1::2, row, col]
    z = (y + 1j * x) / np.hypot(x, y)
    return np.dot(weights, [data, (x**2 + y**2).sum(), (abs(z**4 + c2 * z**2 + c0) ** 2).sum()])


def finite_differences(nodes, *rest):
    steps = 1e-7 * np.eye(nodes.size).reshape(-1, *nodes.shape)
    return np.reshape([energy_of(nodes + s, *rest) - energy_of(nodes - s, *rest) for s in steps], nodes.shape) / 2e-7


def random_graph(seed):
    rng = np.random.default_rng(seed)
    edges = np.array([(0, 1), (1, 2), (2, 3), (3, 0), (1, 4), (4, 5), (3, 5)])
    return rng.uniform(3, 9, (6, 2)), edges, rng.random((12, 12)), rng.uniform(-1, 1, (4, 12, 12))


@pytest.mark.parametrize("weights", np.eye(3).tolist())
@pytest.mark.parametrize("seed", range(4))
def test_each_gradient_against_finite_differences(seed, weights):
    nodes, edges, interior, field = random_graph(seed)
    gradient = Energy.of(interior, field, 0.5, nodes, edges, np.ones(6)).gradient(weights)
    assert gradient == pytest.approx(finite_differences(nodes, edges, interior, field, weights), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("alpha", [0, 0.9])
def test_the_optimizers_take_the_textbook_steps(alpha):
    nodes, edges, interior, field = random_graph(1)
    weights, rates, free = (
        np.linspace([1, 0.2, 0], [0.1, 0.1, 0.05], 8),
        (0.1 if alpha else 0.03) * 0.9 ** np.arange(8),
        np.arange(6) > 0,
    )
    expected, mean_square = nodes.copy(), 0
    for weight, rate in zip(weights, rates, strict=True):
        gradient = finite_differences(expected, edges, interior, field, weight)
        mean_square = alpha * mean_square + (1 - alpha) * gradient**2
        expected -= free[:, None] * rate * gradient / (np.sqrt(mean_square) + 1e-8 if alpha else 1)
    assert (np.floor(expected - 0.5) != np.floor(nodes - 0.5)).any()  # Some nodes enter another cell.
    moved = Energy.of(interior, field, 0.5, nodes, edges, free).descend(weights, rates, alpha)
    assert moved == pytest.approx(expected, abs=1e-3)


def test_a_corner_is_where_the_frame_direction_changes():
    u, v = np.exp(0.3j), np.exp(1.3j)  # Not at right angles.
    c0, c2 = u**2 * v**2, -(u**2 + v**2)
    field = np.broadcast_to(np.reshape([c0.real, c0.imag, c2.real, c2.imag], (4, 1, 1)), (4, 20, 20))
    path = 10 + 10j + np.cumsum([0, u, u * np.exp(0.3j), v, v, -u])
    edges = np.c_[np.arange(5), np.arange(1, 6)]
    assert np.flatnonzero(frame_corners(field, np.c_[path.imag, path.real], edges)).tolist() == [2, 4]


@every_method
@pytest.mark.parametrize("bands", [1, 2, 7])
def test_rows_10_to_19_and_columns_20_to_39(method, bands):
    maps = drawn([box(20, 10, 40, 20)], size=(50, 60), blur=0)[:bands]
    (house,) = polygonize(maps, transform=(0.5, 0, 500_000, 0, -0.5, 4_000_000), ground=0.5, method=method).geometries
    assert len(house.exterior.coords) == 5
    assert house.hausdorff_distance(box(500_010, 3_999_990, 500_020, 3_999_995)) < 0.005


@every_method
@pytest.mark.parametrize("degrees", [0, 7, 15, 30, 45])
@pytest.mark.parametrize(("bands", "blur"), [(1, 0), (7, 1)])
def test_rectangles_have_four_corners(method, degrees, bands, blur):
    true = affinity.rotate(box(25, 35, 75, 62), degrees)
    (house,) = polygonize(drawn([true], degrees, blur=blur)[:bands], method=method).geometries
    assert len(house.exterior.coords) == 5
    assert house.hausdorff_distance(true) < 0.5


@every_method
def test_a_courtyard_with_a_shed(method):
    shapes = [box(15, 15, 85, 85) - box(32, 32, 68, 68), box(44, 44, 56, 56)]
    shapes = [affinity.rotate(shape, 20) for shape in shapes]
    found = sorted(polygonize(drawn(shapes, 20), method=method).geometries, key=lambda shape: -shape.area)
    assert [len(shape.interiors) for shape in found] == [1, 0]
    assert shapely.hausdorff_distance(found, shapes).max() < 0.6


@every_method
def test_a_round_building_stays_round(method):
    true = shapely.Point(50, 50).buffer(35)
    (found,) = polygonize(drawn([true])[:1], method=method).geometries
    assert found.hausdorff_distance(true) < 2.5
    assert found.area == pytest.approx(true.area, rel=0.02)


@every_method
def test_buildings_end_where_the_data_does(method):
    maps = 0.8 * drawn([box(-20, -20, 30, 20), box(50, 50, 90, 80)])
    maps[:, :, 70:] = np.nan
    first, second = polygonize(maps, method=method).geometries
    assert first.bounds[:2] == (0, 0)
    assert second.bounds[2] == 70
    assert shapely.get_num_coordinates([first, second]).tolist() == [5, 5]


@every_method
def test_blank_and_full_maps(method):
    assert not len(polygonize(np.zeros((7, 20, 30), np.float32), method=method))
    assert polygonize(np.ones((20, 30), np.float32), method=method).geometries[0].equals(box(0, 0, 30, 20))


@pytest.mark.parametrize("degrees", [0, 30])
def test_skeletons_give_two_houses_one_wall(degrees):
    true = [affinity.rotate(box(x, 35, x + 30, 65), degrees, (50, 50)) for x in (20, 50)]
    found = sorted(polygonize(drawn(true, degrees), method="asm").geometries, key=lambda shape: shape.centroid.x)
    assert shapely.get_num_coordinates(found).tolist() == [5, 5]
    assert shapely.hausdorff_distance(found, true).max() < 1.5
    wall = found[0] & found[1]
    assert wall.geom_type == "LineString"
    assert wall.length > 27


@every_method
def test_results_do_not_depend_on_where_windows_fall(method, monkeypatch):
    shapes = [box(20, 20, 50, 45), box(50, 20, 75, 45), box(15, 70, 135, 90), box(90, 20, 130, 55)]
    maps = drawn([affinity.rotate(shape, 12, (75, 60)) for shape in shapes], 12, (120, 150))
    whole = polygonize(maps, method=method).geometries
    moved = polygonize(np.pad(maps, [(0, 0), (37, 0), (1001, 0)], "edge"), method=method).geometries
    assert shapely.equals_exact(shapely.transform(moved, lambda xy: xy - [1001, 37]), whole).all()
    monkeypatch.setattr(stream, "TILE_ROWS", 40)
    monkeypatch.setattr(stream, "TILE_COLS", 56)
    cut = polygonize(maps, method=method).geometries
    assert shapely.get_num_coordinates(cut).tolist() == shapely.get_num_coordinates(whole).tolist()
    assert shapely.hausdorff_distance(cut, whole).max() < 0.05


@every_method
@given(seed=st.integers(0, 10_000))
def test_noise_gives_valid_polygons_that_do_not_overlap(method, seed):
    maps = gaussian_filter(np.random.default_rng(seed).normal(size=(7, 40, 40)), (0, 1.5, 1.5)) * 4
    maps[:3] = (maps[:3] + np.reshape([0.6, 0.2, 0], (3, 1, 1))).clip(0, 1)
    found = polygonize(maps.astype(np.float32), method=method).geometries
    assert shapely.is_valid(found).all()
    assert shapely.area(found).sum() == pytest.approx(shapely.union_all(found).area, abs=1e-4)


@pytest.mark.parametrize(("name", "papers"), [("network", 0.311), ("ideal", 0.734)])
def test_skeletons_are_as_good_as_the_papers(name, papers, real_data):
    with rasterio.open(real_data / "banepa" / f"maps-{name}.tif") as file:
        maps = file.read() * np.reshape(file.scales, (-1, 1, 1)) + np.reshape(file.offsets, (-1, 1, 1))
        truth = read_vectors(real_data / "banepa" / "buildings.geojson", file.crs).polygons
        truth = [affinity.affine_transform(house, (~file.transform).to_shapely()) for house in truth]
    found = polygonize(maps, ground=0.26, method="asm").geometries
    scores = score_polygons(truth, found, box(0, 0, file.width, file.height))
    assert scores["quality"] > papers
    assert (scores["invalid"], scores["overlap"]) == pytest.approx((0, 0), abs=1e-3)
