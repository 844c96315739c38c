"""Checkpoints in Lightning's format, made here without it."""

import collections
from pathlib import Path

import numpy as np
import pytest
import rasterio
import segmentation_models_pytorch as smp
import torch
from omegaconf import OmegaConf
from torch import nn

from engine import cli
from engine.bundle import load_bundle
from engine.errors import ConfigError
from engine.prediction import Predictor

PEER = "pytorch_segmentation_models_trainer"
MEAN, STD = [0.3, 0.4, 0.5], [0.2, 0.25, 0.1]
NORMALIZE = {"_target_": "albumentations.Normalize", "mean": MEAN, "std": STD}
ENCODER = {"encoder_name": "tu-test_resnet", "encoder_weights": None}
SIZES = {
    "Unet": {"encoder_depth": 3, "decoder_channels": [8, 8, 8]},
    "DeepLabV3Plus": {"decoder_channels": 8},
    "DeepLabV3": {"decoder_channels": 8},
}


class TwoHeads(nn.Module):
    """A frame-field network that keeps smp's head, and enlarges its logits with that head's upsampling."""

    def __init__(self, network, width=8):
        super().__init__()
        self.segmentation_model = network
        self.seg_module, self.crossfield_module = (
            nn.Sequential(
                nn.Conv2d(ins, width, 3, padding=1), nn.BatchNorm2d(width), nn.ELU(), nn.Conv2d(width, outs, 1)
            )
            for ins, outs in ((width, 3), (width + 3, 4))
        )

    def forward(self, image):
        inner = self.segmentation_model
        return inner.segmentation_head[1](self.seg_module(inner.decoder(inner.encoder(image)))).sigmoid()


@pytest.fixture(autouse=True)
def own_cache(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))


def save(architecture="Unet", field=False, dataset=None, outer=None, rename=str, extra=None, **options):
    """Write peer.ckpt, and return the network in it."""
    torch.manual_seed(7)  # Not the seed of a run.
    arguments = ENCODER | SIZES[architecture] | options
    network = getattr(smp, architecture)(**arguments)
    block = {"_target_": f"segmentation_models_pytorch.{architecture}", **arguments, "encoder_name": "${backbone.name}"}
    if field:
        network = TwoHeads(network)
        block = {"_target_": f"{PEER}.model_loader.frame_field_model.FrameFieldModel", "segmentation_model": block}
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.running_mean.uniform_(-0.2, 0.2), norm.running_var.uniform_(0.2, 1), nn.init.uniform_(norm.weight, 0.5, 1)
    config = {
        "backbone": {"name": arguments["encoder_name"]},
        "model": block | (outer or {}),
        "train_dataset": {"root_dir": "${oc.env:GONE}", "augmentation_list": [NORMALIZE]} | (dataset or {}),
        "logger": {"name": "${only.while.training}", "version": "???"},
    }
    weights = {f"model.{rename(name)}": value for name, value in network.state_dict().items()}
    content = {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": weights | {"loss_function.norm": torch.ones(1)},
        "callbacks": {"best": np.float64(0.5), "folder": Path("old"), "recent": collections.deque([1])},
        "hyper_parameters": {"cfg": OmegaConf.create(config)},
    }
    torch.save(content | (extra or {}), "peer.ckpt")
    return network.eval()


def pixels(bands=3):
    return torch.randint(1, 256, (1, bands, 64, 64), generator=torch.Generator().manual_seed(1)).float()


def normalized(raw, mean=MEAN, std=STD):
    return (raw / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


def assert_gives(expected, raw, **options):
    found = load_bundle("peer.ckpt", **options).network()(raw)
    assert expected.std() > 1e-3
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("architecture", ["Unet", "DeepLabV3Plus"])
@pytest.mark.parametrize("use_batchnorm", [True, False])
def test_a_frame_field_model_gives_its_segmentation_and_no_field(architecture, use_batchnorm):
    network = save(architecture, field=True, outer={"use_batchnorm": use_batchnorm})
    assert_gives(network(normalized(pixels())), pixels())


@pytest.mark.parametrize(
    ("options", "activate"),
    [({}, torch.sigmoid), ({"activation": "sigmoid"}, torch.clone), ({"classes": 4}, nn.Softmax(1))],
)
def test_a_plain_model_gives_probabilities_once(options, activate):
    assert_gives(activate(save(**options)(normalized(pixels()))), pixels())


@pytest.mark.parametrize(
    ("dataset", "prepare"),
    [
        ({"augmentation_list": None}, lambda raw: raw / 255),
        ({"augmentation_list": None, "image_dtype": "uint16"}, lambda raw: raw / 65535),
        ({"augmentation_list": None, "image_dtype": "native"}, lambda raw: raw),
        ({"augmentation_list": [{"_target_": "albumentations.pytorch.ToTensorV2"}]}, lambda raw: raw),
        (
            {"augmentation_list": [{"_target_": "albumentations.Normalize"}]},
            lambda raw: normalized(raw, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ),
        (
            {
                "augmentation_list": [{"_target_": "albumentations.ToFloat"}],
                "gpu_augmentation_list": [NORMALIZE | {"_target_": "kornia.augmentation.Normalize"}],
            },
            normalized,
        ),
    ],
)
def test_images_are_scaled_as_in_training(dataset, prepare):
    assert_gives(save(dataset=dataset)(prepare(pixels())).sigmoid(), pixels())


def test_selected_bands_are_taken_by_their_place():
    network, raw = save(dataset={"selected_bands": [4, 2, 1]}), pixels(5)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6), "photometric": "minisblack"}
    with rasterio.open("five.tif", "w", width=64, height=64, count=5, dtype="uint8", **place) as file:
        file.write(raw[0].byte().numpy())
    expected = network(normalized(raw[:, [3, 1, 0]])).sigmoid()[0].detach()
    np.testing.assert_allclose(Predictor("peer.ckpt", runtime="torch").maps("five.tif"), expected, atol=1e-5)


def test_names_from_an_older_smp_are_understood():
    def old(name):
        return (
            name.replace("r.aspp.", "r.0.").replace("decoder.conv.", "decoder.1.").replace("decoder.bn.", "decoder.2.")
        )

    assert_gives(save("DeepLabV3", field=True, rename=old)(normalized(pixels())), pixels())


def test_without_a_config_inside_the_users_describes_it():
    network = save(extra={"hyper_parameters": None})
    with pytest.raises(ConfigError, match=r"peer.ckpt: it doesn't say which network.*mode: predict"):
        load_bundle("peer.ckpt")
    model = {"_target_": "segmentation_models_pytorch.Unet", **ENCODER, **SIZES["Unet"]}
    assert "ImageNet's values are assumed" in load_bundle("peer.ckpt", described={"model": model}).card.caveats[0]
    described = {"model": model, "inference_processor": {"normalize_mean": MEAN, "normalize_std": STD}}
    assert_gives(network(normalized(pixels())).sigmoid(), pixels(), described=described)


class Touches:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_pickled_code_is_not_run():
    save(extra={"callbacks": Touches(Path.touch, (Path("touched"),))})
    with pytest.raises(ConfigError, match="could run code"):
        load_bundle("peer.ckpt")
    assert_gives(save(extra={"callbacks": Touches(open, ("touched", "w"))})(normalized(pixels())).sigmoid(), pixels())
    assert not Path("touched").exists()
    with pytest.raises(Exception, match="Unsupported global"):  # The stand-ins don't outlast the reading.
        torch.load("peer.ckpt", weights_only=True)


@pytest.mark.parametrize("place", ["model", "argument"])
def test_targets_in_the_config_are_not_run(place):
    call = {"_target_": "builtins.open", "file": "touched", "mode": "w"}
    save(outer=call if place == "model" else {"activation": call})
    with pytest.raises(ConfigError, match=r"wants to build builtins\.open"):
        load_bundle("peer.ckpt")
    assert not Path("touched").exists()


def test_the_config_cannot_read_the_environment(monkeypatch):
    monkeypatch.setenv("PRIVATE", "bilinear")
    save(outer={"decoder_interpolation": "${oc.env:PRIVATE}"})
    assert "bilinear" not in repr(load_bundle("peer.ckpt").card)


def test_a_detector_and_the_wrong_network_get_short_answers():
    save()
    with pytest.raises(ConfigError, match=r"don't fit the model.{,500}$"):
        load_bundle("peer.ckpt", described={"model": {"_target_": "segmentation_models_pytorch.FPN", **ENCODER}})
    save(rename="roi_heads.{}".format)
    with pytest.raises(ConfigError, match=r"is a detector.*init_from=peer\.ckpt"):
        load_bundle("peer.ckpt")


def test_an_endless_config_and_a_cut_file_are_refused():
    endless = []
    endless.append(endless)
    save(extra={"hyper_parameters": {"cfg": endless}})
    with pytest.raises(ConfigError, match=r"config inside peer\.ckpt.*nested"):
        load_bundle("peer.ckpt")
    Path("peer.ckpt").write_bytes(Path("peer.ckpt").read_bytes()[:5000])
    with pytest.raises(ConfigError, match=r"peer\.ckpt is damaged"):
        load_bundle("peer.ckpt")


def test_an_export_still_has_no_field_and_says_so(town, capsys):
    save(field=True)
    assert cli.main(["export", "peer.ckpt", "-o", "peer.onnx"]) == 0
    capsys.readouterr()
    assert cli.main(["predict", "peer.onnx", str(town.val), "-o", "out", "--maps", "--no-polygons"]) == 0
    assert "frame field of this model is left out" in capsys.readouterr().err
    with rasterio.open(f"out/{town.val.stem}.maps.tif") as maps:
        assert maps.descriptions == ("interior", "edge", "vertex")


@pytest.mark.parametrize(("field", "key"), [(True, "hyperparameters.resume_from_checkpoint"), (False, "init_from")])
def test_fine_tuning_keeps_the_weights_and_normalisation_but_not_the_field(train, config, field, key):
    before = save(field=field).state_dict()
    config["model"] = config["model"] if field else config["model"]["segmentation_model"]
    config["optimizer"] = {"_target_": "torch.optim.SGD", "lr": 0.0}
    assert train(f"{key}=peer.ckpt", "trainer.max_steps=1", "trainer.compile=false") == 0
    after = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    np.testing.assert_allclose(after["card"]["preprocessing"]["mean"], np.multiply(MEAN, 255))
    np.testing.assert_allclose(after["card"]["preprocessing"]["std"], np.multiply(STD, 255))
    kernels = {name: value for name, value in after["state_dict"].items() if value.ndim == 4}
    changed = {name.partition(".")[0] for name, value in kernels.items() if not value.equal(before[name])}
    assert changed == ({"crossfield_module"} if field else set())


def test_a_normalize_that_contradicts_the_weights_is_pointed_out(train, config, capsys):
    save(field=True)
    config["train_dataset"]["augmentation_list"] = [{"_target_": "albumentations.Normalize"}]
    assert train("init_from=peer.ckpt", "--check") == 0
    assert "with the mean [76.5, 102.0, 127.5]" in capsys.readouterr().err


def test_fine_tuning_on_other_bands_is_refused(train, capsys):
    save(in_channels=2, dataset={"augmentation_list": None})
    assert train("init_from=peer.ckpt") == 2
    assert "the weights of init_from take 2" in capsys.readouterr().err
