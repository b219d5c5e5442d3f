"""Which of torchrun's processes this one is."""

import math
import os
import sys
from dataclasses import dataclass

from grpohub.errors import UsageError

ON_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
"""The ports of collectives have no authentication. These keep them from other machines."""


@dataclass(frozen=True)
class Rank:
    """This process's place among those that torchrun started."""

    number: int
    count: int
    on_machine: int
    """Its number among the ranks of its own machine, which torchrun calls LOCAL_RANK."""
    count_on_machine: int

    @property
    def machines(self) -> int:
        return math.ceil(self.count / self.count_on_machine)

    def own_device(self, device: str) -> str:
        """This rank's device, given the setting `device`."""
        import torch

        if device not in ("auto", "cpu", "cuda"):
            raise UsageError(
                f"under torchrun each rank takes a GPU of its own, so device cannot be {device!r}; "
                "use auto, cuda or cpu, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
            return "cpu"
        return f"cuda:{self.on_machine}"


def current_rank() -> Rank | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return Rank(*(int(os.environ[name]) for name in names))


def is_worker_rank() -> bool:
    return (rank := current_rank()) is not None and rank.number > 0
