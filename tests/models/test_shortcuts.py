"""A model that takes shortcuts against the same model untouched."""

import copy
import pickle

import pytest
import segmentation_models_pytorch as smp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import models
from engine import Trainer
from engine.tasks import SegmentationTask
from models import smp_shortcuts, winograd

THIN = {"encoder_name": "tu-test_resnet", "encoder_weights": None}
NETWORKS = {
    "unet": lambda: smp.Unet(**THIN, decoder_channels=(12, 8, 8, 6, 4)),
    "unet with biases": lambda: smp.Unet(**THIN, decoder_channels=[4] * 5, decoder_use_norm=False),
    "unet with attention": lambda: smp.Unet(**THIN, decoder_channels=[16] * 5, decoder_attention_type="scse"),
    "bilinear unet": lambda: smp.Unet(**THIN, decoder_channels=[4] * 5, decoder_interpolation="bilinear"),
    "segformer": lambda: smp.Segformer(**THIN, decoder_segmentation_channels=8),
    "segformer with no half-size stage": lambda: smp.Segformer("tu-test_convnext", 5, None, 8),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def at_any_size(monkeypatch):
    """Tiny layers take the shortcuts too."""
    monkeypatch.setattr(winograd, "pays", lambda *_, **__: True)
    monkeypatch.setattr(smp_shortcuts, "FEWEST_PIXELS", 0)


def channels_last(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def pair(model):
    plain = model.to(memory_format=torch.channels_last)
    return plain, models.speed_up(copy.deepcopy(plain))


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype)
    return output, *torch.autograd.grad(output, list(inputs), weights, materialize_grads=True)


def steps_behind(output):
    """The names of the operations that gave `output`."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.name() for node in seen]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    shape=st.tuples(*[st.integers(1, 5)] * 3, *[st.integers(1, 13)] * 2), wanted=st.sets(st.integers(0, 2), min_size=1)
)
def test_winograd_is_a_convolution(shape, wanted):
    count, inputs, outputs, height, width = shape
    given = (
        channels_last(count, inputs, height, width),
        channels_last(outputs, inputs, 3, 3),
        torch.randn(outputs).double(),
    )
    leaves = [given[index].requires_grad_() for index in wanted]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "pays", lambda *_, **__: True)
        ours = with_gradients(winograd.convolve(*given), leaves)
    torch.testing.assert_close(ours, with_gradients(F.conv2d(*given, padding=1), leaves), rtol=0, atol=1e-11)


@pytest.mark.parametrize("shape", [(3, 72, 40, 41), (1, 72, 99, 90), (1, 32, 128, 96), (8, 256, 8, 8)])
def test_float32_rounds_about_as_a_direct_convolution_does(shape):
    exact = channels_last(*shape).relu().requires_grad_(), channels_last(shape[1], shape[1], 3, 3).requires_grad_()
    rounded = [each.detach().float().requires_grad_() for each in exact]
    truth = with_gradients(F.conv2d(*exact, padding=1), exact)
    for ours, true in zip(with_gradients(winograd.convolve(*rounded), rounded), truth, strict=True):
        assert (ours - true).norm() < 3e-6 * true.norm()


@pytest.mark.parametrize("size", [(1, 1), (1, 2), (2, 2)])
def test_tiny_maps_are_convolved_by_a_matrix_product(size):
    plain, quick = pair(nn.Conv2d(128, 130, 3, padding=1).double())
    maps = channels_last(3, 128, *size).requires_grad_()
    ours, theirs = (with_gradients(layer(maps).relu_(), [maps, *layer.parameters()]) for layer in (quick, plain))
    torch.testing.assert_close(ours, theirs)
    assert "ConvolutionBackward0" not in steps_behind(ours[0])


def test_gradients_of_gradients(at_any_size):
    given = [each.requires_grad_() for each in (channels_last(1, 2, 3, 5), channels_last(2, 2, 3, 3))]
    assert torch.autograd.gradgradcheck(winograd.convolve, given)


@pytest.mark.parametrize("size", [(64, 96), (72, 50)])
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_gradients_and_statistics_stay_the_same(name, size, at_any_size):
    plain, quick = pair(NETWORKS[name]().double())
    plain.requires_divisible_input_shape = quick.requires_divisible_input_shape = False
    image = channels_last(2, 3, *size)
    ours, theirs = (with_gradients(model(image), model.parameters()) for model in (quick, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-8)
    torch.testing.assert_close(quick.state_dict(), plain.state_dict())
    assert sorted(steps_behind(ours[0])) != sorted(steps_behind(theirs[0]))


def test_the_field_head_equals_its_layers_on_the_joined_maps(at_any_size):
    model = models.FrameFieldModel(NETWORKS["unet"]()).double().to(memory_format=torch.channels_last).eval()
    image = channels_last(1, 3, 32, 32)
    outputs = model(image)
    joined = torch.cat([model.segmentation_model(image), outputs["seg"]], 1)
    torch.testing.assert_close(outputs["crossfield"], 2 * model.crossfield_module(joined).tanh())


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_are_left_alone(options):
    assert type(models.speed_up(nn.Conv2d(4, 4, 3, **{"padding": 1} | options))) is nn.Conv2d


def test_a_channels_first_network_gives_channels_first(at_any_size):
    assert models.speed_up(nn.Conv2d(4, 4, 3, padding=1))(torch.randn(2, 4, 8, 8)).is_contiguous()


@pytest.mark.parametrize(
    ("name", "layer"), [("unet", "decoder.blocks.3.conv1.0"), ("segformer", "decoder.mlp_stage.0.linear")]
)
def test_a_hook_on_a_layer_that_a_shortcut_would_skip_still_acts(name, layer, at_any_size):
    plain, quick = pair(NETWORKS[name]().double())
    for model in plain, quick:
        model.get_submodule(layer).register_forward_hook(lambda _, __, output: output.sin())
    image = channels_last(2, 3, 32, 32)
    torch.testing.assert_close(quick(image), plain(image))


class Adapted(nn.Module):
    """As LoRA's layers do, it shows the weights of the layer that it wraps."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.weight, self.bias = layer, layer.weight, layer.bias

    def forward(self, inputs):
        return self.layer(inputs).sin()


def adapt(model, name):
    model.set_submodule(name, Adapted(model.get_submodule(name)))


def fold_norm(block):
    block[0], block[1] = nn.utils.fuse_conv_bn_eval(block[0], block[1]), nn.Identity()


ALTERATIONS = {
    "dilated": ("unet", lambda model: vars(model.decoder.blocks[3].conv1[0]).update(dilation=(2, 2), padding=(2, 2))),
    "mirrored": ("unet", lambda model: setattr(model.decoder.blocks[3].conv2[0], "padding_mode", "reflect")),
    "bilinear": ("unet", lambda model: setattr(model.decoder.blocks[3], "interpolation_mode", "bilinear")),
    "parametrized": ("unet", lambda model: weight_norm(model.decoder.blocks[3].conv1[0])),
    "adapted": ("segformer", lambda model: adapt(model, "decoder.mlp_stage.0.linear")),
    "folded": ("segformer", lambda model: fold_norm(model.decoder.fuse_stage)),
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_a_layer_that_is_altered_later_does_what_it_now_says(alteration, at_any_size):
    name, alter = ALTERATIONS[alteration]
    image, model = channels_last(2, 3, 64, 64), NETWORKS[name]().double()
    model(image)  # So that BatchNorm has a mean to fold.
    plain, quick = pair(model.eval())
    alter(plain)
    alter(quick)
    torch.testing.assert_close(quick(image), plain(image))


@pytest.mark.parametrize("layer", ["crossfield_module", "crossfield_module.0"])
def test_a_hook_on_the_field_head_acts(layer):
    model, shapes = models.FrameFieldModel(NETWORKS["unet"]()), []
    model.get_submodule(layer).register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    model(torch.randn(2, 3, 32, 32))
    assert shapes == [(2, 4 + 3, 32, 32)]


def test_the_shortcuts_can_be_removed():
    plain, quick = pair(NETWORKS["unet"]())
    assert list(map(type, models.remove_shortcuts(quick).modules())) == list(map(type, plain.modules()))


def test_it_trains_after_inference_mode_and_under_torch_func(at_any_size):
    plain, quick = pair(nn.Conv2d(3, 4, 3, padding=1).double())
    maps = channels_last(2, 3, 7, 9)
    winograd._evaluation.cache_clear()
    winograd._interpolation.cache_clear()
    with torch.inference_mode():
        quick(maps)
    torch.testing.assert_close(*(with_gradients(layer(maps), layer.parameters()) for layer in (quick, plain)))
    torch.testing.assert_close(*(torch.func.vjp(layer, maps)[1](plain(maps)) for layer in (quick, plain)))


def test_matrix_products_in_bf16_leave_convolutions_exact(at_any_size):
    plain, quick = pair(nn.Conv2d(3, 4, 3, padding=1))
    maps, products = channels_last(2, 3, 8, 8, dtype=torch.float32), torch.backends.mkldnn.matmul
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        assert torch.equal(quick(maps), plain(maps))
    finally:
        products.fp32_precision = before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["unet", "segformer"])
def test_it_survives_torchs_own_tools(name, at_any_size):
    plain, quick = pair(NETWORKS[name]().eval())
    image = channels_last(2, 3, 32, 32, dtype=torch.float32)
    expected = plain(image)
    for model in copy.deepcopy(quick), pickle.loads(pickle.dumps(quick)), torch.jit.trace(quick, image[:1]):
        torch.testing.assert_close(model(image), expected, rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu"):
        assert quick(image).dtype == torch.bfloat16
    torch.testing.assert_close(
        with_gradients(checkpoint(quick, image, use_reentrant=False), quick.parameters()),
        with_gradients(quick(image), quick.parameters()),
    )


@pytest.mark.filterwarnings("ignore")
def test_compilers_get_one_graph(at_any_size):
    plain, quick = pair(smp_shortcuts.UnetDecoderBlock(4, 2, 4).double())
    given = channels_last(2, 4, 4, 4), 8, 8, channels_last(2, 2, 8, 8)
    torch.testing.assert_close(torch.compile(quick, backend="eager", fullgraph=True)(*given), plain(*given))
    torch.testing.assert_close(torch.jit.script(quick)(*given), plain(*given))


def test_training_takes_the_shortcuts_by_default(at_any_size):
    model = NETWORKS["unet"]()
    batch = torch.randn(2, 3, 32, 32), torch.randint(2, (2, 32, 32))
    Trainer(max_epochs=1, accelerator="cpu").fit(SegmentationTask(model), [batch])
    steps = steps_behind(model(batch[0]))
    assert "_ConvolutionBackward" in steps
    assert not any("Upsample" in step for step in steps)
