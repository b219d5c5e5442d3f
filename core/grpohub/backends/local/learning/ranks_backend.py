"""The training backend on several ranks, which each hold the model or a shard of it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from grpohub.backends.distributed import Coordinator, OnRanks
from grpohub.backends.local.learning.placing import place_on_ranks
from grpohub.backends.local.learning.torch_backend import TorchBackend
from grpohub.backends.protocol import Groups, Logprobs, LossConfig
from grpohub.config import schema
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
        samples_locally: bool,
    ) -> None:
        model = load_model()
        shards = place_on_ranks(model, fsdp)
        unsharded = None
        if fsdp and (samples_locally or shards.number == 0):
            unsharded = load_model()
            unsharded.image_encoder = model.image_encoder
            if samples_locally:
                unsharded.place()
        super().__init__(model, optimizer, learner, shards, unsharded)
        self.sampled_model = unsharded or model
        self._kept: dict[int, Weights] = {}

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
    """A `TrainingBackend` on rank 0 that repeats each call on every rank's `RankTrainer`."""

    def __init__(
        self, coordinator: Coordinator, trainers: OnRanks[RankTrainer], fsdp: bool
    ) -> None:
        self._call = coordinator.call
        self.trainers = trainers
        self._local = trainers.local
        self._fsdp = fsdp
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
        return self._call(RankTrainer.plain_logprobs, self.trainers, groups, tensors)

    def update_reference(self) -> None:
        self._call(RankTrainer.update_reference, self.trainers)

    def weights(self, copy: bool = False) -> Weights:
        if not copy:
            return self._local.weights()
        return self._held(self._call(RankTrainer.keep_weights, self.trainers, list(self._copies)))

    def save(self, folder: Path, state_file: Path, lagged: Sequence[Weights]) -> None:
        if not self._fsdp:
            # Rank 0 has everything, so the run is saved even after another rank has died.
            self._local.save(folder, state_file, lagged)
            return
        state = self._call(RankTrainer.gather_state, self.trainers)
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

    def _held(self, kept: Weights) -> Weights:
        held = Weights(kept.version, kept.tensors)
        self._copies[held.version] = held
        return held
