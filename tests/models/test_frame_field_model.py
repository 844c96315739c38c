import copy

import onnxruntime
import pytest
import segmentation_models_pytorch as smp
import torch

from models import FrameFieldModel

DECODERS = {
    "Unet": {},
    "UnetPlusPlus": {},
    "FPN": {},
    "DeepLabV3": {"decoder_channels": 16},
    "DeepLabV3Plus": {"decoder_channels": 16},
    "Segformer": {"decoder_segmentation_channels": 16},
    "PSPNet": {"psp_out_channels": 16},
    "PAN": {},
    "Linknet": {},
    "MAnet": {},
    "UPerNet": {"decoder_channels": 16},
    "DPT": {
        "encoder_name": "tu-test_vit",
        "img_size": 64,
        "decoder_fusion_channels": 16,
        "decoder_intermediate_channels": (8, 8, 8, 8),
    },
}


def network(decoder="Unet", **options):
    options = {"encoder_name": "tu-test_resnet", "encoder_weights": None, **DECODERS[decoder], **options}
    if decoder == "Unet":
        options["decoder_channels"] = (8, 8, 8, 8, 8)
    return getattr(smp, decoder)(**options)


@pytest.mark.parametrize("decoder", DECODERS)
def test_any_decoder_gives_maps_of_the_inputs_size(decoder):
    side = 128 if decoder == "PAN" else 64
    model = FrameFieldModel(network(decoder, aux_params={"classes": 2}))
    outputs = model(torch.randn(2, 3, side, side))
    assert outputs["seg"].shape == (2, 3, side, side) and outputs["crossfield"].shape == (2, 4, side, side)
    assert outputs["seg"].equal(outputs["seg_logits"].sigmoid())
    assert not [name for name in model.state_dict() if "_head." in name]


@pytest.mark.parametrize(("decoder", "full_size_field"), [("Unet", False), ("FPN", True)])
def test_heads_are_those_of_the_paper(decoder, full_size_field):
    plain = network(decoder)
    upsample = plain.segmentation_head[1]
    model = FrameFieldModel(plain, full_size_field=full_size_field).eval()
    image = torch.randn(1, 3, 32, 64)
    features = plain.decoder(plain.encoder(image))
    seg = upsample(model.seg_module(features)).sigmoid()
    field = 2 * model.crossfield_module(torch.cat([upsample(features), seg], 1)).tanh()
    outputs = model(image)
    torch.testing.assert_close((outputs["seg"], outputs["crossfield"]), (seg, field))
    layers = {name.rpartition(".")[0] for name in model.state_dict() if not name.startswith("segmentation_model.")}
    assert layers == {f"{head}_module.{index}" for head in ("seg", "crossfield") for index in (0, 1, 3)}


def test_the_field_does_not_train_the_segmentation_head_and_nothing_is_unused():
    model = FrameFieldModel(network())
    outputs = model(torch.randn(2, 3, 32, 32))
    outputs["crossfield"].sum().backward(retain_graph=True)
    assert all(parameter.grad is None for parameter in model.seg_module.parameters())
    outputs["seg"].sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_outputs_can_be_switched_off():
    image = torch.randn(2, 3, 32, 32)
    model = FrameFieldModel(network(), {"compute_edge": False}, compute_crossfield=False, use_batchnorm=False)
    assert model.seg_channels == [0, 2] and model.seg_module[3].bias.tolist() == [0, -4]
    assert {key: value.shape[1] for key, value in model(image).items()} == {"seg": 2, "seg_logits": 2}
    assert list(FrameFieldModel(network(), compute_seg=False)(image)) == ["crossfield"]


@pytest.mark.parametrize(
    ("method", "frozen"),
    [
        ("set_encoder_trainable", ("segmentation_model.encoder.",)),
        ("set_all_but_crossfield_trainable", ("segmentation_model.", "seg_module.")),
    ],
)
def test_frozen_parts_stay_bit_identical_and_thaw_again(method, frozen):
    model = FrameFieldModel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)

    def changed_by_a_step():
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        sum(output.mean() for output in model(torch.randn(2, 3, 32, 32)).values()).backward()
        optimizer.step()
        return {name for name, value in model.state_dict().items() if not value.equal(before[name])}

    getattr(model, method)(False)
    model.eval().train()
    changed = changed_by_a_step()
    assert changed and not any(name.startswith(frozen) for name in changed)
    getattr(model, method)(True)
    assert {name for name in model.state_dict() if name.endswith("running_mean")} <= changed_by_a_step()
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_onnx_export_at_another_size(tmp_path):
    model = FrameFieldModel(network("Segformer")).eval()
    sizes = [{2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}]
    torch.onnx.export(model, (torch.randn(1, 3, 64, 64),), tmp_path / "m.onnx", dynamic_shapes=sizes, verbose=False)
    image = torch.randn(1, 3, 64, 96)
    exported = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": image.numpy()})
    torch.testing.assert_close([torch.from_numpy(x) for x in exported], list(model(image).values()), atol=1e-4, rtol=0)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="must be an smp model"):
        FrameFieldModel(torch.nn.Conv2d(3, 3, 1))
    with pytest.raises(ValueError, match="no key 'compute_edges'"):
        FrameFieldModel(network(), {"compute_edges": True})
    with pytest.raises(ValueError, match="nothing to predict"):
        FrameFieldModel(network(), compute_seg=False, compute_crossfield=False)
