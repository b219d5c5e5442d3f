"""How the trainer's weights and work are spread: over one process, or over ranks with FSDP2."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpohub.errors import UsageError
from grpohub.model import deferred
from grpohub.model.device import Placement
from grpohub.model.layers import repeated_layers
from grpohub.model.multimodal import tower_parameters

Value = TypeVar("Value")


class Shards:
    """The layout of one process that holds all weights. Subclasses are for several ranks."""

    count = 1
    number = 0
    is_sharded = False

    def run(self, forward: Callable[[], Value]) -> Value:
        """Run a forward pass, with the weights that it needs gathered."""
        return forward()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in order."""
        return [value]

    def average_gradients(self) -> None:
        """Call after an update's last backward pass. FSDP has done it by then."""

    def norms(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack([torch.linalg.vector_norm(tensor) for tensor in tensors])

    def local(self, tensor: Tensor) -> Tensor:
        """A view of this rank's part."""
        return tensor

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def part(self, whole: Tensor) -> Tensor:
        """This rank's part of a whole tensor. With no shards, that is the tensor itself."""
        return whole

    def like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """A copy of a whole tensor, placed and cut as the parameter is."""
        return whole.to(parameter.device, copy=True)

    def whole_from_part(self, parameter: Tensor, part: Tensor) -> Tensor:
        """The whole tensor, of which each rank gives a part that is cut as the parameter is."""
        return part

    @contextmanager
    def substituted(self, parameter: Tensor, value: Tensor) -> Iterator[None]:
        """Give this rank's part of the parameter another value, for passes without gradients."""
        original = parameter.data
        parameter.data = value.to(parameter.device)
        try:
            yield
        finally:
            parameter.data = original


class Ranks(Shards):
    """A layout over torchrun's ranks. Its methods are collectives, so all make the same calls."""

    def __init__(self, placement: Placement) -> None:
        self.count = dist.get_world_size()
        self.number = dist.get_rank()
        self._group = _process_group("nccl" if placement.device.type == "cuda" else "gloo")

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def check_same_weights(self, digest: object) -> None:
        digests = self.gather(digest)
        if others := [rank for rank, other in enumerate(digests) if other != digests[0]]:
            raise UsageError(
                f"rank {others[0]} has loaded other weights than rank 0; give every machine the "
                "same files under the model's name."
            )


@functools.cache
def _process_group(backend: str) -> Any:
    """A study's runs and a run's teachers share it, because each takes memory on the GPU."""
    return dist.new_group(backend=backend)


class _Root(nn.Module):
    """Holds the weights outside the layers for a whole pass, whose head runs in many chunks."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Value]) -> Value:
        return run()


class Fsdp(Ranks):
    """Shards the model in place, a layer at a time. Of deferred weights, it reads only its rows."""

    is_sharded = True

    def __init__(self, model: nn.Module, placement: Placement) -> None:
        from torch.distributed import fsdp, tensor

        super().__init__(placement)
        self._tensors = tensor
        kind = placement.device.type
        # Autocast would keep a 16-bit copy of every layer until the backward pass.
        precision = fsdp.MixedPrecisionPolicy(
            placement.dtype, torch.float32, cast_forward_inputs=False
        )
        mesh = dist.DeviceMesh.from_group(self._group, kind)
        self._root: Any = _Root(model)
        for layer in reversed(repeated_layers(model)):
            self._read_own_rows(layer, placement.device)
            fsdp.fully_shard(layer, mesh=mesh, mp_policy=precision)
        # Each rank has the whole tower, so that one with pictures never waits for one without.
        tower = set(tower_parameters(model))
        deferred.load(tower, placement.device)
        self._read_own_rows(model, placement.device)
        fsdp.fully_shard(self._root, mesh=mesh, mp_policy=precision, ignored_params=tower)
        for parameter in tower:
            parameter.data = parameter.data.to(placement.device)

    def run(self, forward: Callable[[], Value]) -> Value:
        result = self._root(forward)
        # With gradients on, the backward pass reshards.
        if not torch.is_grad_enabled():
            self._root.reshard()
        return result

    def norms(self, tensors: list[Tensor]) -> Tensor:
        squares = super().norms(list(map(self.local, tensors))).double().square()
        dist.all_reduce(squares, group=self._group)
        return squares.sqrt().float()

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, self._tensors.DTensor) else tensor

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, self._tensors.DTensor) else tensor

    def part(self, whole: Tensor) -> Tensor:
        # A view would keep the whole tensor alive.
        return whole[self._own_rows(whole)].clone()

    def like(self, parameter: Any, whole: Tensor) -> Tensor:
        if whole.shape != parameter.shape:
            # The optimizer's step count is a scalar, which is not sharded.
            return super().like(parameter, whole)
        return self._sharded(parameter, self.part(whole))

    def whole_from_part(self, parameter: Any, part: Tensor) -> Tensor:
        return self.whole(self._sharded(parameter, part))

    def _sharded(self, parameter: Any, part: Tensor) -> Tensor:
        return self._tensors.DTensor.from_local(
            part.to(parameter.device),
            parameter.device_mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )

    def _own_rows(self, whole: Tensor) -> slice:
        """FSDP2 cuts the first dimension as `torch.chunk` does, so the last ranks may get none."""
        size = math.ceil(len(whole) / self.count)
        return slice(self.number * size, (self.number + 1) * size)

    def _read_own_rows(self, module: nn.Module, device: torch.device) -> None:
        for parameter in filter(deferred.reader_of, module.parameters()):
            deferred.load_rows(parameter, self._own_rows(parameter), device)

    @contextmanager
    def substituted(self, parameter: Tensor, value: Tensor) -> Iterator[None]:
        # FSDP2 keeps views of each shard, so the values must change in place.
        shard = self.local(parameter.detach())
        original = shard.clone()
        try:
            shard.copy_(value)
            yield
        finally:
            shard.copy_(original)
