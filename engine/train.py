"""Train a model from a YAML config: `torchrun -m engine.train CFG [key=value ...]`."""

import argparse
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING

from engine.cli import command
from engine.config.peer.command_line import parse_with_config

if TYPE_CHECKING:
    from engine.config import Document
    from engine.settings import Settings

log = logging.getLogger(__name__)


@command
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("mansard train", description="Train a model from a YAML config.")
    parser.add_argument("--check", action="store_true", help="read all the data, run one batch, and write nothing")
    parser.add_argument("--resume", action="store_true", help="go on from output_dir, or start if it has no checkpoint")
    arguments = parse_with_config(parser, argv)

    from engine.config import Document
    from engine.config.peer.modes import VALIDATE

    document = Document(arguments.config, arguments.overrides)
    if document.mode == VALIDATE or (document.job and arguments.check):
        return _validate(document)
    if document.job:
        return document.run_job()
    config = document.config()

    from engine import machine, world
    from engine.config import Run

    run = Run(config)
    if not arguments.check and (processes := _processes_to_launch(config.trainer)) > 1:
        return launch(processes, sys.argv[1:] if argv is None else argv)
    for line in config.notes:
        log.info("%s", line)
    if arguments.check:
        run.check()
        world.leave()
        return 0
    machine.tune_process()
    state = run.train(arguments.resume)
    world.leave()
    if state.interrupted:
        log.info("Interrupted by %s at step %d. Add --resume to go on.", state.stop_reason, state.step)
        return 128 + getattr(signal, str(state.stop_reason), signal.SIGTERM)
    ending = f"Stopped ({state.stop_reason})" if state.stop_reason else "Finished"
    log.info("%s at step %d. The results are in %s.", ending, state.step, config.output_dir)
    return 0


def _validate(document: "Document") -> int:
    """Check the keys, targets and arguments, but read no data."""
    from engine import config

    text = config.converted(document)
    if not document.job:
        checked = document.config()
        config.Run(checked)
    print(text)
    log.info("The config is valid. No data was read.")
    return 0


def _processes_to_launch(settings: "Settings") -> int:
    import torch

    from engine.devices import uses_cuda

    devices = settings.devices
    wanted = len(devices) if isinstance(devices, list) else devices
    if "LOCAL_RANK" in os.environ:
        if wanted not in ("auto", launched := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
            log.warning("trainer.devices is %s, but torchrun started %d process(es) here.", devices, launched)
        return 1
    return wanted if isinstance(wanted, int) else torch.cuda.device_count() if uses_cuda(settings) else 1


def launch(processes: int, arguments: list[str]) -> int:
    """Run this command under torch's own launcher."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    options.append("--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
    try:
        run.run(run.parse_args([*options, "-m", "engine.train", *arguments]))
    except ChildFailedError as error:  # The rank has already said what went wrong.
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    except SignalException as error:
        return 128 + error.sigval
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
