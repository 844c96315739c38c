import pytest
import timm
import torch
import torchvision.models as tv
from torch import nn

import models

NETWORKS = {
    "timm resnet": (lambda: timm.create_model("test_resnet"), "fc."),
    "timm vit": (lambda: timm.create_model("test_vit", img_size=32), "head."),
    "timm headless": (lambda: timm.create_model("test_convnext", num_classes=0), "head.fc."),
    "timm distilled": (lambda: timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=1), "head"),
    "mobilenet": (lambda: tv.mobilenet_v3_small(width_mult=0.25), "classifier.3."),
    "squeezenet": (tv.squeezenet1_1, "classifier.1."),
    "googlenet": (lambda: tv.googlenet(init_weights=False), "fc."),
    "vit": (lambda: tv.VisionTransformer(32, 16, 1, 1, 8, 8), "heads.head."),
    "own": (lambda: nn.Sequential(nn.Conv2d(3, 4, 32), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2)), "3."),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_head_is_replaced_and_can_train_alone(name):
    build, head = NETWORKS[name]
    model = models.Classifier(build(), 7)
    models.set_encoder_trainable(model, False)
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 7)
    parameters = dict(model.network.named_parameters())
    assert {key for key, value in parameters.items() if value.requires_grad} == {
        key for key in parameters if key.startswith(head)
    }
    assert set(models.encoder_parameters(model)) == {value for value in parameters.values() if not value.requires_grad}
    assert model.training and not any(m.training for m in model.modules() if isinstance(m, nn.BatchNorm2d))
    models.set_encoder_trainable(model, True)
    assert all(value.requires_grad for value in parameters.values()) and all(m.training for m in model.modules())


def test_a_head_that_fits_is_kept():
    model = timm.create_model("test_resnet", num_classes=7)
    head = model.fc
    assert models.fit_head(model, 7).fc is head


def test_a_network_with_no_known_parts_is_refused():
    model = nn.Sequential(nn.Conv2d(3, 2, 1))
    with pytest.raises(ValueError, match="no classification head"):
        models.fit_head(model, 3)
    with pytest.raises(ValueError, match="no encoder"):
        models.set_encoder_trainable(model, False)
