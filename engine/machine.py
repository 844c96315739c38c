"""Making good use of the cores and memory that this process was given."""

import atexit
import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def cores() -> int:
    """This process's share of the cores that its job may use, under affinity masks and container quotas."""
    import joblib

    return max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def has_cuda_driver() -> bool:
    """Asking torch would take seconds, on machines that have no other use for it."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Returning them to the system makes a third of a CPU step page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """For a job that makes no cycles: walking the libraries' objects again and again is a sixth of a short one."""
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def tune_process() -> None:
    import torch

    keep_freed_memory()
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads is None:
        torch.set_num_threads(min(cores(), max(torch.get_num_threads(), 1)))
    elif threads == "1" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:  # torchrun's default, not the user's.
        torch.set_num_threads(cores())
