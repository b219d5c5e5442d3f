"""The training backend on several ranks, which each hold the model or a shard of it."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from grpohub.backends.distributed import Coordinator, OnRanks
from grpohub.backends.local.learning.placing import place_on_ranks
from grpohub.backends.local.learning.torch_backend import TorchBackend
from grpohub.backends.protocol import Groups, Logprobs, LossConfig
from grpohub.config import schema
from grpohub.model.tensor_files import LazyTensors
from grpohub.model.trainable import TrainableModel
from grpohub.types.sampling import Weights

LoadModel = Callable[[], TrainableModel]
"""Gives the same model on any rank, not yet on its device."""


class RankTrainer(TorchBackend):
    """One rank's backend, which also keeps the older versions that rollouts may still need."""

    def __init__(
        self,
        load_model: LoadModel,
        optimizer: schema.Optimizer,
        learner: schema.LearnerSettings,
        fsdp: bool,
    ) -> None:
        self.model = model = load_model()
        # FSDP's hooks cannot be copied, so what the sampler's copies are made from comes first.
        self._unsharded = model.frozen_copy(self.whole_parameter) if fsdp else None
        super().__init__(model, optimizer, learner, place_on_ranks(model, fsdp))
        self._kept: dict[int, Weights] = {}

    def model_for_sampler(self) -> TrainableModel:
        """The model itself, or under FSDP a whole copy, which is gathered one tensor at a time."""
        if self._unsharded is None:
            return self.model
        whole = self._unsharded.frozen_copy(self.whole_parameter)
        whole.place()
        whole.version = self.version
        return whole

    def whole_parameter(self, name: str) -> Tensor:
        return self._shards.whole(self.model.model.get_parameter(name).detach())

    def kept_tensor(self, version: int, name: str) -> Tensor:
        return self._kept[version].tensors[name]

    def kept_logprobs(self, groups: Groups, version: int) -> Logprobs:
        return self.plain_logprobs(groups, self._kept[version].tensors)

    def keep_weights(self, in_use: Sequence[int]) -> Weights:
        """Copy the current version, and free the older ones that are not in use."""
        self._kept = {version: self._kept[version] for version in in_use}
        self._kept[self.version] = self.weights(copy=True)
        return self._kept[self.version]

    def weights_of(self, version: int) -> Weights:
        return self._kept.get(version) or self.weights()

    def load(self, state_file: Path, version: int, lagged: Sequence[int]) -> list[Weights]:
        history = super().load(state_file, version, lagged)
        self._kept = {weights.version: weights for weights in history}
        return history


class RanksBackend:
    """A `TrainingBackend` on rank 0 that repeats each call on every rank's `RankTrainer`.

    Under FSDP, each lookup of a tensor is such a call. So if a write fails between two of them, no
    rank is left waiting.
    """

    def __init__(
        self, coordinator: Coordinator, trainers: OnRanks[RankTrainer], fsdp: bool
    ) -> None:
        self._call = coordinator.call
        self.trainers = trainers
        self._local = trainers.local
        self._fsdp = fsdp
        if fsdp:
            self._local.model.gather = self._on_ranks(RankTrainer.whole_parameter)
        self._copies = weakref.WeakValueDictionary[int, Weights]()
        """The ranks keep a version for as long as the run holds what `weights` gave for it."""

    @property
    def version(self) -> int:
        return self._local.version

    def forward_backward(self, groups: Groups, loss: LossConfig) -> dict[str, float]:
        return self._call(RankTrainer.forward_backward, self.trainers, groups, loss)

    def optim_step(self, progress: float) -> dict[str, float]:
        return self._call(RankTrainer.optim_step, self.trainers, progress)

    def staleness_metrics(self) -> dict[str, float | None]:
        return self._call(RankTrainer.staleness_metrics, self.trainers)

    def logprobs(self, groups: Groups, temperature: float, reference: bool = False) -> Logprobs:
        return self._call(RankTrainer.logprobs, self.trainers, groups, temperature, reference)

    def plain_logprobs(self, groups: Groups, tensors: Mapping[str, Tensor] | None) -> Logprobs:
        for version, held in self._copies.items():
            if held.tensors is tensors:
                return self._call(RankTrainer.kept_logprobs, self.trainers, groups, version)
        # A tensor on a GPU would be unpickled onto rank 0's.
        on_host = {name: tensor.cpu() for name, tensor in (tensors or {}).items()}
        return self._call(RankTrainer.plain_logprobs, self.trainers, groups, on_host)

    def update_reference(self) -> None:
        self._call(RankTrainer.update_reference, self.trainers)

    def weights(self, copy: bool = False) -> Weights:
        if not copy:
            return self._local.model.weights()
        return self._held(self._call(RankTrainer.keep_weights, self.trainers, list(self._copies)))

    def save(self, folder: Path, state_file: Path, lagged: Sequence[Weights]) -> None:
        if not self._fsdp:
            # Rank 0 has everything, so the run is saved even after another rank has died.
            self._local.save(folder, state_file, lagged)
            return
        state = LazyTensors(self._local.state(), self._on_ranks(RankTrainer.state_tensor))
        self._local.write(folder, state_file, lagged, state)

    def load(self, state_file: Path, version: int, lagged: Sequence[int]) -> list[Weights]:
        self._copies.clear()
        history = self._call(
            RankTrainer.load, self.trainers, state_file.absolute(), version, lagged
        )
        return list(map(self._held, history))

    def describe(self) -> list[str]:
        layout = (
            "FSDP2 shards the model over the ranks" if self._fsdp else "Each rank has the model"
        )
        return [*self._local.describe(), f"{layout}, and each trains on its share of the groups."]

    def _on_ranks(self, gather: Callable[..., Tensor], *arguments: Any) -> Callable[[str], Tensor]:
        return functools.partial(self._call, gather, self.trainers, *arguments)

    def _held(self, kept: Weights) -> Weights:
        tensors = kept.tensors
        if self._fsdp:
            tensors = LazyTensors(tensors, self._on_ranks(RankTrainer.kept_tensor, kept.version))
        held = Weights(kept.version, tensors)
        self._copies[held.version] = held
        return held
