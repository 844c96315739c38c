"""Compiling is slow, so one test goes through everything that one graph must serve."""

import pytest
import torch

import losses
from losses.fusion import remove_unfinished_libraries


class OnTheHost(losses.Loss):
    def compute(self, pred_batch, gt_batch):
        return pred_batch["seg"].mean() * float(gt_batch["mask"].numpy().max())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_one_graph_is_right_and_serves_a_whole_run(
    make_batch, coefs, seg_loss_params, reference, assert_matches, device, caplog
):
    if not losses.can_compile(device):
        pytest.skip("needs a compiler")
    seven = losses.weighted_frame_field_loss(coefs, seg_loss_params)
    terms, weights = [*seven.loss_funcs, OnTheHost("own")], [*seven.weights, 1]
    loss = losses.MultiLoss(terms, weights, seven.epoch_thresholds, seven.pre_processes).to(device).compile()

    def check(epoch, layout=torch.contiguous_format, **shape):
        pred, gt = make_batch(**{"height": 8, "width": 16, **shape})
        moved = {key: value.to(device, memory_format=layout) for key, value in pred.items()}
        batch = {key: value if key == "mask" else value.to(device) for key, value in gt.items()}
        values, expected = loss(moved, batch | {"path": f"{epoch}.tif"}, epoch=epoch)[1], reference(pred, gt)
        assert values["own"].item() == pytest.approx(255 * pred["seg"].mean().item())
        if torch.is_grad_enabled():
            assert "Compiled" in values["seg"].grad_fn.name()
            assert_matches(values, expected, pred, 2e-4)

    check(0, samples=5)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(7.5, samples=2)
        check(12, torch.channels_last, samples=3)
        with torch.no_grad():
            check(12, height=11, width=7)
    assert "uncompiled" not in caplog.text


def test_a_term_that_cannot_be_compiled_still_works(make_batch, caplog):
    class Wishful(losses.SegLoss):
        def compute(self, pred_batch, gt_batch):
            return pred_batch["seg"].mean() * (2 if pred_batch["seg"].sum() > 0 else 3)

    pred, gt = make_batch()
    loss = losses.as_multiloss(Wishful("own")).compile()
    assert loss(pred, gt)[0] == loss(pred, gt)[0] == 2 * pred["seg"].mean()
    assert caplog.text.count("uncompiled") == 1


def test_without_a_compiler_the_same_code_runs_eagerly(make_batch, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not losses.can_compile("cpu")
    pred, gt = make_batch()
    assert losses.frame_field_loss().compile()(pred, gt)[0] == losses.frame_field_loss()(pred, gt)[0]
    assert "uncompiled" in caplog.text


def test_libraries_that_a_killed_run_left_unfinished_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "ab").mkdir()
    for name, content in {"empty": b"", "headless": bytes(64) + b"code", "whole": b"\x7fELF"}.items():
        (tmp_path / "ab" / f"{name}.main.so").write_bytes(content)
    remove_unfinished_libraries()
    assert [library.name for library in tmp_path.glob("*/*.so")] == ["whole.main.so"]
