"""The training loop."""

import time
from collections.abc import Mapping
from typing import Any, Protocol

from grpohub.runs import checkpoints
from grpohub.runs.folder import RunFolder
from grpohub.training.measures import Evaluation, Metrics, evaluation_metrics
from grpohub.training.progress import Progress
from grpohub.training.results import Result
from grpohub.training.setup import Setup
from grpohub.training.sources import checkpoint_state


class Method(Protocol):
    """A way to learn: GRPO, or imitation. Building one checks all that needs no model."""

    command: str
    filled: Mapping[str, Any]
    """The run-wide settings that it has resolved."""
    own: Mapping[str, Mapping[str, Any]]
    """And those of single environments, by label."""

    def prepare(self, setup: Setup) -> None:
        """Build what needs the model."""

    def step(self, step: int, folder: RunFolder) -> Metrics:
        """Learn from one batch."""


def run(setup: Setup, method: Method, folder: RunFolder, progress: Progress) -> Result:
    """Train for all steps, with evaluations and checkpoints."""
    settings, policy = setup.settings, setup.actor.policy
    history: list[Metrics] = []
    evaluations: list[Evaluation] = []
    for step in range(0 if settings.eval.every else 1, settings.steps + 1):
        last = step == settings.steps
        metrics: Metrics = {"step": step} | (_step(setup, method, step, folder) if step else {})
        if step and (last or _due(step, settings.checkpoint.every)):
            state = checkpoint_state(step, policy.source, settings.lora)
            saved = checkpoints.save(folder.path, state, policy.save, settings.checkpoint.keep)
        if settings.eval.every and (last or _due(step, settings.eval.every)):
            evaluations[1:] = [setup.evaluate()]  # the first and the latest
            metrics |= evaluation_metrics(evaluations[-1])
        folder.add_metrics(metrics)
        progress.step(metrics)
        history.append(metrics)
    before, after = evaluations or (None, None)
    return Result(folder.path, saved, before, after, history)


def _step(setup: Setup, method: Method, step: int, folder: RunFolder) -> Metrics:
    began = time.perf_counter()
    metrics = method.step(step, folder)
    setup.actor.hand_over()
    return metrics | {"time/step": time.perf_counter() - began}


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
