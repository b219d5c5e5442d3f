"""Which of torchrun's processes this one is."""

import os
from dataclasses import dataclass

from grpohub.errors import UsageError


@dataclass(frozen=True)
class Rank:
    """This process's place among those that torchrun started."""

    number: int
    count: int
    on_machine: int
    """Its number among the ranks of its own machine, which torchrun calls LOCAL_RANK."""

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
    return Rank(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))


def is_worker_rank() -> bool:
    return (rank := current_rank()) is not None and rank.number > 0
