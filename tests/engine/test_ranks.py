import runpy
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).with_name("ranks_script.py")


@pytest.fixture(scope="module")
def alone():
    return runpy.run_path(str(SCRIPT))["jobs"](1)[0]


@pytest.fixture(scope="module")
def folder(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "stderr").write_text(torchrun(3, SCRIPT, 3, folder))
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(3)]


@pytest.mark.parametrize("samples", [3, 37])
def test_ranks_give_the_weights_and_losses_of_one_with_the_larger_batch(alone, ranks, samples):
    for rank in ranks:
        torch.testing.assert_close(rank[samples][0], alone[samples][0])
        assert rank[samples][1] == pytest.approx(alone[samples][1], rel=1e-5)
        assert torch.equal(rank[samples][0], ranks[0][samples][0])


def test_a_model_that_uses_all_its_parameters_gets_no_warning_and_no_wait(folder, ranks):
    assert "find_unused_parameters" not in (folder / "stderr").read_text()
    assert ranks[0]["users"] == [[3, 3, 3]] * 2  # DDP waits for a GPU over a parameter that a rank hasn't used.


def test_a_parameter_that_never_reaches_the_loss_gets_no_gradient(ranks):
    assert all(rank["untouched"] for rank in ranks)


def test_validation_counts_each_pixel_once(alone, ranks):
    assert [sum(map(sum, matrix)) for matrix, _ in alone["confusion"]] == [5 * 36, 36]
    for rank in ranks:
        assert rank["confusion"] == [(matrix, pytest.approx(loss)) for matrix, loss in alone["confusion"]]


def test_one_cycle_ends_at_its_last_rate_and_gradients_are_exchanged_once_an_update(ranks):
    steps = 6  # 26 batches in 9 rounds, which make 3 updates an epoch.
    assert len(ranks[0]["rates"]) == steps
    assert ranks[0]["rates"][-1] == pytest.approx(0.1 / 25 / 1e4)
    assert ranks[0]["exchanges"] == list(range(1, steps))


def test_ranks_draw_apart_but_stop_and_cut_the_rate_together(ranks):
    assert not set(ranks[0]["draws"]) & set(ranks[1]["draws"])
    mean = 3 * (2 * (len(ranks) - 1) - 0.5) / len(ranks)
    for rank in ranks:
        assert rank["ending"] == (3, "the last rank says so", pytest.approx(mean), pytest.approx(1e-3))


def test_one_process_finishes_the_epoch_of_three_and_says_that_it_is_not_exact(folder, caplog):
    state = runpy.run_path(str(SCRIPT))["fit"](36, 2, resume_from=folder / "checkpoints/last.ckpt", max_epochs=1)
    assert (state.epoch, state.step) == (1, 2 + 12)  # Two steps of three batches, and the other twelve one by one.
    assert "not exact" in caplog.text and "was 3 and is 1" in caplog.text
