"""Choosing the device and the precision."""

import platform
from dataclasses import dataclass

import numpy as np
import torch

from grpohub.errors import UsageError
from grpohub.model.cpu_threads import limit_threads_to_usable_cores


@dataclass(frozen=True)
class Placement:
    """Where the model runs, and in which type it computes."""

    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=enabled)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def describe(self) -> dict[str, str | int]:
        cuda = self.device.type == "cuda"
        return {
            "device": str(self.device),
            "name": torch.cuda.get_device_name(self.device) if cuda else platform.machine(),
            "precision": self.precision,
            "threads": torch.get_num_threads(),
        }


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """The array on the device. On CUDA, the host does not wait for earlier kernels to finish."""
    # CUDA has taken its own copy of unpinned memory by the time that the call returns.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def choose_placement(device: str = "auto", precision: str = "auto") -> Placement:
    """CUDA, else MPS, else the CPU; bfloat16 on a GPU that has hardware for it."""
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    kinds = [kind for kind, is_present in present.items() if is_present]
    chosen = torch.device(kinds[0] if device == "auto" else device)
    if chosen.type not in kinds or (
        chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count()
    ):
        raise UsageError(f"this machine has no device {device!r}; it has {', '.join(kinds)}.")
    limit_threads_to_usable_cores()
    if chosen.type == "cuda":
        # cuDNN attention plans anew for each shape, and shapes change at every step, which makes
        # training four times slower. The switch is global, so it cannot be set for one thread.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if precision == "auto":
        native = chosen.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bfloat16" if native else "float32"
    return Placement(chosen, getattr(torch, precision))
