"""Running again, running on more scenes, and the split."""

import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.crs import CRS
from rasterio.warp import transform

from engine.preparation import job, plan
from engine.preparation.records import Scene, Tile
from engine.preparation.split import assign_splits
from imagery import DataError, Grid
from imagery.raster_file import Window

HOUSES = [(col, 8, col + 12, 20) for col in range(8, 256, 32)]


@pytest.fixture
def street(files):
    return files.image("street.tif", shape=(32, 256)), files.vectors("houses.gpkg", HOUSES)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".mansard" not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_only_what_changed_is_made_again(files, street, prepare, rows, out):
    assert prepare(*street).made == 8
    splits = [row["split"] for row in rows()]
    assert prepare(*street).made == 0
    (out / "vertex_masks/street_r0c32.tif").write_bytes(b"")
    assert prepare(*street).made == 1
    image, fewer = street[0], files.vectors("fewer.gpkg", HOUSES[1:])
    assert prepare(image, fewer).made == 2  # Distances reach into the next tile.
    files.raster("street.tif", np.ones((2, 32, 256), np.uint16))
    assert prepare(image, fewer).made == 8
    assert [row["split"] for row in rows()] == splits

    prepare(image, fewer, tile_size=128, masks=["polygon"])
    prepare(image, fewer, out.with_name("fresh"), tile_size=128, masks=["polygon"])
    assert contents(out) == contents(out.with_name("fresh"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_run_goes_on_and_ends_like_an_unbroken_one(street, prepare, out):
    def die_at_the_fourth_tile():
        note = job.Folder.note_made

        def note_or_die(folder, tile):
            if tile.name == "street_r0c96":
                os.kill(os.getpid(), signal.SIGKILL)
            note(folder, tile)

        job.Folder.note_made = note_or_die
        prepare(*street, workers=2)

    prepare(*street, out.with_name("unbroken"))
    child = multiprocessing.get_context("fork").Process(target=die_at_the_fourth_tile)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert not (out / "index.csv").exists()
    assert prepare(*street, workers=2).made == 5
    assert contents(out) == contents(out.with_name("unbroken"))


def test_a_namesake_leaves_the_first_scene_alone(files, prepare, rows, out):
    labels = files.vectors("houses.gpkg", HOUSES)
    prepare(files.image("2023/a.tif", shape=(32, 256)), labels)
    first_rows, tiles = rows(), contents(out / "images")
    prepare(files.raster("2024/a.tif", np.ones((2, 32, 256), np.uint16)), labels, seed=1)
    assert rows()[8:] == first_rows
    assert tiles.items() < contents(out / "images").items()
    assert rows()[0]["image"] == "images/2024_a_r0c0.tif"
    assert [row["split"] for row in rows()[:8]] == [row["split"] for row in first_rows]


def test_a_moved_scene_is_known_again(street, prepare, rows, tmp_path):
    image, labels = street
    prepare(image, labels)
    (tmp_path / "elsewhere").mkdir()
    assert prepare(shutil.move(image, tmp_path / "elsewhere"), labels).made == 0
    assert len(rows()) == 8


def test_two_runs_at_once_both_reach_the_index(files, prepare, rows):
    labels = files.vectors("houses.gpkg", HOUSES)
    images = [files.image(f"{col}/a.tif", shape=(32, 64), at=(col, 0)) for col in (0, 64)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda image: prepare(image, labels), images))
    assert len({row["image"] for row in rows()}) == 4


def test_no_file_of_the_user_is_lost(files, street, prepare, rows, out):
    own_mask, own_index = files.path("out/polygon_masks/street_r0c0.tif"), files.path("out/train.csv")
    own_mask.write_text("mine")
    own_index.write_text("mine")
    with pytest.raises(ValueError, match=r"train\.csv is not from"):
        prepare(*street)
    prepare(*street, index="new.csv")
    assert own_mask.read_text() == own_index.read_text() == "mine"
    assert len(rows("new_train.csv")) + len(rows("new_val.csv")) == 8

    (out / "new.csv").write_text("edited")
    prepare(*street, index="new.csv")
    assert [path.read_text() for path in out.glob("new.edited-*.csv")] == ["edited"]
    with pytest.raises(DataError, match="all outputs of an earlier run"):
        prepare(out / "images", street[1], index="new.csv")


def test_an_edited_mask_stays_or_is_kept_beside_its_replacement(street, prepare, out):
    prepare(*street)
    mask = out / "boundary_masks/street_r0c0.tif"
    with rasterio.open(mask, "r+") as file:
        file.write(np.full((1, 32, 32), 255, np.uint8))
    edited = mask.read_bytes()
    assert prepare(*street).made == 0 and mask.read_bytes() == edited
    prepare(*street, masks=["polygon"])
    assert [path.read_bytes() for path in out.rglob("*.edited-*")] == [edited]
    assert not mask.exists() and not (out / "vertex_masks").exists()


def test_the_advice_suits_every_tile_of_the_index(files, street, prepare, caplog):
    prepare(*street)
    report = prepare(files.image("more.tif", shape=(32, 64)), street[1], objects=["boxes"])
    assert "_target_: imagery.FrameField" in report.advice and "have bounding_boxes" in caplog.text


def test_planning_on_several_cores_changes_nothing(files, street, prepare, out, monkeypatch):
    monkeypatch.setattr(plan, "SITES_A_WORKER", 1)
    images = [files.image(f"{col}.tif", at=(col, 0), shape=(32, 32)) for col in range(0, 128, 32)]
    assert prepare(images, street[1], workers=2).made == 4
    assert prepare(images, street[1], workers=1).made == 0


def test_a_damaged_scene_is_named_and_the_others_are_listed(files, street, prepare, rows):
    damaged = files.image("damaged.tif", shape=(64, 256))
    damaged.write_bytes(damaged.read_bytes()[:-9000])
    with pytest.raises(DataError, match=r"damaged\.tif can't be read"):
        prepare([damaged, street[0]], street[1])
    assert {row["image"].partition("_")[0] for row in rows()} == {"images/street"}


def test_a_value_means_one_class_in_all_scenes(files, prepare, out):
    def add(name, kinds):
        labels = files.vectors(f"{name}.gpkg", HOUSES[: len(kinds)], kind=kinds)
        return prepare(files.image(f"{name}.tif", shape=(32, 96)), labels, class_field="kind")

    add("first", ["barn", "house", "shed"])
    add("second", ["shed"])
    with rasterio.open(out / "polygon_masks/second_r0c0.tif") as mask:
        assert mask.read(1)[10, 10] == 2
    with pytest.raises(DataError, match="church"):
        add("third", ["church"])


def scene(col, size, crs, share):
    """400 × 200 m, that far east of one origin."""
    (x,), (y,) = transform("EPSG:32631", crs, [500_000 + col], [4_000_000])
    tiles = [Tile(window, [], "", class_count=1) for window in Window(0, 0, 200, 400).pieces(size)]
    return Scene("", "", None, CRS.from_string(crs).to_wkt(), [1, 0, x, 0, -1, y], share, 0, False, [], tiles)


def ground(scenes, split):
    grids = [
        Grid(
            width, height, CRS.from_wkt(each.crs), Affine(1, 0, each.transform[2] + col, 0, -1, each.transform[5] - row)
        )
        for each in scenes
        for row, col, height, width in (tile.window for tile in each.tiles if tile.split == split)
    ]
    return shapely.union_all([grid.footprint(CRS.from_epsg(32631)) for grid in grids])


@settings(max_examples=10, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 500), st.integers(60, 128), st.sampled_from(["EPSG:32631", "EPSG:32630"])),
        min_size=1,
        max_size=3,
    ),
    st.booleans(),
)
def test_training_and_validation_share_no_ground(layouts, in_one_run):
    scenes = [scene(*layout, 0.2) for layout in layouts]
    for new in [scenes] if in_one_run else [[each] for each in scenes]:
        assign_splits(new, scenes, 0.2, seed=0)
    train, val = ground(scenes, "train"), ground(scenes, "val")
    assert train.area > val.area > 0
    assert (train & val).buffer(-0.4).is_empty


@pytest.mark.parametrize("share", [0, 0.1, 0.3, 1])
def test_validation_gets_its_share(share):
    scenes = [scene(0, 20, "EPSG:32631", share)]
    assign_splits(scenes, scenes, share, seed=0)
    assert np.mean([tile.split == "val" for tile in scenes[0].tiles]) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_a_lone_whole_tile_is_for_training(seed):
    scenes = [scene(0, 350, "EPSG:32631", 0.2)]
    assign_splits(scenes, scenes, 0.2, seed)
    assert [tile.split for tile in scenes[0].tiles] == ["train", "val"]


def test_an_earlier_scene_never_decides_silently_what_255_means(files, prepare):
    prepare(files.image("first.tif"), files.mask("first_mask.tif", [0, 1, 255]))
    with pytest.raises(DataError, match="may mark objects or ground to ignore"):
        prepare(files.image("second.tif"), files.mask("second_mask.tif", [0, 255]))
