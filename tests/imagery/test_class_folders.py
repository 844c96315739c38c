import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from imagery import ClassFolders, DataError, Normalize, read_picture

PIXELS = np.random.default_rng(0).integers(0, 255, (12, 16, 3), "uint8")


@pytest.fixture
def folders(tmp_path):
    def write(root, **counts):
        for name, count in counts.items():
            (tmp_path / root / name).mkdir(parents=True)
            for i in range(count):
                Image.fromarray(PIXELS).save(tmp_path / root / name / f"{i}.png")
        return tmp_path / root

    return write


def test_samples_are_raw_and_strays_are_passed_over(folders):
    root = folders("train", river=2, forest=1, empty=0, **{".ipynb_checkpoints": 1})
    for stray in (".DS_Store", "river/.DS_Store", "river/._0.png", "river/Thumbs.db"):
        (root / stray).write_text("stray")
    dataset = ClassFolders(root)
    assert (dataset.class_names, dataset.class_counts().tolist()) == (["forest", "river"], [1, 2])
    assert [sample["label"].item() for sample in dataset] == [0, 1, 1]
    np.testing.assert_array_equal(dataset[0]["image"], PIXELS.transpose(2, 0, 1))
    np.testing.assert_allclose(dataset.measure().mean, PIXELS.mean(axis=(0, 1)))
    with pytest.raises(DataError, match="a folder of pictures for each class"):
        ClassFolders(root / "river")


def test_classes_are_numbered_as_in_training(folders):
    train, val = ClassFolders(folders("train", a=1, b=1, c=1)), ClassFolders(folders("val", a=1, c=1))
    val.match(train.measure(), train)
    assert ([sample["label"].item() for sample in val], val.class_counts().tolist()) == ([0, 2], [1, 0, 1])
    with pytest.raises(DataError, match="training lacks: d"):
        ClassFolders(folders("test", d=1)).match(train.measure(), train)


def test_mixed_sizes_and_modes_are_read_as_in_prediction(folders):
    root = folders("train", a=0)
    grey = Image.new("RGB", (9, 9), (102, 102, 102))
    names = {"L": "png", "P": "gif", "RGBA": "png", "CMYK": "jpg", "LA": "png", "RGB": "tif"}
    for i, (mode, suffix) in enumerate(names.items()):
        grey.convert(mode).resize((10 + i, 20)).save(root / "a" / f"{mode}.{suffix}")
    grey.convert("L").save(root / "a" / "grey.tif")
    dataset = ClassFolders(root)
    preprocessing = dataset.measure()
    for source, sample in zip(dataset.sources, dataset, strict=True):
        np.testing.assert_allclose(sample["image"], np.full((3, 224, 224), 102), atol=1)
        np.testing.assert_array_equal(read_picture(source.path, preprocessing), sample["image"])


def test_a_photo_is_turned_upright(folders):
    root = folders("train", a=2)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(root / "a" / "turned.png", exif=exif)
    np.testing.assert_array_equal(ClassFolders(root)[2]["image"], PIXELS.transpose(2, 0, 1))


def test_multi_band_geotiffs(write_raster, tmp_path):
    values = np.random.default_rng(0).integers(0, 9000, (13, 8, 8), "uint16")
    write_raster("a/0.tif", values)
    np.testing.assert_array_equal(ClassFolders(tmp_path)[0]["image"], values)
    dataset = ClassFolders(tmp_path, bands=[4, 2], transform=v2.RandomHorizontalFlip(1))
    np.testing.assert_array_equal(dataset[0]["image"], values[[3, 1], :, ::-1])


@pytest.mark.parametrize("to_tensor", [[transforms.ToTensor()], [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]])
def test_the_network_sees_what_a_transform_gives_in_prediction_too(folders, to_tensor):
    steps = [transforms.Resize((8, 6)), *to_tensor, transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])]
    dataset = ClassFolders(folders("train", a=1), transform=transforms.Compose(steps))
    preprocessing = dataset.measure()
    expected = transforms.Compose(steps)(Image.fromarray(PIXELS))
    for raw in (dataset[0]["image"], torch.from_numpy(read_picture(dataset.sources[0], preprocessing))):
        np.testing.assert_allclose(Normalize(preprocessing)(raw), expected, atol=1e-5)


def test_a_split_is_stratified_and_repeats(folders):
    dataset = ClassFolders(folders("train", a=10, b=5, c=1))
    train, val = dataset.split(0.2, seed=1)
    assert (train.class_counts().tolist(), val.class_counts().tolist()) == ([8, 4, 1], [2, 1, 0])
    assert set(train.sources) | set(val.sources) == set(dataset.sources)
    assert dataset.split(0.2, seed=1)[1].sources == val.sources != dataset.split(0.2, seed=2)[1].sources


def test_check_lists_every_bad_file_and_the_fingerprint_follows_the_data(folders, tmp_path):
    root = folders("train", a=3)
    fingerprint = ClassFolders(root).fingerprint()
    assert ClassFolders(shutil.copytree(root, tmp_path / "moved")).fingerprint() == fingerprint
    (root / "a" / "0.png").write_bytes(b"")
    (root / "a" / "2.png").write_bytes((root / "a" / "2.png").read_bytes()[:200])
    dataset = ClassFolders(root)
    first, second = dataset.check()
    assert "0.png" in first
    assert "2.png" in second
    assert dataset.fingerprint() != fingerprint


def test_pictures_shared_with_validation_are_reported(tmp_path, caplog):
    for folder in "train/cat", "val/cat":
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / folder / "a.png")
    train = ClassFolders(tmp_path / "train")
    train.hold_out([ClassFolders(tmp_path / "val")])
    assert "too high" not in caplog.text
    train.hold_out([ClassFolders(tmp_path / "val/../train")])
    assert "1 training pictures" in caplog.text
