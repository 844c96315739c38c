"""What this machine can train with."""

import os
from dataclasses import dataclass
from pathlib import Path

from engine import machine
from engine.starter.findings import counted

GB = 2**30
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@dataclass(frozen=True)
class Hardware:
    cores: int
    memory: int  # Bytes of the smallest GPU, if there is one.
    gpus: int = 0

    @classmethod
    def find(cls) -> "Hardware":
        if machine.has_cuda_driver():
            import torch  # Only it knows whether this build of it can use the GPUs.

            if gpus := [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]:
                return cls(machine.cores(), min(gpu.total_memory for gpu in gpus), len(gpus))
        limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return cls(machine.cores(), min([installed, *(int(limit) for limit in limits if limit.isdecimal())]))

    def __str__(self) -> str:
        cores, memory = counted(self.cores, "core"), f"{self.memory / GB:.0f} GB"
        return f"{counted(self.gpus, 'GPU')} of {memory}" if self.gpus else f"{cores}, {memory} of memory and no GPU"
