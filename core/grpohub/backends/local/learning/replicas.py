"""Data parallelism without sharding: ranks that each hold the model average their gradients."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from grpohub.backends.local.learning.shards import Ranks
from grpohub.model.device import Placement

BUCKET_ELEMENTS = 2**24
"""Small gradients are reduced together, in buffers of about this size."""
COMPARED_ELEMENTS = 256
"""How much of each tensor is enough to tell that two machines have loaded different models."""


class Replicas(Ranks):
    """The ranks start from equal weights and apply equal gradients, so they stay equal.

    They meet only once for each update, so none waits for another between its micro-batches.
    """

    def __init__(self, model: nn.Module, placement: Placement) -> None:
        super().__init__(placement)
        self._parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        self.check_same_weights(_digest(model))
        # NCCL takes its memory at its first use, and after a backward pass torch may hold it all.
        dist.all_reduce(torch.zeros(1, device=placement.device), group=self._group)

    def average_gradients(self) -> None:
        # A rank may have had no episode, or none that reached a parameter such as an expert's.
        has_gradient = self.gather([parameter.grad is not None for parameter in self._parameters])
        gradients = []
        for parameter, on_ranks in zip(
            self._parameters, zip(*has_gradient, strict=True), strict=True
        ):
            if any(on_ranks):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        for bucket in _buckets(gradients):
            joined = torch.cat([gradient.flatten() for gradient in bucket])
            dist.all_reduce(joined, group=self._group)
            joined /= self.count
            averages = joined.split([gradient.numel() for gradient in bucket])
            for gradient, average in zip(bucket, averages, strict=True):
                gradient.copy_(average.view(gradient.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    elements = 0
    for tensor in tensors:
        if bucket and elements + tensor.numel() > BUCKET_ELEMENTS:
            yield bucket
            bucket = []
            elements = 0
        bucket.append(tensor)
        elements += tensor.numel()
    if bucket:
        yield bucket


def _digest(model: nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for parameter in model.parameters():
        digest.update(parameter.data.flatten()[:COMPARED_ELEMENTS].float().cpu().numpy().tobytes())
    return digest.hexdigest()
