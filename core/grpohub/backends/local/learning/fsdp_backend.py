"""The training backend on several ranks, with the model sharded by FSDP2."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpohub.backends.distributed import Coordinator
from grpohub.backends.local.learning.shards import Fsdp
from grpohub.backends.local.learning.torch_backend import TorchBackend
from grpohub.backends.protocol import Groups, Logprobs, LossConfig
from grpohub.config import schema
from grpohub.model.memory import memory_for
from grpohub.model.trainable import TrainableModel
from grpohub.types.sampling import Weights


class FsdpBackend:
    """A `TrainingBackend` on rank 0 that repeats each call on every rank's `TorchBackend`."""

    def __init__(
        self,
        coordinator: Coordinator,
        load_model: Callable[[], TrainableModel],
        optimizer: schema.Optimizer,
        learner: schema.LearnerSettings,
        unsharded: TrainableModel,
    ) -> None:
        """`load_model` gives a model that is not yet on its device."""
        self._coordinator = coordinator
        build = functools.partial(_build_shard, load_model, optimizer, learner)
        self._local = coordinator.build_on_all_ranks(build, lambda: build(unsharded))

    @property
    def version(self) -> int:
        return self._local.version

    def forward_backward(self, groups: Groups, loss: LossConfig) -> dict[str, float]:
        return self._on_all_ranks("forward_backward", groups, loss)

    def optim_step(self, progress: float) -> dict[str, float]:
        return self._on_all_ranks("optim_step", progress)

    def staleness_metrics(self) -> dict[str, float | None]:
        return self._on_all_ranks("staleness_metrics")

    def logprobs(self, groups: Groups, temperature: float, reference: bool = False) -> Logprobs:
        return self._on_all_ranks("logprobs", groups, temperature, reference)

    def plain_logprobs(self, groups: Groups, tensors: Mapping[str, Tensor] | None) -> Logprobs:
        return self._on_all_ranks("plain_logprobs", groups, tensors)

    def update_reference(self) -> None:
        self._on_all_ranks("update_reference")

    def weights(self, copy: bool = False) -> Weights:
        return self._local.weights(copy)

    def save(self, folder: Path, state_file: Path, lagged: Sequence[Weights]) -> None:
        self._local.write(folder, state_file, lagged, self._on_all_ranks("gather_state"))

    def load(self, state_file: Path, version: int, lagged: Sequence[int]) -> list[Weights]:
        return self._on_all_ranks("load", state_file.absolute(), version, lagged)

    def describe(self) -> list[str]:
        return self._local.describe()

    def _on_all_ranks(self, method: str, *arguments: Any) -> Any:
        return self._coordinator.call_on_all_ranks(self._local, method, arguments)


def _build_shard(
    load_model: Callable[[], TrainableModel],
    optimizer: schema.Optimizer,
    learner: schema.LearnerSettings,
    unsharded: TrainableModel | None = None,
) -> TorchBackend:
    model = load_model()
    if unsharded is not None:
        model.image_encoder = unsharded.image_encoder
    if model.placement.device.type == "cuda":
        torch.cuda.set_device(model.placement.device)
    with memory_for("loading"), torch.no_grad():
        shards = Fsdp(model.model, model.placement)
        shards.run(model.probe)
    return TorchBackend(model, optimizer, learner, shards, unsharded)
