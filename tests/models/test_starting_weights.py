import logging

import pytest
import torch
from torch import nn

from models import load_matching_weights


def network(classes=2):
    encoder = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3))
    return nn.ModuleDict({"encoder": encoder, "head": nn.Conv2d(16, classes, 1)})


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.", "module._orig_mod.model.", "net."])
def test_any_prefix(prefix):
    source, model = network(), network()
    report = load_matching_weights(model, source.state_dict(prefix=prefix) | {"loss.norm": torch.ones(1)})
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert (report.reshaped, report.missing, report.unused) == ([], [], ["loss.norm"])


def test_a_head_of_another_shape_stays_fresh_and_is_counted(caplog):
    source, model = network(2), network(5)
    fresh = model["head"].weight.clone()
    with caplog.at_level(logging.INFO, "models"):
        report = load_matching_weights(model, source.state_dict())
    assert model["encoder"][2].weight.equal(source["encoder"][2].weight) and model["head"].weight.equal(fresh)
    assert report.reshaped == ["head.weight", "head.bias"] and "9 of 11 tensors; 2 of another shape" in caplog.text


def test_weights_of_a_part_find_their_place():
    source, model = network(), nn.ModuleDict({"segmentation_model": network()})
    report = load_matching_weights(model, source["encoder"].state_dict())
    assert model["segmentation_model"]["encoder"][0].weight.equal(source["encoder"][0].weight)
    assert len(report.missing) == 2


@pytest.mark.parametrize("weights", [{}, {"epoch": 3}, network()["head"].state_dict(prefix="head.")])
def test_next_to_nothing_matching_is_an_error_and_changes_nothing(weights):
    model = network()
    fresh = model["head"].weight.clone()
    with pytest.raises(ValueError, match="don't fit"):
        load_matching_weights(model, weights)
    assert model["head"].weight.equal(fresh)
