import pytest
import torch

import losses
from losses import MultiLoss


class Scaled(losses.Loss):
    def __init__(self, name="scaled", factor=1.0):
        super().__init__(name)
        self.factor = factor

    def compute(self, pred_batch, gt_batch):
        return pred_batch["x"].mean() * self.factor


def x(value):
    return {"x": torch.tensor([float(value)], requires_grad=True)}


@pytest.mark.parametrize(("epoch", "weight"), [(0, 1), (2, 1), (3, 2), (5, 4), (99, 5), (None, 5)])
def test_weights_are_linear_between_thresholds_and_flat_outside(epoch, weight):
    total, terms, _ = MultiLoss([Scaled()], [[1, 3, 5]], [2, 4, 6])(x(2), {}, epoch=epoch)
    assert total == 2 * weight and terms == {"scaled": 2}


def test_terms_with_one_name_stay_apart():
    total, terms, _ = MultiLoss([Scaled("a", 1), Scaled("a_2", 2), Scaled("a", 4)], [1, 1, 1])(x(1), {})
    assert total == 7 and terms == {"a": 1, "a_2": 2, "a_3": 4}


@pytest.mark.parametrize("other_weight", [0, 3])
def test_a_term_at_weight_zero_poisons_nothing(other_weight):
    pred = x(2)
    total = MultiLoss([Scaled(factor=torch.nan), Scaled()], [0, other_weight])(pred, {})[0]
    total.backward()
    assert total == 2 * other_weight and pred["x"].grad == other_weight


def test_a_head_whose_terms_are_off_still_gets_a_gradient(make_batch):
    pred, gt = make_batch()
    losses.weighted_frame_field_loss({"seg": 1, "crossfield_align": 0})(pred, gt)[0].backward()
    assert pred["crossfield"].grad.equal(torch.zeros_like(pred["crossfield"]))


def test_pre_processes_run_once_in_order_and_leave_the_callers_dicts(make_batch):
    calls = []

    def measure(pred, gt):
        calls.append(1)
        pred["x"] = pred["seg_grad_norm"]
        return pred, gt

    pred, gt = make_batch()
    steps = [losses.ComputeSegGrads("cpu"), measure]
    terms = MultiLoss([Scaled(), losses.SegEdgeInteriorLoss("edge")], [1, 1], pre_processes=steps)(pred, gt)[1]
    assert terms["scaled"] > 0 and len(calls) == 1 and set(pred) == {"seg", "seg_logits", "crossfield"}


def test_the_norm_is_a_sample_weighted_mean_and_is_saved():
    loss = MultiLoss([Scaled()], [1])
    loss.update_norm(x(2), {}, 3)
    loss.update_norm(x(6), {}, 1)
    restored = MultiLoss([Scaled()], [1])
    restored.load_state_dict(loss.state_dict())
    assert restored.calibrated and restored(x(6), {})[0] == 2 and restored(x(6), {}, normalize=False)[0] == 6
    restored.reset_norm()
    assert not restored.calibrated and restored(x(6), {})[0] == 6


@pytest.mark.parametrize("value", [0, 1e-10, torch.nan])
def test_an_unusable_norm_is_named_and_becomes_one(value, caplog):
    term = Scaled("faint")
    term.update_norm(x(value), {}, 4)
    assert term.norm[0] == 1 and "'faint'" in caplog.text


@pytest.mark.parametrize(
    ("weights", "thresholds", "message"),
    [
        ([1, 2], None, "2 for 1"),
        ([[0, 1]], None, "2 weights, but 0 epoch_thresholds"),
        ([[0, 1]], [5, 5], "must increase"),
        (["1"], None, "must be a number"),
        ([torch.nan], None, "must be a number"),
    ],
)
def test_mistakes_are_named(weights, thresholds, message):
    with pytest.raises(ValueError, match=message):
        MultiLoss([Scaled()], weights, thresholds)
