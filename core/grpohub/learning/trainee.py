"""A policy with its optimiser and its reference: all that learning does to the weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from grpohub.algorithm.diagnostics import Staleness
from grpohub.algorithm.objective import Objective
from grpohub.api.errors import UsageError
from grpohub.learning.learner import Learner
from grpohub.learning.optimizer import Optimizer
from grpohub.learning.reader import Groups, Reader
from grpohub.learning.shards import Shards
from grpohub.policy.layers import recompute_layers
from grpohub.policy.memory import memory_for
from grpohub.policy.policy import Policy
from grpohub.policy.precision import compute_dtypes, copy_to_host

Logprobs = list[list[list[float]]]


@dataclass(frozen=True)
class Regimen:
    """How a policy learns."""

    optimizer: Mapping[str, Any]
    """The options of `Optimizer`."""
    muon: bool
    token_budget: int
    prefix_tree: bool
    activation_checkpointing: bool


class Trainee:
    """With several ranks each has one, and all of them get the same calls."""

    def __init__(
        self,
        policy: Policy,
        regimen: Regimen,
        shards: Shards | None = None,
        unsharded: Policy | None = None,
    ) -> None:
        """Under FSDP, rank 0 also keeps `unsharded` up to date, for checkpoints and weight sync."""
        self._policy = policy
        self._regimen = regimen
        self._shards = shards or Shards()
        self._unsharded = unsharded
        self._parameters = policy.trainable
        if regimen.muon and not policy.matrices:
            raise UsageError(
                "Muon would train nothing: it takes matrices other than the embeddings and the "
                "head, and none of those trains. Use optimizer.name = adamw, or other lora.targets."
            )
        if regimen.activation_checkpointing:
            recompute_layers(policy.model)
        matrices = policy.matrices if regimen.muon else ()
        self._optimizer = Optimizer(
            self._parameters.values(), matrices, shards=self._shards, **regimen.optimizer
        )
        self._reference: dict[str, Tensor] = {}
        """This rank's part of what the KL penalty measures from."""

    def aim(
        self,
        objective: Objective,
        temperature: float,
        average: str = "token",
        clip: tuple[float, float] | None = None,
    ) -> None:
        """Say what `backward` minimises. `staleness` measures against the range `clip`."""
        reader = self._reader(temperature, self._regimen.prefix_tree)
        self._learner, self._staleness = (
            Learner(reader, objective, average),
            clip and Staleness(*clip),
        )

    def backward(self, groups: Groups) -> dict[str, float]:
        with memory_for("learning"):
            return self._learner.backward(groups, self._staleness)

    def staleness(self) -> dict[str, float | None]:
        """Of all tokens since the last call."""
        assert self._staleness is not None
        return self._staleness.metrics(self._shards.gather(self._staleness.take()))

    def logprobs(self, groups: Groups, of_reference: bool = False) -> Logprobs:
        with memory_for("learning"), self._substituted(self._reference if of_reference else None):
            return self._learner.reader.logprobs(groups)

    def plain_logprobs(self, groups: Groups, tensors: Mapping[str, Tensor] | None) -> Logprobs:
        """At temperature 1, and under these whole tensors if they are given."""
        parts = tensors and {
            name: self._shards.like(parameter, tensors[name])
            for name, parameter in self._parameters.items()
        }
        with memory_for("learning"), self._substituted(parts):
            return self._reader(1.0, prefix_tree=False).logprobs(groups)

    def step(self, done: float) -> tuple[dict[str, float], int]:
        """Apply the gradient. Returns its metrics, and how many updates have been made."""
        with memory_for("updating"):
            metrics = {"lr": self._optimizer.lr(done), "grad_norm": self._optimizer.step(done)}
            if self._shards.is_sharded:
                self._update_unsharded()
        return metrics, self._optimizer.updates

    def fast_paths(self) -> list[str]:
        network = self._policy.network
        uses_tree = self._regimen.prefix_tree and not network.no_tree
        tree = ["prefix tree", *network.kernels.names("varlen_attention")] if uses_tree else []
        return [*tree, *network.kernels.names("rms_norm", "fuse_rotary", "swiglu", "log_softmax")]

    def keep_reference(self) -> None:
        parts = {name: self._shards.local(p.detach()) for name, p in self._parameters.items()}
        dtypes = compute_dtypes(self._policy.model, self._policy.placement.dtype)
        self._reference.clear()
        self._reference = copy_to_host(parts, dtypes)

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint needs besides the weights, the same for any number of ranks.

        Only rank 0 gets them. Those on the CPU are not copies, so save them before the next step.
        """
        is_first_rank = self._shards.number == 0
        return {key: tensor.cpu() for key, tensor in self._whole_state() if is_first_rank}

    def restore(self, file: Path, updates: int) -> None:
        """Take back what `tensors` gave. Raises `KeyError` if it is of other parameters."""
        with safetensors.safe_open(file, "pt") as saved:
            for key in saved.keys():  # noqa: SIM118
                if key.startswith("optimizer/"):
                    name, _, field = key.removeprefix("optimizer/").rpartition("/")
                    value = saved.get_tensor(key).clone()
                    self._optimizer.restore(self._parameters[name], field, value)
            for name, part in self._reference.items():
                value = saved.get_tensor(f"reference/{name}")
                part.copy_(self._shards.local(self._shards.like(self._parameters[name], value)))
        self._optimizer.updates = updates

    def _reader(self, temperature: float, prefix_tree: bool) -> Reader:
        budget = self._regimen.token_budget
        return Reader(self._policy.network, temperature, budget, prefix_tree, self._shards)

    def _whole_state(self) -> Iterator[tuple[str, Tensor]]:
        for key, value in self._optimizer.tensors(self._parameters).items():
            yield f"optimizer/{key}", self._shards.whole(value)
        for name, part in self._reference.items():
            yield f"reference/{name}", self._shards.whole_from_part(self._parameters[name], part)

    def _update_unsharded(self) -> None:
        """Gather one tensor at a time, straight into its place."""
        targets = {} if self._unsharded is None else self._unsharded.trainable
        for name, parameter in self._parameters.items():
            whole = self._shards.whole(parameter.detach())
            if targets:
                targets[name].detach().copy_(whole)

    @contextmanager
    def _substituted(self, tensors: Mapping[str, Tensor] | None) -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in (tensors or {}).items():
                stack.enter_context(self._shards.substituted(self._parameters[name], value))
            yield
