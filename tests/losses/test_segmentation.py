import math

import pytest
import torch
import torch.nn.functional as F

import losses
from losses import SegLoss


def test_hand_worked_values():
    pred = {"seg": torch.tensor([0.8, 0.4, 0.9]).view(1, 1, 1, 3)}
    gt = {"mask": torch.tensor([[[1, 0, 255]]])}

    def value(*coefs, **options):
        return SegLoss("seg", 0, 2, *coefs, **options)(pred, gt)[0].item()

    assert value(1, 0) == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2)
    assert value(1, 0, pos_weight=[3]) == pytest.approx(-(3 * math.log(0.8) + math.log(0.6)) / 2)
    assert value(0, 1) == pytest.approx(1 - 2.6 / 3.2)
    assert value(0, 0, 1) == pytest.approx((1 - 0.8 / (0.8 + 0.01 * 0.4 + 0.99 * 0.2)) ** 0.25)
    smoothed = -(0.9 * math.log(0.8) + 0.1 * math.log(0.2) + 0.1 * math.log(0.4) + 0.9 * math.log(0.6)) / 2
    assert value(1, 0, use_label_smooth=True, smooth_factor=0.2) == pytest.approx(smoothed)


def test_cross_entropy_is_accurate_for_any_logit():
    logits = torch.tensor([-90, -17, -1e-9, 0, 1e-9, 3, 17, 90.0]).repeat(2).view(1, 1, 2, 8).requires_grad_()
    truth = torch.tensor([[0.0], [1.0]]).expand(1, 1, 2, 8)
    ours = SegLoss("seg", 0, 2, 1, 0, use_mixed_precision=True)({"seg": logits}, {"gt_polygons_image": truth})[0]
    theirs = F.binary_cross_entropy_with_logits(logits, truth)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (ours, theirs)))


@pytest.mark.parametrize(
    ("selector", "channels"), [(1, [1]), (-1, [2]), ([2, 0], [2, 0]), ([True, False, True], [0, 2]), (slice(2), [0, 1])]
)
@pytest.mark.parametrize("wider", [True, False])
def test_channel_selector(make_batch, selector, channels, wider):
    pred, gt = make_batch()
    logits, truth = pred["seg_logits"], gt["gt_polygons_image"]
    value = SegLoss("seg", selector, 2, 1, 0)(
        {"seg_logits": logits if wider else logits[:, channels]}, {"gt_polygons_image": truth}
    )[0]
    torch.testing.assert_close(value, F.binary_cross_entropy_with_logits(logits[:, channels], truth[:, channels]))


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("key", ["seg", "seg_logits"])
def test_several_classes(n_classes, key):
    torch.manual_seed(0)
    logits, mask = torch.randn(2, n_classes, 5, 6), torch.randint(n_classes, (2, 5, 6))
    mask[0, :2] = 255
    pred = {key: logits if key == "seg_logits" else logits.softmax(1)}
    valid = (mask != 255)[:, None]
    p, y = logits.softmax(1) * valid, F.one_hot(mask, 256)[..., :n_classes].movedim(3, 1)
    dice = 1 - (2 * (p * y).sum((2, 3)) + 1) / ((p + y).sum((2, 3)) + 1)
    expected = 0.5 * F.cross_entropy(logits, mask, ignore_index=255, label_smoothing=0.1) + 0.5 * dice.mean()
    loss = SegLoss("seg", 0, n_classes, use_label_smooth=True, smooth_factor=0.1)
    torch.testing.assert_close(loss(pred, {"mask": mask})[0], expected)
    if n_classes > 2:
        torch.testing.assert_close(loss(pred, {"gt_polygons_image": y.float(), "valid": valid[:, 0]})[0], expected)

    pooled = 1 - (2 * (p * y).sum((0, 2, 3)) + 1) / ((p + y).sum((0, 2, 3)) + 1)
    expected = F.cross_entropy(logits, mask, ignore_index=255) + 0.5 * pooled.mean()
    gt = {"mask": mask, "gt_polygons_image": torch.rand(2, 3, 5, 6)}  # As a frame-field dataset gives them.
    torch.testing.assert_close(losses.segmentation_loss(n_classes)(pred, gt)[0], expected)


def test_an_ignored_sample_does_not_dilute_dice(make_batch):
    pred, gt = make_batch()
    gt["valid"][1] = False
    first = ({key: value[:1] for key, value in batch.items()} for batch in (pred, gt))
    loss = SegLoss("seg", slice(3))
    torch.testing.assert_close(loss(pred, gt)[0], loss(*first)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_large_foreground_tile_in_half_precision(dtype):
    logits = torch.full((1, 1, 512, 512), 2.0, dtype=dtype, requires_grad=True)
    gt = {"gt_polygons_image": torch.ones_like(logits)}
    with torch.autocast("cpu", dtype):
        value = SegLoss("seg", 0, 2, 0, 1)({"seg_logits": logits, "seg": logits.sigmoid()}, gt)[0]
    value.backward()
    p = 1 / (1 + math.exp(-2))
    assert value.dtype == torch.float32 and value.item() == pytest.approx(1 - 2 * p / (p + 1), rel=1e-4)
    assert logits.grad.isfinite().all()


def test_mix_batch_blends_images_and_fills_holes():
    torch.manual_seed(1)
    image = torch.arange(6.0).view(6, 1, 1, 1).repeat(1, 1, 2, 2)
    image[0, 0, 0, 0] = torch.nan
    batch = {"image": image, "mask": torch.randint(2, (6, 2, 2))}
    mixed = losses.mix_batch(batch, 2.0)
    share, order = mixed["mixup_lam"], mixed["mixup_order"]
    assert 0.5 <= share < 1 and order[0] != 0
    torch.testing.assert_close(mixed["image"][:, 0, 1, 1], share * torch.arange(6) + (1 - share) * order)
    assert mixed["image"][0, 0, 0, 0] == pytest.approx(order[0].item()) and not mixed["image"].isnan().any()
    assert mixed["mixup_y_a"] is batch["mask"] and mixed["mixup_y_b"].equal(batch["mask"][order])


def test_every_term_follows_mixup(make_batch):
    pred, gt = make_batch(samples=5)
    terms = [SegLoss("seg", 0, use_mixup=True), losses.CrossfieldAlignLoss("align"), torch.nn.BCEWithLogitsLoss()]
    loss = losses.MultiLoss(terms, [1, 2, 3])
    mixed = losses.mix_batch(gt | {"image": torch.rand(5, 3, 9, 12)}, loss.mixup_alpha)
    share, partner = mixed["mixup_lam"], {key: value[mixed["mixup_order"]] for key, value in gt.items()}
    torch.testing.assert_close(loss(pred, mixed)[0], share * loss(pred, gt)[0] + (1 - share) * loss(pred, partner)[0])
    assert losses.frame_field_loss().mixup_alpha is None


def test_mixup_keys_from_the_caller():
    p, a, b = torch.rand(3, 2, 1, 4, 4)
    gt = {"mixup_pred": p, "mixup_y_a": a, "mixup_y_b": b, "mixup_lam": 0.3}
    value = SegLoss("seg", 0, 2, 1, 0, use_mixup=True)({"seg": 1 - p}, gt)[0]
    torch.testing.assert_close(value, 0.3 * F.binary_cross_entropy(p, a) + 0.7 * F.binary_cross_entropy(p, b))


def test_class_weights():
    weights = losses.class_weights([64, 16, 0, 20])
    assert weights[1] / weights[0] == pytest.approx(2) and weights[2] == 1
    assert weights @ torch.tensor([0.64, 0.16, 0, 0.2]) == pytest.approx(1)
    with pytest.raises(ValueError, match="no labelled pixel"):
        losses.class_weights([0, 0])


def test_focal_loss():
    logits, target = torch.tensor([[0.8, 0.2], [0.4, 0.6], [0.5, 0.5]]).log(), torch.tensor([0, 1, 255])
    expected = -(0.2**2 * math.log(0.8) + 3 * 0.4**2 * math.log(0.6)) / 4
    assert losses.FocalLoss(2, [1, 3])(logits, target).item() == pytest.approx(expected)
    certain = torch.tensor([[100.0, -100]], requires_grad=True)
    losses.FocalLoss(0.5)(certain, target[:1]).backward()
    assert certain.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gt_channel_selector": 3}, "the truth has 3 channels"),
        ({"gt_channel_selector": "0"}, "must be a channel"),
        ({"n_classes": 5}, "n_classes: 5, but 3"),
        ({"pos_weight": [1, 2]}, "2 values for 1"),
        ({"smooth_factor": 1.5}, "smooth_factor"),
    ],
)
def test_mistakes_are_named(make_batch, options, message):
    with pytest.raises(ValueError, match=message):
        SegLoss("seg", **options)(*make_batch())


def test_one_pos_weight_serves_a_binary_model_of_two_channels():
    logits, gt = torch.linspace(-2, 2, 12).view(1, 1, 3, 4), {"mask": torch.arange(12).view(1, 3, 4) % 2}
    loss = losses.SegLoss("seg", dice_coef=0, pos_weight=[3.0])
    two = torch.cat([torch.zeros_like(logits), logits], 1)
    torch.testing.assert_close(loss({"seg_logits": two}, gt)[0], loss({"seg_logits": logits}, gt)[0])
