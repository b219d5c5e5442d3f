"""The training loop."""

import time
from collections.abc import Sequence

from grpohub.learning.batches import Sample
from grpohub.rollout.arena import Group
from grpohub.runs import checkpoints
from grpohub.runs.folder import RunFolder
from grpohub.training import measures
from grpohub.training.measures import Evaluation, Metrics
from grpohub.training.progress import Progress
from grpohub.training.results import Result
from grpohub.training.setup import Setup
from grpohub.training.sources import checkpoint_state


def run(setup: Setup, folder: RunFolder, progress: Progress) -> Result:
    """Train for all steps, with evaluations and checkpoints."""
    settings = setup.settings
    history: list[Metrics] = []
    evaluations: list[Evaluation] = []
    for step in range(0 if settings.eval.every else 1, settings.steps + 1):
        last = step == settings.steps
        metrics: Metrics = {"step": step} | (train_step(setup, step, folder) if step else {})
        if step and (last or _due(step, settings.checkpoint.every)):
            state = checkpoint_state(step, setup.actor.policy.source, settings.lora)
            saved = checkpoints.save(
                folder.path, state, setup.actor.policy.save, settings.checkpoint.keep
            )
        if settings.eval.every and (last or _due(step, settings.eval.every)):
            groups = setup.arena.play(setup.held_out, settings.eval.draws, setup.eval_player)
            evaluations[1:] = [measures.summarise(groups)]
            metrics |= measures.evaluation_metrics(evaluations[-1])
        folder.add_metrics(metrics)
        progress.step(metrics)
        history.append(metrics)
    before, after = evaluations or (None, None)
    return Result(folder.path, saved, before, after, history)


def train_step(setup: Setup, step: int, folder: RunFolder) -> Metrics:
    """Sample, score, learn, and hand the new weights to the sampler."""
    batch, began = setup.settings.batch, time.perf_counter()
    draws = [setup.order.draw(n) for n in range((step - 1) * batch.prompts, step * batch.prompts)]
    groups = setup.arena.play(draws, batch.group_size, setup.player)
    setup.actor.sampler.release()
    sampled = time.perf_counter()

    advantages = [_advantages(setup, group) for group in groups]
    folder.add_episodes(
        step,
        setup.label,
        (
            (number, episode, advantage)
            for number, group in enumerate(groups)
            for episode, advantage in zip(group.episodes, advantages[number], strict=True)
        ),
    )
    setup.watch.check_scored(groups)
    learned = _learn(setup, groups, advantages)
    setup.actor.hand_over()

    ended = time.perf_counter()
    times = {
        "time/step": ended - began,
        "time/rollout": sampled - began,
        "time/update": ended - sampled,
    }
    return measures.rollout_metrics(groups) | learned | times


def _advantages(setup: Setup, group: Group) -> list[float | None]:
    """Unscored episodes get none, and are no part of the others' baseline."""
    scored = [episode for episode in group.episodes if episode.reward is not None]
    rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
    values = iter(setup.advantage(rewards, scored).tolist() if scored else ())
    return [None if episode.reward is None else next(values) for episode in group.episodes]


def _learn(
    setup: Setup, groups: Sequence[Group], advantages: Sequence[list[float | None]]
) -> Metrics:
    samples = [
        [Sample(b, a) for b, a in zip(group.branches, values, strict=True) if b and a is not None]
        for group, values in zip(groups, advantages, strict=True)
    ]
    kept = [group for group in samples if any(sample.advantage for sample in group)]
    metrics: Metrics = {"staleness/kl": None, **setup.learner.backward(kept)}
    if not kept and (spare := next((sample for group in samples for sample in group), None)):
        metrics["staleness/kl"] = setup.learner.staleness(spare)
    setup.watch.check_gap(metrics["staleness/kl"])
    metrics |= {"groups/dropped": len(groups) - len(kept), "lr": setup.optimizer.lr}
    metrics["grad_norm"] = setup.optimizer.step()
    setup.actor.policy.version = setup.optimizer.updates
    return metrics


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
