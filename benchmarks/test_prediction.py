import numpy as np
import pytest
import rasterio
from affine import Affine

from benchmarks.workloads.prediction import predictor_for
from engine.prediction import Predictor, Products, predict_files
from imagery import write_town


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return write_town(tmp_path_factory.mktemp("town"), width=512, train_height=512, val_height=128)


@pytest.fixture(scope="module")
def predictor(town):
    return predictor_for(town.train)


@pytest.mark.parametrize("scene", ["val", "train"])
def test_frame_field_unet(benchmark, predictor, town, scene):
    assert np.isfinite(benchmark(predictor.maps, getattr(town, scene))).all()


@pytest.mark.parametrize(("side", "sheets"), [(2048, 1), (256, 8)], ids=["one scene", "64 sheets"])
def test_all_but_the_network(benchmark, request, tmp_path, side, sheets):
    """Reading, blending and writing, around a network of one 1×1 convolution."""
    pixels = (
        np.random.default_rng(0).integers(0, 256, (3, side // 16, side // 16), np.uint8).repeat(16, 1).repeat(16, 2)
    )
    (tmp_path / "in").mkdir()
    for row, col in np.ndindex(sheets, sheets):
        place = Affine(0.5, 0, 500000 + col * side / 2, 0, -0.5, 4000000 - row * side / 2)
        profile = {"width": side, "height": side, "count": 3, "dtype": "uint8", "crs": "EPSG:32633", "transform": place}
        with rasterio.open(tmp_path / f"in/{row}-{col}.tif", "w", **profile) as file:
            file.write(pixels)
    tiny = Predictor(request.config.rootpath / "tests/fixtures/export-v1.onnx")
    report = benchmark(predict_files, tiny, tmp_path / "in", tmp_path / "out", Products(overwrite=True))
    assert len(report.written) == 2 * sheets**2
