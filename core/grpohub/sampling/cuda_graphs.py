"""Decode steps as CUDA graphs. A GPU runs a step much faster than Python can launch its kernels."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpohub.policy.tree import Ints

SMALLEST_BATCH = 8
BATCH_STEP = 64


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class CudaGraphs:
    """Captures one graph of a forward pass for each padded batch size, when it is first needed.

    A graph reads the weights where they lay at its capture, so a weight sync must copy in place.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self.captured: dict[int, _Graph] = {}

    def run(self, forward: Callable[[Tensor], Tensor], inputs: Ints) -> Tensor:
        """`forward` of `inputs` [fields, batch]. The next call overwrites the result."""
        padded = torch.from_numpy(pad_batch(inputs))
        size = padded.shape[1]
        with torch.cuda.device(self._device):
            if size not in self.captured:
                self.captured[size] = self._capture(forward, padded.to(self._device))
            captured = self.captured[size]
            captured.inputs.copy_(padded)
            captured.graph.replay()
        return captured.output[: inputs.shape[1]]

    def _capture(self, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> _Graph:
        # Kernels compile on first use, which must not happen during the capture.
        forward(inputs)
        graph = torch.cuda.CUDAGraph()
        # With overlap, the trainer's thread goes on using the GPU.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            output = forward(inputs)
        return _Graph(graph, inputs, output)


def pad_batch(inputs: Ints) -> Ints:
    """Pad [fields, batch] to a graph's size. Padding repeats the last row, which is harmless."""
    rows = inputs.shape[1]
    if rows > BATCH_STEP:
        size = -(-rows // BATCH_STEP) * BATCH_STEP
    else:
        size = max(SMALLEST_BATCH, 1 << (rows - 1).bit_length())
    return inputs[:, np.minimum(np.arange(size), rows - 1)].copy(order="C")


@contextmanager
def forbidding_host_syncs() -> Iterator[None]:
    """Raise where the host waits for the GPU, as in some MoE layers. No graph can hold that."""
    mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
