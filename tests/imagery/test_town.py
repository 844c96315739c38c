import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from rasterio.features import rasterize

from imagery import write_town


def outlines(town):
    return shapely.from_wkb(pyogrio.raw.read(town.buildings)[2])


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return write_town(tmp_path_factory.mktemp("town"), width=640, train_height=512, val_height=128)


def test_the_scenes_adjoin_in_the_outlines_crs(town):
    with rasterio.open(town.train) as train, rasterio.open(town.val) as val:
        assert (train.shape, val.shape, train.count, train.res) == ((512, 640), (128, 640), 3, (0.3, 0.3))
        assert train.bounds.bottom == pytest.approx(val.bounds.top, abs=1e-6)
        assert train.crs == val.crs == pyogrio.read_info(town.buildings)["crs"]


def test_every_kind_of_building_occurs_and_none_overlap(town):
    buildings = outlines(town)
    assert shapely.is_valid(buildings).all()
    assert set(shapely.get_num_coordinates(buildings)) == {5, 7, 10}  # Rectangles, Ls and courtyards.
    first, second = buildings[np.array(np.triu_indices(len(buildings), 1))]
    assert shapely.dwithin(first, second, 1e-6).sum() > 5
    assert shapely.area(buildings).sum() == pytest.approx(shapely.union_all(buildings).area)
    walls = np.array([np.diff(building.exterior.coords[:2], axis=0)[0] for building in buildings])
    assert len(np.unique(np.degrees(np.arctan2(*walls.T)) % 90 // 15)) == 6


def test_outlines_lie_on_the_roofs_edges(town):
    with rasterio.open(town.train) as scene:
        contrast = np.hypot(*np.gradient(scene.read().astype(float), axis=(1, 2))).sum(0)
        edges = rasterize(shapely.boundary(outlines(town)), scene.shape, transform=scene.transform) > 0
    shifts = [(row, column) for row in (-2, 0, 2) for column in (-2, 0, 2)]
    assert max(shifts, key=lambda shift: contrast[np.roll(edges, shift, (0, 1))].mean()) == (0, 0)


def test_the_seed_decides_the_town_and_writing_again_replaces_it(tmp_path):
    def written(seed):
        town = write_town(tmp_path, seed, width=128, train_height=96, val_height=32)
        return town.train.read_bytes(), shapely.to_wkb(outlines(town)).tolist()

    assert written(1) == written(1) != written(2)


def test_a_town_too_small_is_refused(tmp_path):
    with pytest.raises(ValueError, match="32 pixels or more, not 8"):
        write_town(tmp_path, width=8)
