"""Real processes, really signalled and killed."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
TRAIN = ["-m", "engine.train", "cfg.yaml", "--resume"]
HANDLERS = """
import os, random, signal
from pathlib import Path
from engine import Event, Handler, on

class Tally(Handler):
    total = 0.0

    @on(Event.TRAIN_BATCH_END)
    def add(self, state):
        self.total += state.loss.item() * random.random()
        state.log("tally", self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, saved):
        self.total = saved["total"]

@on(Event.GRADIENTS_READY)
def fault(state):
    '''A file named after a step makes the last rank do what it says, once.'''
    order = Path(f"at-{state.step + 1}")
    if state.rank == state.world_size - 1 and order.exists():
        action = order.read_text()
        order.unlink()
        if action == "raise":
            raise RuntimeError("the last rank broke")
        os.killpg(0, getattr(signal, action))
"""


@pytest.fixture
def config(config, folder):
    """Everything that has state or draws at random."""
    Path("faults.py").write_text(HANDLERS)
    flips = [{"_target_": f"kornia.augmentation.Random{name}"} for name in ("HorizontalFlip", "GaussianNoise")]
    config["train_dataset"] |= {"samples_per_epoch": 22, "gpu_augmentation_list": flips}
    config["train_dataset"]["data_loader"] = {"num_workers": 1}
    config["model"]["segmentation_model"]["drop_path_rate"] = 0.3
    config["loss_params"] = {"multiloss": {"normalization_params": {"min_samples": 4}, "coefs": {"seg": 1}}}
    config["hyperparameters"] = {"batch_size": 2, "warmup_epochs": 1}
    config["scheduler_list"] = [{"scheduler": {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau"}}]
    config["trainer"] |= {"max_epochs": 3, "accumulate_grad_batches": 2, "log_every_n_steps": 2}
    config["callbacks"] = [
        {"_target_": "callbacks.EMACallback", "decay": 0.9},
        {"_target_": "callbacks.MixStyleCallback", "stages": [0]},
        {"_target_": "callbacks.WarmupCallback", "warmup_epochs": 1},
        {"_target_": "callbacks.LearningRateMonitor"},
        {"_target_": "callbacks.EarlyStopping", "patience": 5},
        {"_target_": "faults.Tally"},
        {"_target_": "faults.fault"},
    ]
    Path("cfg.yaml").write_text(yaml.safe_dump(config))
    return config


def start(*command):
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def finish(process):
    try:
        error = process.communicate(timeout=400)[1]
    finally:
        process.terminate()
    return process.returncode, error


def assert_same(first, second):
    assert Path(first, "metrics.csv").read_text() == Path(second, "metrics.csv").read_text()
    for name in "last", "best":
        a, b = (torch.load(f"{run}/checkpoints/{name}.ckpt", weights_only=True) for run in (first, second))
        torch.testing.assert_close(a["state_dict"], b["state_dict"], rtol=0, atol=0)
        a, b = a["training"]["shared"], b["training"]["shared"]
        torch.testing.assert_close(a["task"], b["task"], rtol=0, atol=0)
        for part in "EarlyStopping", "ModelCheckpoint", "schedules":
            assert a[part] == b[part]


def test_signals_to_the_whole_group_save_and_resume_exactly(config, train, summary):
    assert train("output_dir=whole") == 0
    threads = f"OMP_NUM_THREADS={torch.get_num_threads()}"
    for step, name in (4, "SIGTERM"), (6, "SIGINT"):  # In mid-epoch, and at an epoch's end.
        Path(f"at-{step}").write_text(name)
        status, error = finish(start("env", threads, sys.executable, *TRAIN))
        assert status == 128 + getattr(signal, name), error
        assert "Traceback" not in error
        assert (summary()["status"], summary()["step"]) == ("interrupted", step)
    assert train("--resume") == 0
    assert summary()["status"] == "finished"
    assert_same("whole", "run")


def test_two_ranks_that_are_signalled_killed_and_restarted_match_two_unbroken_nodes(config, summary):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    one_thread = "env", "OMP_NUM_THREADS=1"
    for node in [start(*one_thread, *nodes, f"--node-rank={rank}", *TRAIN, "output_dir=whole") for rank in range(2)]:
        status, error = finish(node)
        assert status == 0, error

    Path("at-2").write_text("SIGUSR1")
    Path("at-5").write_text("SIGKILL")
    pinned = "taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))  # One thread a rank, as above.
    status, error = finish(start(*pinned, *TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=2", *TRAIN))
    assert status == 0, error
    assert "Interrupted by SIGUSR1 at step 2" in error
    assert "at epoch 1, step 3" in error
    assert_same("whole", "run")


def test_an_exception_in_one_rank_ends_them_all(config, summary):
    Path("at-1").write_text("raise")
    status, error = finish(start(sys.executable, *TRAIN, "trainer.devices=2"))
    assert status == 1
    assert "the last rank broke" in error
    assert "the handler fault on GRADIENTS_READY" in error
    assert summary()["stop_reason"] == "RuntimeError: the last rank broke"


def test_running_out_of_memory_says_what_to_lower(config, train, capsys):
    Path("greedy.py").write_text(
        "import torch, engine\neat = engine.on(engine.Event.TRAIN_BATCH_START)(lambda state: torch.empty(2**60))"
    )
    assert train("callbacks=[{_target_: greedy.eat}]") == 1
    assert "lower hyperparameters.batch_size" in capsys.readouterr().err
