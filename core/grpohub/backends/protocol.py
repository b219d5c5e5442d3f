"""What a backend gives a run: above all, a `TrainingBackend`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from grpohub.types.model_source import Source
from grpohub.types.sampling import Weights
from grpohub.types.tokens import Sample

if TYPE_CHECKING:
    from torch import Tensor

    from grpohub.algorithm.objective import Objective
    from grpohub.rollout.model_policies import PolicyFactory

Groups = Sequence[Sequence[Sample]]
"""The samples of a group share their prompt, which is computed once."""
Logprobs = list[list[list[float]]]
"""A log-prob for each sampled token of each sample of each group."""
PlainLogprobs = Callable[[Groups, Mapping[str, "Tensor"] | None], Logprobs]
"""Log-probs from padded batches at temperature 1, under other trainable tensors if any are given.

An inference server is checked against them.
"""
TeacherLoader = Callable[[str, Source, int], Callable[[Groups], Logprobs]]
"""From a teacher's name and source, and the longest episode or 0, to its log-prob function."""


@dataclass(frozen=True)
class LossConfig:
    """What `forward_backward` minimises."""

    objective: Objective
    temperature: float = 1.0
    average: str = "token"
    """The setting `algorithm.average`."""
    clip_range: tuple[float, float] | None = None
    """The range that `staleness_metrics` counts ratios against. Without it, they are off."""


class TrainingBackend(Protocol):
    """Holds the model's weights, its optimizer and its KL reference, and computes gradients."""

    @property
    def version(self) -> int:
        """The number of optimizer steps that have changed the weights."""

    def forward_backward(self, groups: Groups, loss: LossConfig) -> dict[str, float]:
        """Accumulate the loss's gradient, and return its metrics."""

    def optim_step(self, progress: float) -> dict[str, float]:
        """Apply the gradient when this share of the run is done, and return its metrics."""

    def staleness_metrics(self) -> dict[str, float | None]:
        """How far off-policy the tokens were that it has trained on since the last call."""

    def logprobs(self, groups: Groups, temperature: float, reference: bool = False) -> Logprobs:
        """The sampled tokens' log-probs under the current weights, or under the KL reference."""

    def update_reference(self) -> None:
        """Make the current weights the KL reference."""

    def weights(self, copy: bool = False) -> Weights:
        """The trainable weights, for a sampler. Only a copy outlasts the next optimizer step."""

    def save(self, folder: Path, state_file: Path, lagged: Sequence[Weights]) -> None:
        """Write the model to the folder, and all other tensors that a resume needs to the file."""

    def load(self, state_file: Path, version: int, lagged: Sequence[int]) -> list[Weights]:
        """Restore what `save` wrote to the file, and return the weights of the lagged versions."""

    def describe(self) -> list[str]:
        """Lines for the start of the log."""


@dataclass(frozen=True)
class ModelParts:
    """All that a training run needs of its model, wherever the weights are."""

    backend: TrainingBackend
    policies: PolicyFactory
    """It holds the sampler."""
    load_teacher: TeacherLoader
    hardware: Mapping[str, str | int]
    """What the run's folder records of the device."""
    defaults: Mapping[str, Any]
    """The settings that depend on the device, by dotted key."""
