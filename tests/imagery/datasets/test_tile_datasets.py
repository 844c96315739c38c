import unicodedata

import numpy as np
import pytest
import rasterio
import shapely
import torch
from rasterio import features
from torch.utils.data import default_collate

from imagery import DataError, FrameFieldSegmentationDataset, SceneDataset, SegmentationDataset

CLEAN = "image,mask\nimages/é 1.tif,masks/é 1.tif\nimages/2.tif,masks/2.tif\n"


def index(files, text=CLEAN, encoding="utf-8"):
    files.path("index.csv").write_bytes(text.encode(encoding))
    return files.path("index.csv")


@pytest.fixture
def tiles(files):
    for number, name in enumerate(["é 1", "2"]):
        files.image(f"images/{name}.tif", at=(32 * number, 0))
        files.mask(f"masks/{name}.tif", [0, 255] if number else [255, 0], at=(32 * number, 0))
    return files


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("image,mask", '" Image ","Polygon Mask"'),
        "Tiles, spring\n\n" + CLEAN.replace("\n", ",,\n,,\n\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("images/", "/images/").replace("masks/", "./masks/"),
        unicodedata.normalize("NFD", CLEAN),
        ',note,mask,image\n0,"a;b,\nc",masks/é 1.tif,images/é 1.tif\n,note,mask,image\n1,,masks/2.tif,images/2.tif',
    ],
)
def test_an_index_reads_alike_however_it_was_saved(tiles, text):
    expected = [
        {"image": str(tiles.path(f"images/{n}.tif")), "mask": str(tiles.path(f"masks/{n}.tif"))} for n in ["é 1", "2"]
    ]
    assert SegmentationDataset(index(tiles, text)).rows == expected


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (CLEAN, "cp1252", "Save it as 'CSV UTF-8'"),
        (CLEAN, "utf-16", "Save it as 'CSV UTF-8'"),
        ("", "utf-8", "no header with `image`"),
        ("image,mask\n", "utf-8", "lists no tiles"),
        ("image,label\na,b", "utf-8", "no column `mask` or `polygon_mask`. Its columns are image, label"),
        ("image,mask,Mask\na,b,c", "utf-8", "more than one column `mask`"),
        (CLEAN + "a.tif,\n", "utf-8", "line 4: the column `mask` is empty"),
        (CLEAN + "a,1.tif,b.tif\n", "utf-8", "line 4: more cells than columns"),
        ('image,mask,note\na.tif,b.tif,"5 inch\nc.tif,d.tif,\n', "utf-8", "quot"),
    ],
)
def test_an_unclear_index_is_refused_with_the_cause(tiles, text, encoding, message):
    with pytest.raises(DataError, match=message):
        SegmentationDataset(index(tiles, text, encoding))


def test_a_path_that_could_mean_two_files_needs_root_dir(tiles, monkeypatch):
    tiles.image("elsewhere/images/2.tif")
    monkeypatch.chdir(tiles.path("elsewhere"))
    with pytest.raises(DataError, match=r"line 3.*root_dir"):
        SegmentationDataset(index(tiles))
    assert len(SegmentationDataset(index(tiles), tiles.folder)) == 2


def test_all_missing_files_are_named_at_once(tiles):
    data = SegmentationDataset(index(tiles, CLEAN + "gone.tif,masks/2.tif\nimages/2.tif,lost.tif\n"))
    with pytest.raises(DataError, match=r"(?s)gone\.tif.*lost\.tif"):
        len(data)
    assert len(data.check()) == 2


def test_the_arguments_of_the_peer(tiles):
    path = index(tiles, CLEAN.replace("image,mask", "RGB,truth"))
    options = {"n_classes": 2, "use_rasterio": True, "selected_bands": [2], "n_first_rows_to_read": 1}
    (sample,) = SegmentationDataset(path, image_key="RGB", mask_key="truth", **options)
    assert sample["image"][:, 0, 5].tolist() == [6] and sample["mask"][0, [0, -1]].tolist() == [1, 0]


def test_n_classes_fixes_the_numbers(tiles):
    tiles.mask("masks/2.tif", [0, 3], at=(32, 0))
    data = SegmentationDataset(index(tiles), n_classes=5)
    assert data[1]["mask"].unique().tolist() == [0, 3] and data.label_values == [0, 1, 2, 3, 4]
    with pytest.raises(DataError, match=r"2\.tif holds the label value 3"):
        SegmentationDataset(index(tiles), n_classes=3)[1]


def test_unequal_tiles_make_one_batch_and_every_pixel_counts_once(files):
    shapes = [(30, 41), (33, 37), (20, 41), (100, 45)]
    for number, shape in enumerate(shapes):
        files.raster(f"i{number}.png", np.full((3, *shape), 9, np.uint8))
        files.mask(f"m{number}.png", [0, 1], shape)
    path = index(files, "image,mask\n" + "".join(f"i{n}.png,m{n}.png\n" for n in range(4)))
    batch = default_collate(list(FrameFieldSegmentationDataset(path)))
    assert batch["gt_field"].shape == (3 + 4, 2, 33, 45)
    assert batch["valid"].sum() == sum(height * width for height, width in shapes)


def test_shared_tiles_are_reported(tiles, caplog):
    train = SegmentationDataset(index(tiles))
    train.hold_out([SegmentationDataset(index(tiles), n_first_rows_to_read=1)])
    assert "1 of the 2 training tiles" in caplog.text and "é 1.tif" in caplog.text and len(train) == 2


@pytest.fixture
def wall(files):
    """Writes a tile whose one wall runs 30° from the row axis, with its angle byte measured as given."""

    def write(degrees, columns=("boundary_mask", "vertex_mask", "crossfield_mask", "distance_mask", "size_mask")):
        line = shapely.LineString([(16 - 50, 16 - 86.6), (16 + 50, 16 + 86.6)])
        edge = features.rasterize([line.buffer(1.2)], (32, 32)).astype(np.uint8)
        inside = features.rasterize([line.buffer(99, single_sided=True)], (32, 32)).astype(np.uint8)
        layers = {
            "polygon_mask": inside * 255,
            "boundary_mask": edge * 255,
            "vertex_mask": np.eye(32, dtype=np.uint8),
            "crossfield_mask": edge * round(255 * degrees / 180),
            "distance_mask": np.full((32, 32), 0.25, np.float32),
            "size_mask": np.where(inside, 0.5, 1).astype(np.float32),
        }
        names = ["polygon_mask", *columns]
        cells = [files.image().name, *(files.raster(f"{name}.tif", layers[name]).name for name in names)]
        return index(files, f"image,{','.join(names)}\n{','.join(cells)}\n")

    return write


def degrees_along_edge(sample):
    row, col = sample["gt_field"][:, 6:26, 6:26][:, sample["gt_polygons_image"][1, 6:26, 6:26] > 0]
    return torch.atan2(col, row).rad2deg().remainder(180).numpy()


@pytest.mark.parametrize(("saved", "axis", "wrong"), [(30, "row", "column"), (60, "column", "row")])
def test_angles_follow_their_convention_and_the_wrong_one_is_refused(wall, saved, axis, wrong):
    sample = FrameFieldSegmentationDataset(wall(saved), angles_from=axis)[0]
    np.testing.assert_allclose(degrees_along_edge(sample), 30, atol=0.5)
    assert torch.equal(sample["gt_field"].norm(dim=0) > 0.99, sample["gt_polygons_image"][1] == 1)
    with pytest.raises(DataError, match=f"angles_from: {axis}"):
        len(FrameFieldSegmentationDataset(wall(saved), angles_from=wrong))


@pytest.mark.parametrize("columns", [(), ("boundary_mask",), ("crossfield_mask",)])
def test_missing_targets_are_worked_out(wall, columns):
    sample = FrameFieldSegmentationDataset(wall(30, columns), return_size_mask=True)[0]
    assert np.median(degrees_along_edge(sample)) == pytest.approx(30, abs=3)
    assert sample["sizes"].min() == pytest.approx(0.5, abs=0.02)


def test_saved_distances_become_pixels_and_sizes_shares_of_the_sample(wall):
    data = FrameFieldSegmentationDataset(wall(30), crop_size=64)
    assert "distances" not in data[0]
    data.request({"distances", "sizes"})
    sample = data[0]
    assert (sample["distances"][0, :32, :32] == 16).all() and sample["sizes"].unique().tolist() == [0.125, 1]
    np.testing.assert_array_equal(sample["gt_polygons_image"][2, :32, :32], np.eye(32))


def test_a_check_reads_the_target_files_too(files, wall):
    path = wall(30)
    files.raster("size_mask.tif", np.ones((8, 8), np.float32))
    (problem,) = FrameFieldSegmentationDataset(path).check()
    assert "size_mask.tif" in problem


def test_the_peers_masks_agree_with_targets_drawn_from_the_vectors(real_data):
    folder = real_data / "peer-dataset"
    theirs = FrameFieldSegmentationDataset(folder / "index.csv")[0]
    scene = SceneDataset(folder / "images" / "r256c512.tif", real_data / "banepa" / "buildings.geojson")
    scene.request({"gt_polygons_image", "gt_field"})
    ours = scene[0]
    with rasterio.open(folder / "images" / "r256c512.tif") as image:
        np.testing.assert_array_equal(theirs["image"], image.read())
    assert (ours["mask"] == theirs["mask"]).float().mean() > 0.95
    both = (ours["gt_polygons_image"][1] == 1) & (theirs["gt_polygons_image"][1] == 1)
    assert (ours["gt_field"] * theirs["gt_field"]).sum(0).abs()[both].median() > 0.999
