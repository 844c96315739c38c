"""Working through a numbered list on all cores, with a progress bar."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

log = logging.getLogger(__name__)

Result = TypeVar("Result")

LARGEST_CHUNK = 16
SECONDS_BETWEEN_LINES = 15
_work: Callable[[int], Any]


def in_parallel(work: Callable[[int], Result], count: int, workers: int) -> Generator[Result, None, None]:
    """`work(0)`, `work(1)` and so on. The first runs here, so that workers inherit the compiled loops."""
    here = count if workers < 2 or count < 3 else 1
    yield from map(work, range(here))
    if here == count:
        return
    workers = min(workers, count - here)
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (work,))
    try:
        # Neighbours go together, because they share a scene's decoded blocks.
        yield from pool.map(_run, range(here, count), chunksize=min(count // (8 * workers) + 1, LARGEST_CHUNK))
    except BrokenProcessPool:
        raise OSError("a worker was killed, perhaps for want of memory. Run again with fewer workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would wait for work for ever, and hold the folder's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(number: int) -> Any:
    return _work(number)


def with_progress(results: Iterator[Result], count: int) -> Generator[Result, None, None]:
    """A bar on a terminal, and plain lines elsewhere."""
    shown = time.monotonic()
    if not sys.stderr.isatty():
        for done, result in enumerate(results, 1):
            yield result
            if time.monotonic() - shown > SECONDS_BETWEEN_LINES:
                log.info("%d of %d tiles", done, count)
                shown = time.monotonic()
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = "tiles", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # No refresh thread: it could be holding a lock at the moment that a worker is forked.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        line = bar.add_task("", total=count)
        for result in results:
            yield result
            bar.advance(line)
            if time.monotonic() - shown > 0.1:
                bar.refresh()
                shown = time.monotonic()
