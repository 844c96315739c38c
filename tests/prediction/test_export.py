import json
import sys

import numpy as np
import onnx
import pytest
import torch

from engine import export
from engine.bundle import load_bundle
from engine.prediction import Predictor, conversion, load_network, loading

UNET = {
    "_target_": "segmentation_models_pytorch.Unet",
    "encoder_name": "tu-test_resnet",
    "encoder_weights": None,
    "decoder_channels": [8] * 5,
}
USERS_MODELS = """
import torch

class Plain(torch.nn.Module):
    def forward(self, image):
        return image

class Pooling(Plain):
    def forward(self, image):
        return image - image.mean((2, 3), keepdim=True)

class Strided(Plain):
    def forward(self, image):
        return image + torch.nn.functional.interpolate(torch.nn.functional.max_pool2d(image, 4), scale_factor=4)

class Pyramid(Plain):
    def __init__(self):
        super().__init__()
        self.pool = torch.nn.AdaptiveAvgPool2d((3, 6))

    def forward(self, image):
        return torch.nn.functional.interpolate(self.pool(image), image.shape[2:], mode="bilinear")

class OneSize(Plain):
    def forward(self, image):
        assert image.shape[2:] == (64, 64)
        return image

class Branching(Plain):
    def forward(self, image):
        return image if image.shape[2] < 100 else -image
"""


@pytest.fixture
def users_model(tmp_path, monkeypatch, checkpoint):
    (tmp_path / "users_models.py").write_text(USERS_MODELS)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name: checkpoint({"_target_": f"users_models.{name}"})
    sys.modules.pop("users_models", None)


def test_a_frame_field_export_equals_pytorch_at_any_size(tmp_path, checkpoint, noise):
    config = {"_target_": "models.FrameFieldModel", "segmentation_model": UNET}
    source = checkpoint(config, "frame_field", {0: "background", 1: "house"})
    assert export.main([str(source), "--output", str(tmp_path / "model.onnx")]) == 0
    network, reference = load_network(tmp_path / "model.onnx"), load_bundle(source).network()
    assert network.outputs == ["interior", "edge", "vertex", "c0_re", "c0_im", "c2_re", "c2_im"]
    for count, height, width in (1, 1, 1), (3, 64, 32), (1, 77, 201):
        padded = np.full((count, 3, -(-height // 32) * 32, -(-width // 32) * 32), np.nan, np.float32)
        padded[:, :, :height, :width] = noise(height, width)
        expected = reference(torch.from_numpy(padded)).detach()[:, :, :height, :width]
        np.testing.assert_allclose(network.run(padded[:, :, :height, :width].copy()), expected, atol=1e-5)
    # The decoder's five doublings were folded into its convolutions.
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert operators.count("DepthToSpace") == 5 and "Resize" not in operators


def test_a_segformer_decoder_exports_with_its_linear_steps_merged(checkpoint, noise):
    config = {"_target_": "segmentation_models_pytorch.Segformer", "encoder_name": "tu-test_resnet", "classes": 3}
    source = checkpoint(config | {"encoder_weights": None, "decoder_segmentation_channels": 8})
    content = conversion.Converter(load_bundle(source)).onnx(patient=False)
    image = noise(96, 160)[None].astype(np.float32)
    expected = load_bundle(source).network()(torch.from_numpy(image)).detach()
    np.testing.assert_allclose(conversion.onnx_network(content, "it").run(image), expected, atol=1e-5)
    # The plain decoder turns each stage into rows and back. The one that is left is the softmax's.
    assert [node.op_type for node in onnx.load_from_string(content).graph.node].count("Transpose") <= 1


def test_exports_are_cached_by_content(tmp_path, checkpoint, noise, monkeypatch):
    image, path = noise(9, 9), checkpoint()
    first = Predictor(path).maps(image)
    [entry] = tmp_path.glob("cache/mansard/exports/*")
    with monkeypatch.context() as patch:
        patch.delattr(conversion, "Converter")
        np.testing.assert_array_equal(Predictor(checkpoint()).maps(image), first)

    entry.write_bytes(entry.read_bytes()[:100])
    np.testing.assert_array_equal(Predictor(path).maps(image), first)
    monkeypatch.setattr(loading, "CACHED_EXPORTS", 1)
    assert (Predictor(checkpoint(gain=-1)).maps(image).argmax(0) != first.argmax(0)).all()
    assert len(list(entry.parent.iterdir())) == 1

    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # No folder can be made there.
    assert load_network(path).runtime.startswith("ONNX")


def test_a_users_model_needs_trust_every_time(users_model):
    path = users_model("Plain")
    assert load_network(path, trust=True).runtime.startswith("ONNX")
    with pytest.raises(ValueError, match="--trust"):
        load_network(path)


@pytest.mark.parametrize(("name", "window"), [("Plain", 1024), ("Strided", 1024), ("Pooling", 256), ("OneSize", 64)])
def test_the_window_suits_the_network(users_model, noise, name, window):
    predictor = Predictor(users_model(name), trust=True)
    assert predictor.window == window
    np.testing.assert_allclose(predictor.maps(noise(101, 70)).sum(axis=0), np.ones((101, 70)), atol=1e-5)


def test_pyramid_pooling_exports_for_any_size(users_model, noise):
    path, image = users_model("Pyramid"), noise(47, 100)[None].astype(np.float32)
    expected = load_bundle(path, trust=True).network()(torch.from_numpy(image))
    network = load_network(path, trust=True, device="cpu")
    assert network.runtime.startswith("ONNX")
    np.testing.assert_allclose(network.run(image), expected, atol=1e-5)


def test_a_model_that_exports_wrongly_is_run_by_pytorch(tmp_path, users_model, noise, capsys):
    path, image = users_model("Branching"), noise(120, 8)
    predictor = Predictor(path, trust=True, device="cpu")
    assert predictor.network.runtime == "PyTorch on cpu"
    np.testing.assert_array_equal(predictor.maps(image).argmax(0), image.argmin(0))
    assert export.main([str(path), "-o", str(tmp_path / "model.onnx"), "--trust"]) == 2
    assert "other results than PyTorch" in capsys.readouterr().err and not (tmp_path / "model.onnx").exists()


def test_foreign_and_future_exports_are_refused(tmp_path, request):
    model = onnx.load(request.config.rootpath / "tests/fixtures/export-v1.onnx")
    for properties, message in ({"mansard": json.dumps({"format_version": 2})}, "upgrade"), ({}, "mansard export"):
        onnx.helper.set_model_props(model, properties)
        onnx.save(model, tmp_path / "model.onnx")
        with pytest.raises(ValueError, match=message):
            load_network(tmp_path / "model.onnx")


@pytest.mark.parametrize("runtime", ["onnx", "torch"])
def test_a_network_of_one_size_refuses_a_larger_window(users_model, noise, runtime):
    with pytest.raises(ValueError, match="at most 64 px"):
        Predictor(users_model("OneSize"), trust=True, window=128, runtime=runtime).maps(noise(101, 70))
