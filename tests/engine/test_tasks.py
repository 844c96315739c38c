import math

import pytest
import segmentation_models_pytorch as smp
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

from engine import Trainer
from engine.tasks import ClassificationTask, SegmentationTask


def segment(logits, mask, names, **options):
    task = SegmentationTask(nn.Identity(), class_names=names, **options)
    return Trainer().validate(task, list(zip(logits.split(2), mask.split(2), strict=True)))


@given(seed=st.integers(0, 1000), classes=st.integers(3, 6))
def test_scores_agree_with_scikit_learn(seed, classes):
    torch.manual_seed(seed)
    logits, mask = torch.randn(5, classes, 4, 4), torch.randint(classes - 1, (5, 4, 4))
    mask[torch.rand(mask.shape) < 0.3] = 255
    recall = torchmetrics.Recall("multiclass", num_classes=classes, average=None)
    scores = segment(logits, mask, "abcdef"[:classes], metrics=[recall])
    true, predicted = mask[mask != 255], logits.argmax(1)[mask != 255]
    averaged = {"average": "macro", "zero_division": 0}
    assert scores["iou/val"] == pytest.approx(metrics.jaccard_score(true, predicted, **averaged))
    assert scores["f1/val"] == pytest.approx(metrics.f1_score(true, predicted, **averaged))
    assert scores["precision/val"] == pytest.approx(metrics.precision_score(true, predicted, **averaged))
    assert scores["accuracy/val"] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert scores["share_a/val"] == pytest.approx((predicted == 0).double().mean().item())
    assert scores["recall_a/val"] == pytest.approx((predicted[true == 0] == 0).double().mean().item())


def test_absent_classes_are_shown_as_absent():
    mask = torch.tensor([[[0, 3], [3, 3]]])
    scores = segment(nn.functional.one_hot(mask, 5).permute(0, 3, 1, 2).float(), mask, "abcde")
    assert scores["iou/val"] == scores["iou_d/val"] == 1
    assert math.isnan(scores["iou_b/val"])


def test_binary_iou_is_the_foregrounds_at_a_logit_of_zero():
    logits, mask = torch.tensor([[[[0.2, 0.2, -1, -1, -1]]]]), torch.tensor([[[1, 0, 1, 0, 0]]])
    scores = segment(logits, mask, ["background", "roof"], metrics=[torchmetrics.F1Score("binary")])
    assert (scores["iou/val"], scores["f1_score/val"]) == pytest.approx((1 / 3, 1 / 2))


def test_the_losss_own_ignore_index_is_not_scored():
    logits, mask = torch.tensor([[[[1.0, 1]], [[0, 0]], [[0, 0]]]]), torch.tensor([[[0, -100]]])
    assert segment(logits, mask, "abc", loss=nn.CrossEntropyLoss())["accuracy/val"] == 1


def test_any_size_is_padded_and_the_padding_is_not_scored():
    trainer, model = Trainer(), smp.Unet("resnet18", encoder_weights=None, encoder_depth=3, decoder_channels=(8, 8, 8))
    batch = {"pixel_values": torch.randn(1, 3, 21, 30), "labels": torch.zeros(1, 21, 30)}
    trainer.validate(SegmentationTask(model), [batch])
    assert trainer.state.scores.confusion.sum() == 21 * 30


def test_an_activation_with_a_logits_loss_names_both():
    model = smp.Unet("resnet18", encoder_weights=None, activation="sigmoid")
    with pytest.raises(ValueError, match=r"BCEWithLogitsLoss.*sigmoid"):
        SegmentationTask(model, nn.BCEWithLogitsLoss())


def test_classification_averages_over_classes():
    labels, predicted = torch.tensor([0, 0, 0, 0, 1, 2]), torch.tensor([0, 0, 0, 0, 0, 2])
    images = nn.functional.one_hot(predicted).float()[..., None, None]
    scores = Trainer().test(ClassificationTask(nn.Flatten(), class_names="abc"), [(images, labels)])
    assert [scores[f"{name}/test"] for name in ("accuracy", "precision", "recall")] == pytest.approx(
        [5 / 6, 0.6, 2 / 3]
    )


def test_an_ignored_class_is_no_part_of_the_mean():
    logits, mask = torch.eye(3)[[1, 1, 0, 2]].T.view(1, 3, 1, 4), torch.tensor([[[1, 1, 1, 2]]])
    assert segment(logits, mask, "abc", loss=nn.CrossEntropyLoss(ignore_index=0))["iou/val"] == pytest.approx(5 / 6)


def test_masks_of_0_and_255_are_not_silently_erased():
    batch = torch.randn(2, 1, 4, 4), 255 * torch.eye(4).expand(2, 4, 4)
    with pytest.raises(ValueError, match="only 0 and 255"):
        Trainer(max_epochs=1).fit(SegmentationTask(nn.Conv2d(1, 1, 1)), [batch])


def test_frame_field_targets_never_train_a_softmax_models_background_channel():
    batch = {"image": torch.ones(1, 2, 4, 4), "mask": torch.ones(1, 4, 4), "gt_polygons_image": torch.ones(1, 3, 4, 4)}
    with pytest.raises(ValueError, match="classes: 1"):
        Trainer().validate(SegmentationTask(nn.Identity()), [batch])
