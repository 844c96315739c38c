"""A wrapped loss on a tile whose right part is ignored must equal the bare loss on the left part alone."""

import pytest
import segmentation_models_pytorch.losses as smp
import torch
import torch.nn.functional as F
from torch import nn

import losses


class Cubed(nn.Module):
    def forward(self, logits, target):
        return ((logits.sigmoid() - target).abs() ** 3).mean()


class OwnIgnoreIndex(nn.Module):
    ignore_index = -1

    def forward(self, logits, target):
        return F.cross_entropy(logits, target, ignore_index=-1)


class TakesValid(nn.Module):
    def forward(self, logits, target, valid=None):
        assert logits.shape[-2] == 6
        errors = (logits - target)[:, 0] ** 2
        return (errors if valid is None else errors[valid]).mean()


class OwnReduction(nn.BCEWithLogitsLoss):
    def forward(self, logits, target):
        return super().forward(logits, target).mean().sqrt()


WEIGHT = torch.tensor([1.0, 2, 5])
FORMS = {
    "binary": lambda x, y: (x, y[:, None].float()),
    "binary probabilities": lambda x, y: (x.sigmoid(), y[:, None].float()),
    "two classes": lambda x, y: (torch.cat([0 * x, x], 1), y),
    "classes": lambda x, y: (x, y),
    "probabilities": lambda x, y: (x.softmax(1), y),
    "logarithms": lambda x, y: (x.log_softmax(1), y),
    "one-hot": lambda x, y: (x, F.one_hot(y, 3).movedim(3, 1).float()),
}
CASES = [
    (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)), 1, "binary"),
    (nn.BCEWithLogitsLoss(reduction="sum"), 3, "one-hot"),
    (nn.BCELoss(), 1, "binary probabilities"),
    (nn.MSELoss(), 1, "binary probabilities"),
    (nn.CrossEntropyLoss(), 1, "two classes"),
    (nn.CrossEntropyLoss(), 3, "classes"),
    (nn.CrossEntropyLoss(WEIGHT, ignore_index=255, label_smoothing=0.1), 3, "classes"),
    (nn.CrossEntropyLoss(WEIGHT, ignore_index=0), 3, "classes"),
    (nn.NLLLoss(WEIGHT), 3, "logarithms"),
    (losses.FocalLoss(weight=WEIGHT), 3, "classes"),
    (losses.FocalLoss(), 1, "two classes"),
    (smp.DiceLoss("binary"), 1, "binary"),
    (smp.DiceLoss("binary", from_logits=False, smooth=1), 1, "binary probabilities"),
    (smp.DiceLoss("multiclass", ignore_index=0), 3, "classes"),
    (smp.DiceLoss("multiclass", from_logits=False, log_loss=True), 3, "probabilities"),
    (smp.DiceLoss("multilabel"), 3, "one-hot"),
    (smp.JaccardLoss("multiclass"), 3, "classes"),
    (smp.TverskyLoss("binary", gamma=0.75), 1, "binary"),
    (smp.FocalLoss("binary"), 1, "binary"),
    (smp.FocalLoss("multiclass", ignore_index=255), 3, "classes"),
    (smp.FocalLoss("multilabel"), 3, "one-hot"),
    (smp.LovaszLoss("binary", per_image=True), 1, "binary"),
    (smp.LovaszLoss("multiclass", from_logits=False), 3, "classes"),
    (smp.SoftCrossEntropyLoss(smooth_factor=0.1), 3, "classes"),
    (smp.SoftBCEWithLogitsLoss(smooth_factor=0.1), 1, "binary"),
    (smp.MCCLoss(), 1, "binary probabilities"),
    (Cubed(), 1, "binary"),
    (OwnIgnoreIndex(), 3, "classes"),
    (TakesValid(), 1, "binary"),
    (OwnReduction(), 1, "binary"),
]
cases = pytest.mark.parametrize(("loss", "channels", "form"), CASES, ids=[type(case[0]).__name__ for case in CASES])


def tile(channels):
    torch.manual_seed(0)
    logits = torch.randn(2, channels, 6, 8, requires_grad=True)
    seg = logits.sigmoid() if channels == 1 else logits.softmax(1)
    return logits, {"seg_logits": logits, "seg": seg}, torch.randint(max(channels, 2), (2, 6, 8))


@cases
@pytest.mark.parametrize("kept", [5, 8])
def test_ignored_pixels_are_left_out(loss, channels, form, kept):
    logits, pred, mask = tile(channels)
    mask[..., kept:] = 255
    value = losses.as_multiloss(loss)(pred, {"mask": mask})[0]
    expected = loss(*FORMS[form](logits[..., :kept], mask[..., :kept]))
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (value, expected)))


@cases
def test_every_pixel_ignored(loss, channels, form):
    logits, pred, mask = tile(channels)
    value = losses.as_multiloss(loss)(pred, {"mask": torch.full_like(mask, 255)})[0]
    value.backward()
    assert value == 0 and not logits.grad.any()


def test_tensors_are_passed_on_and_the_loss_is_not_changed():
    logits, pred, mask = tile(3)
    loss = nn.CrossEntropyLoss()
    wrapper = losses.LossWrapper(loss)
    assert wrapper(logits, mask) == (loss(logits, mask), {}) and wrapper.name == "CrossEntropyLoss"
    torch.testing.assert_close(wrapper({"seg": pred["seg"]}, {"mask": mask})[0], loss(logits, mask))
    assert loss.reduction == "mean"


def test_a_wrapped_term_keeps_its_own_norm(make_batch):
    pred, gt = make_batch()
    wrapper = losses.LossWrapper(losses.SegLoss("seg", [0, 1]), "roofs")
    wrapper.update_norm(pred, gt, 2)
    loss = losses.as_multiloss(wrapper)
    assert wrapper(pred, gt)[0].item() == loss(pred, gt)[1]["roofs"].item() == pytest.approx(1)
    assert loss.targets == {"gt_polygons_image"}


def test_frame_field_maps_are_the_target(make_batch):
    pred, gt = make_batch()
    errors = F.binary_cross_entropy(pred["seg"], gt["gt_polygons_image"], reduction="none")
    torch.testing.assert_close(losses.LossWrapper(nn.BCELoss())(pred, gt)[0], errors.mean(1)[gt["valid"]].mean())
    with pytest.raises(ValueError, match="exclusive classes"):
        losses.LossWrapper(nn.CrossEntropyLoss())(pred, gt)


def test_class_255_is_a_class_in_classification():
    logits, label = torch.randn(2, 300), torch.tensor([255, 7])
    pred, gt = {"logits": logits}, {"label": label}
    torch.testing.assert_close(losses.as_multiloss(nn.CrossEntropyLoss())(pred, gt)[0], F.cross_entropy(logits, label))
    expected = F.binary_cross_entropy_with_logits(logits, F.one_hot(label, 300).float())
    torch.testing.assert_close(losses.as_multiloss(nn.BCEWithLogitsLoss())(pred, gt)[0], expected)


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss(), nn.CrossEntropyLoss(), smp.DiceLoss("binary")])
def test_an_activation_with_a_logits_loss_names_both(loss):
    with pytest.raises(ValueError, match=f"{type(loss).__name__}.*activation: sigmoid"):
        losses.as_multiloss(loss).check_activation("sigmoid")


@pytest.mark.parametrize("loss", [nn.BCELoss(), smp.DiceLoss("binary", from_logits=False), losses.SegLoss("seg")])
def test_an_activation_suits_a_loss_on_probabilities(loss):
    _, pred, mask = tile(1)
    loss = losses.as_multiloss(loss)
    loss.check_activation("sigmoid")
    torch.testing.assert_close(loss({"seg": pred["seg"]}, {"mask": mask})[0], loss(pred, {"mask": mask})[0])


def test_mistakes_are_named():
    _, pred, mask = tile(3)
    with pytest.raises(ValueError, match="reduction: none"):
        losses.LossWrapper(nn.BCELoss(reduction="none"))
    with pytest.raises(ValueError, match="mode: binary, but 3"):
        losses.LossWrapper(smp.DiceLoss("binary"))(pred, {"mask": mask})
    with pytest.raises(ValueError, match="2 values for 3 classes"):
        losses.LossWrapper(nn.CrossEntropyLoss(WEIGHT[:2]))(pred, {"mask": mask})
