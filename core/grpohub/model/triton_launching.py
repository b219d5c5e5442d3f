"""What all the Triton kernels' launches share."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, which each thread has its own of."""
    return torch.cuda.device(tensor.device if tensor.is_cuda else -1)


def strided(tensor: Tensor, outer: int = 1) -> tuple[Any, ...]:
    """The tensor and its first `outer` strides. It is copied only if the rest is not contiguous.

    Triton compiles a kernel anew for strides that are not multiples of 16. The stride of a single
    row can be anything, so it is given as 0.
    """
    if not tensor[(0,) * outer].is_contiguous():
        tensor = tensor.contiguous()
    return tensor, *(tensor.stride(i) if tensor.shape[i] > 1 else 0 for i in range(outer))
