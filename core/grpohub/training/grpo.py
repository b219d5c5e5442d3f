"""A step of GRPO: sample groups, score them, and learn from their advantages."""

import time
from collections.abc import Sequence

from grpohub.api.errors import UsageError
from grpohub.api.tokens import Sample
from grpohub.rollout.arena import Group
from grpohub.runs.folder import RunFolder
from grpohub.settings.plan import Plan
from grpohub.training.measures import Metrics, rollout_metrics
from grpohub.training.parts import build_algorithm, training_order
from grpohub.training.setup import Setup
from grpohub.training.watch import Watch


class Grpo:
    command = "train"

    def __init__(self, plan: Plan) -> None:
        if plan.settings.sft.data is not None:
            raise UsageError("the setting sft.data is for `grpohub sft`; remove it to train.")
        self.order, self.temperature = training_order(plan), plan.settings.sampling.temperature
        self._advantage, self.loss, self.filled = build_algorithm(plan)
        self._watch = Watch(plan.settings)

    def backward(self, setup: Setup, step: int, folder: RunFolder) -> Metrics:
        batch, began = setup.settings.batch, time.perf_counter()
        groups = setup.arena.play(
            self.order.batch(step, batch.prompts), batch.group_size, setup.player
        )
        setup.actor.sampler.release()
        measured = rollout_metrics(groups) | {"time/rollout": time.perf_counter() - began}
        advantages = [self._advantages(group) for group in groups]
        folder.add_episodes(step, setup.label, [group.episodes for group in groups], advantages)
        self._watch.check_scored(groups)
        self._watch.check_tracked(measured)
        return measured | self._learn(setup, groups, advantages)

    def _advantages(self, group: Group) -> list[float | None]:
        """Unscored episodes get none, and are no part of the others' baseline."""
        scored = [episode for episode in group.episodes if episode.reward is not None]
        rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
        values = iter(self._advantage(rewards, scored).tolist() if scored else ())
        return [None if episode.reward is None else next(values) for episode in group.episodes]

    def _learn(
        self, setup: Setup, groups: Sequence[Group], advantages: Sequence[list[float | None]]
    ) -> Metrics:
        samples = [
            [
                Sample(b, a)
                for b, a in zip(group.branches, values, strict=True)
                if b and a is not None
            ]
            for group, values in zip(groups, advantages, strict=True)
        ]
        kept = [group for group in samples if any(sample.advantage for sample in group)]
        self._watch.check_signal(groups, len(kept), setup.optimizer.updates)
        metrics: Metrics = {"staleness/kl": None, **setup.learner.backward(kept)}
        if not kept and (spare := next((sample for group in samples for sample in group), None)):
            metrics["staleness/kl"] = setup.learner.staleness(spare)
        self._watch.check_gap(metrics["staleness/kl"])
        return metrics | {"groups/dropped": len(groups) - len(kept)}
