import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from affine import Affine
from scipy import ndimage

from engine.card import Card
from engine.prediction import Network, Predictor
from imagery import Preprocessing
from polygonizers import FRAME_FIELD_BANDS

HALF_METRE = Affine(0.5, 0, 500000, 0, -0.5, 4000000)
RGB = Preprocessing(("red", "green", "blue"), "uint8", (100.0,) * 3, (50.0,) * 3, (0.0,) * 3, (255.0,) * 3, 0.5)
COVER = {10: "roof", 30: "forest", 50: "water"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def scene(tmp_path):
    """Writes bands × rows × columns under tmp_path, with its corner at that row and column of one lattice."""

    def write(name, values, row=0, col=0, colours=None, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        count, height, width = values.shape
        place = Affine(0.5, 0, HALF_METRE.c + col / 2, 0, -0.5, HALF_METRE.f - row / 2)
        options = {"crs": "EPSG:32633", "transform": place, **options}
        with rasterio.open(path, "w", width=width, height=height, count=count, dtype=values.dtype, **options) as file:
            if colours:
                file.colorinterp = [rasterio.enums.ColorInterp[colour] for colour in colours]
            file.write(values)
        return path

    return write


@pytest.fixture
def noise():
    return lambda height, width, seed=0: np.random.default_rng(seed).integers(1, 256, (3, height, width), np.uint8)


@pytest.fixture
def houses():
    """An image with a red roof on each (top, left, bottom, right)."""

    def draw(height, width, boxes):
        image = np.full((3, height, width), 20, np.uint8)
        for top, left, bottom, right in boxes:
            image[0, top:bottom, left:right] = 240
        return image

    return draw


@pytest.fixture
def model():
    """A Predictor on a network in NumPy, whose right answer is plain. `predictor.seen` lists the windows' shapes.

    "cover" picks the brightest band, "roofs" finds red, and "field" adds an edge, a vertex and an upright frame field.
    With `blur`, a pixel depends on its neighbours.
    """

    def build(kind="cover", classes=COVER, blur=1, preprocessing=RGB, digest="one", **settings):
        seen = []

        def run(images):
            seen.append(images.shape[2:])
            values = ndimage.uniform_filter(np.nan_to_num(images), (1, 1, blur, blur), mode="constant")
            if kind == "cover":
                return (values + 1) / (values + 1).sum(axis=1, keepdims=True)
            red = (values[:, :1] / 260).astype(np.float32)
            return red if kind == "roofs" else np.concatenate([red, *(0 * red + v for v in (0, 0, -1, 0, 0, 0))], 1)

        classes = classes if kind == "cover" else {0: "background", 1: "house"}
        outputs = {"cover": list(classes.values()), "roofs": ["interior"], "field": list(FRAME_FIELD_BANDS)}[kind]
        task = "frame_field" if kind == "field" else "segmentation"
        card = Card(task, {}, preprocessing.to_dict(), list(classes.values()), list(classes), 64)
        predictor = Predictor(Network(run, card, outputs, 128, "NumPy", digest), **{"overlap": 32, **settings})
        predictor.seen = seen
        return predictor

    return build


@pytest.fixture
def checkpoint(tmp_path):
    """Saves a checkpoint, and returns its path. By default it is a 1×1 convolution that picks the brightest band."""
    import torch

    from engine.config.network import build_model

    def save(config=None, task="segmentation", classes=COVER, name="model.ckpt", crop=64, gain=1.0, **preprocessing):
        block = config or {"_target_": "torch.nn.Conv2d", "in_channels": 3, "out_channels": 3, "kernel_size": 1}
        torch.manual_seed(0)
        weights = build_model(block, task, len(classes)).state_dict()
        if config is None:
            weights = {"weight": gain * torch.eye(3)[:, :, None, None], "bias": torch.tensor([2e-3, 1e-3, 0])}
        card = Card(task, block, RGB.to_dict() | preprocessing, list(classes.values()), list(classes), crop)
        torch.save({"format_version": 1, "card": card.to_dict(), "state_dict": weights}, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def brightest():
    """The right labels for an image."""
    return lambda image, classes=COVER: np.array(list(classes))[image.argmax(axis=0)]


@pytest.fixture
def band():
    def read(path):
        with rasterio.open(path) as file:
            return file.read(1)

    return read


@pytest.fixture
def layer():
    """A vector file's polygons, and its columns by name."""

    def read(path):
        meta, _, wkb, columns = pyogrio.raw.read(path)
        return shapely.from_wkb(wkb), dict(zip(meta["fields"], columns, strict=True))

    return read
