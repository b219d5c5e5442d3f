"""Decode steps as CUDA graphs. A GPU runs a step much faster than Python can launch its kernels."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from grpohub.model.device import upload
from grpohub.model.tree import Ints


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class CudaGraphs:
    """Captures one graph of a forward pass for each batch size, at its first run.

    The pass must have run at that size before, because no kernel may compile during a capture.
    A graph reads the weights where they lay at its capture, so a weight sync must copy in place.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self.captured: dict[int, _Graph] = {}

    def run(self, forward: Callable[[Tensor], Tensor], inputs: Ints) -> Tensor:
        """`forward` of `inputs` [fields, batch]. The next call overwrites the result."""
        size = inputs.shape[1]
        with torch.cuda.device(self._device):
            if size not in self.captured:
                self.captured[size] = self._capture(forward, upload(inputs, self._device))
            captured = self.captured[size]
            captured.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
            captured.graph.replay()
        return captured.output

    def _capture(self, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        # Another thread of the user's program may be using the GPU.
        capture = torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local")
        # A capture that fails would leave this thread on the stream that it captured on.
        with torch.cuda.stream(torch.cuda.current_stream()), capture:
            output = forward(inputs)
        return _Graph(graph, inputs, output)


def graphs_for(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs(device) if device.type == "cuda" else None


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
