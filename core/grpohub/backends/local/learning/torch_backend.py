"""The training backend on one device. Under torchrun, each rank runs one."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from grpohub.algorithm.diagnostics import Staleness
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.learning.optimizer import Optimizer
from grpohub.backends.local.learning.shards import Shards
from grpohub.backends.local.settings import token_budget
from grpohub.backends.protocol import Groups, Logprobs, LossConfig
from grpohub.config import schema
from grpohub.errors import UsageError
from grpohub.model import kernel_catalog
from grpohub.model.kernel_catalog import CHAIN_KERNELS, LAYER_KERNELS, Kernels
from grpohub.model.layers import recompute_layers
from grpohub.model.memory import memory_for
from grpohub.model.precision import compute_dtypes, copy_to_host
from grpohub.model.tensor_files import LazyTensors, map_tensors, merged, prefixed, write_tensors
from grpohub.model.trainable import TrainableModel
from grpohub.runs.checkpoints import short_name
from grpohub.types.sampling import Weights


class TorchBackend:
    """A `TrainingBackend`. With several ranks, all of them must get the same calls.

    Under FSDP that includes each lookup in the tensors that it gives, which gathers one.
    """

    def __init__(
        self,
        model: TrainableModel,
        optimizer: schema.Optimizer,
        learner: schema.LearnerSettings,
        shards: Shards | None = None,
    ) -> None:
        self._model = model
        self._learner = learner
        self._shards = shards or Shards()
        self._parameters = model.trainable
        matrices = model.matrices if optimizer.name == "muon" else []
        if optimizer.name == "muon" and not matrices:
            raise UsageError(
                "Muon would train nothing: it takes matrices other than the embeddings and the "
                "head, and none of those trains. Use optimizer.name = adamw, or other lora.targets."
            )
        # A run whose memory could not be planned still has `auto` here.
        if learner.activation_checkpointing is True:
            recompute_layers(model.model)
        self._optimizer = Optimizer(optimizer, self._parameters.values(), matrices, self._shards)
        self._runner = functools.cache(self._new_runner)
        self._staleness: Staleness | None = None
        self._reference: dict[str, Tensor] = {}
        """This rank's shard of the KL reference."""
        if kernel_catalog.offered_kernels(model.placement) != Kernels():
            with memory_for("loading"):
                self._runner(1.0, learner.prefix_tree).warm_up()
            model.model.zero_grad()

    @property
    def version(self) -> int:
        return self._optimizer.updates

    def forward_backward(self, groups: Groups, loss: LossConfig) -> dict[str, float]:
        if self._staleness is None and loss.clip_range is not None:
            self._staleness = Staleness(*loss.clip_range)
        runner = self._runner(loss.temperature, self._learner.prefix_tree)
        accumulator = GradientAccumulator(runner, loss.objective, loss.average)
        with memory_for("learning"):
            return accumulator.backward(groups, self._staleness)

    def optim_step(self, progress: float) -> dict[str, float]:
        learning_rate = self._optimizer.lr(progress)
        with memory_for("updating"):
            grad_norm = self._optimizer.step(progress)
        self._model.version = self.version
        return {"lr": learning_rate, "grad_norm": grad_norm}

    def staleness_metrics(self) -> dict[str, float | None]:
        assert self._staleness is not None
        return self._staleness.metrics(self._shards.gather(self._staleness.take()))

    def logprobs(self, groups: Groups, temperature: float, reference: bool = False) -> Logprobs:
        with memory_for("learning"), self._substituted(self._reference if reference else {}):
            return self._runner(temperature, self._learner.prefix_tree).logprobs(groups)

    def plain_logprobs(self, groups: Groups, tensors: Mapping[str, Tensor] | None) -> Logprobs:
        """The `PlainLogprobs` of this model."""
        parts = {name: self._shards.part(tensor) for name, tensor in (tensors or {}).items()}
        with memory_for("learning"), self._substituted(parts):
            return self._runner(1.0, False).logprobs(groups)

    def update_reference(self) -> None:
        # The old reference is freed first, so that there are never two.
        self._reference.clear()
        self._reference = self._copy_of_parts()

    def weights(self, copy: bool = False) -> Weights:
        if copy:
            return Weights(self.version, self._whole(self._copy_of_parts()))
        return Weights(self.version, self._whole(self._parts()))

    def save(self, folder: Path, state_file: Path, lagged: Sequence[Weights]) -> None:
        self.write(folder, state_file, lagged, self.state())

    def state(self) -> LazyTensors:
        """The optimizer's state and the KL reference, the same for any number of ranks."""
        optimizer = prefixed("optimizer/", self._optimizer.tensors(self._parameters))
        reference = prefixed("reference/", self._whole(self._reference))
        return LazyTensors(merged(optimizer, reference), self.state_tensor)

    def state_tensor(self, key: str) -> Tensor:
        kind, _, name = key.partition("/")
        if kind == "reference":
            return self._shards.whole_from_part(self._parameters[name], self._reference[name])
        name, _, field = name.rpartition("/")
        return self._shards.whole(self._optimizer.state(self._parameters[name], field))

    def write(
        self, folder: Path, state_file: Path, lagged: Sequence[Weights], state: LazyTensors
    ) -> None:
        """The part of `save` that only rank 0 does."""
        self._model.save(folder)
        versions = (prefixed(f"lag-{weights.version}/", weights.tensors) for weights in lagged)
        write_tensors(state_file, merged(state, *versions))

    def load(self, state_file: Path, version: int, lagged: Sequence[int]) -> list[Weights]:
        """Restore all but the model's own weights, which were loaded as from any model's folder."""
        try:
            saved = map_tensors(state_file)
            self._restore_state(saved)
            history = [self._read_lagged(saved, old) for old in lagged]
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise UsageError(
                f"{state_file} is missing or damaged ({error}), so the run cannot continue "
                "exactly. To start a new one from its weights: "
                f"--model {short_name(state_file.parent)}"
            ) from error
        self._optimizer.updates = version
        self._model.version = version
        return history

    def describe(self) -> list[str]:
        network = self._model.network
        names = network.kernels.names(*LAYER_KERNELS, "log_softmax")
        if self._learner.prefix_tree and not network.no_tree:
            names = ["prefix tree", *network.kernels.names(*CHAIN_KERNELS), *names]
        return [f"Trainer fast paths: {', '.join(names) or 'none'}."]

    def _new_runner(self, temperature: float, prefix_tree: bool) -> LogprobRunner:
        budget = token_budget(self._learner, self._model.placement.is_cpu)
        return LogprobRunner(self._model.network, temperature, budget, prefix_tree, self._shards)

    def _restore_state(self, saved: Mapping[str, Tensor]) -> None:
        for key in saved:
            if key.startswith("optimizer/"):
                name, _, field = key.removeprefix("optimizer/").rpartition("/")
                self._optimizer.restore(self._parameters[name], field, saved[key])
        if not any(key.startswith("reference/") for key in saved):
            # The run had no KL penalty so far, so the weights that it loaded stay the reference.
            return
        for name, part in self._reference.items():
            part.copy_(self._shards.part(saved[f"reference/{name}"]))

    def _read_lagged(self, saved: Mapping[str, Tensor], version: int) -> Weights:
        parts = {
            name: self._shards.part(saved[f"lag-{version}/{name}"]).clone()
            for name in self._parameters
        }
        return Weights(version, self._whole(parts))

    def _parts(self) -> dict[str, Tensor]:
        """This rank's part of each trainable weight."""
        return {name: self._shards.local(p.detach()) for name, p in self._parameters.items()}

    def _copy_of_parts(self) -> dict[str, Tensor]:
        dtypes = compute_dtypes(self._model.model, self._model.placement.dtype)
        return copy_to_host(self._parts(), dtypes)

    def _whole(self, parts: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The whole tensors, of which each rank has such parts."""
        if not self._shards.is_sharded:
            return parts
        parameters = self._parameters
        like = {
            name: torch.empty(parameters[name].shape, dtype=part.dtype, device="meta")
            for name, part in parts.items()
        }
        whole = self._shards.whole_from_part
        return LazyTensors(like, lambda name: whole(parameters[name], parts[name]))

    @contextmanager
    def _substituted(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in tensors.items():
                stack.enter_context(self._shards.substituted(self._parameters[name], value))
            yield
