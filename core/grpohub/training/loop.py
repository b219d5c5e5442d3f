"""The training loop."""

import time
from typing import Protocol

from grpohub.runs import checkpoints
from grpohub.runs.folder import RunFolder
from grpohub.training import measures
from grpohub.training.measures import Evaluation, Metrics
from grpohub.training.progress import Progress
from grpohub.training.results import Result
from grpohub.training.setup import Setup
from grpohub.training.sources import checkpoint_state


class Method(Protocol):
    """A way to get a gradient: GRPO, or imitation."""

    def backward(self, setup: Setup, step: int, folder: RunFolder) -> Metrics:
        """Leave this step's gradient on the weights."""
        ...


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
            groups = setup.arena.play(setup.held_out, settings.eval.draws, setup.eval_player)
            evaluations[1:] = [measures.summarise(groups)]  # the first and the latest
            metrics |= measures.evaluation_metrics(evaluations[-1])
        folder.add_metrics(metrics)
        progress.step(metrics)
        history.append(metrics)
    before, after = evaluations or (None, None)
    return Result(folder.path, saved, before, after, history)


def _step(setup: Setup, method: Method, step: int, folder: RunFolder) -> Metrics:
    began = time.perf_counter()
    metrics = method.backward(setup, step, folder) | {"lr": setup.optimizer.lr}
    metrics["grad_norm"] = setup.optimizer.step()
    setup.actor.policy.version = setup.optimizer.updates
    setup.actor.hand_over()
    return metrics | {"time/step": time.perf_counter() - began}


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
