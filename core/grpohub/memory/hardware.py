"""The devices that a plan is for, and how much memory each has."""

import importlib.util
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from grpohub.backends.local.settings import uses_fsdp
from grpohub.backends.ranks import current_rank
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.model.device import choose_placement

GB = 2**30
FLOAT32 = 4
BFLOAT16 = 2
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    device: str
    """`cuda`, `mps` or `cpu`."""
    precision: str
    capacity: float
    """The device's memory in bytes."""
    swap: float = 0
    """The bytes beyond `capacity` that the system can page out."""
    ranks: int | None = None
    """The number of ranks on all machines, or None without torchrun."""
    machines: int = 1
    has_gpu_extra: bool = True
    """Whether flash-linear-attention is installed, which fuses the delta rule."""

    @property
    def rank_count(self) -> int:
        return self.ranks or 1

    @property
    def ranks_per_machine(self) -> int:
        return self.rank_count // self.machines

    def shards_model(self, settings: Settings) -> bool:
        return self.ranks is not None and uses_fsdp(settings)

    @property
    def is_cuda(self) -> bool:
        return self.device == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def compute_bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def packs_weights(self) -> bool:
        """Whether the local sampler makes a faster copy of each linear layer."""
        return not self.is_cuda and self.precision == "float32"


def find_hardware(settings: Settings, gpu_gb: float | None) -> Hardware:
    """A CUDA card with `gpu_gb` of memory, or else the device that a run here would use.

    Under torchrun it has the ranks that were started.
    """
    hardware = _find_device(settings, gpu_gb)
    if (rank := current_rank()) is None:
        return hardware
    return replace(hardware, ranks=rank.count, machines=rank.machines)


def _find_device(settings: Settings, gpu_gb: float | None) -> Hardware:
    # A plan that is made without a GPU is for another machine, which is taken to have the extra.
    has_gpu_extra = not torch.cuda.is_available() or importlib.util.find_spec("fla") is not None
    if gpu_gb is None:
        placement = choose_placement(settings.device, settings.precision)
        if placement.device.type != "cuda":
            return Hardware(placement.device.type, placement.precision, _main_memory(), _swap())
        capacity = torch.cuda.get_device_properties(placement.device).total_memory
        return Hardware("cuda", placement.precision, capacity, has_gpu_extra=has_gpu_extra)
    if not (gpu_gb > 0 and math.isfinite(gpu_gb * GB)):
        raise UsageError(f"--gpu-gb is {gpu_gb:g}; give the card's memory in GB, such as 24.")
    precision = "bfloat16" if settings.precision == "auto" else settings.precision
    return Hardware("cuda", precision, gpu_gb * GB, has_gpu_extra=has_gpu_extra)


def _swap() -> float:
    """Other systems than Linux grow their swap space as it is needed."""
    return psutil.swap_memory().total if psutil.LINUX else math.inf


def _main_memory() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    if not hasattr(os, "sysconf"):
        raise UsageError("this system does not report its memory; plan for a card with --gpu-gb.")
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in map(Path, _CGROUP_LIMITS):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            sizes.append(int(limit))
    return min(sizes)
