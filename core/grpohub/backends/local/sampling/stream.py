"""A CUDA stream of the sampler's own, so that its tokens do not wait for the trainer's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

HIGH_PRIORITY = -1


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Run this thread's work on a new stream. Other devices have no streams."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device, HIGH_PRIORITY)):
        yield


def finish_stream(device: torch.device) -> None:
    """Wait for this thread's work, so that another stream may use or overwrite its tensors."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
