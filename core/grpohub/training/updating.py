"""From a batch of samples to one or more updates."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from grpohub.algorithm.diagnostics import Staleness
from grpohub.algorithm.objective import CORRECTIONS, Loss, Objective
from grpohub.api.tokens import Sample
from grpohub.learning.learner import Learner
from grpohub.learning.reader import Groups
from grpohub.training.measures import Metrics, means
from grpohub.training.setup import Setup


class Updater:
    """`check_gap` sees `staleness/kl` before the first update, and may stop the run."""

    def __init__(self, setup: Setup, loss: Loss, check_gap: Callable[[float], None]) -> None:
        self._setup, self._check_gap, self._policy = setup, check_gap, setup.actor.policy
        settings, algorithm = setup.settings, setup.settings.algorithm
        bounds: dict[str, Any] = {
            "low": algorithm.correction_low,
            "high": algorithm.correction_high,
        }
        weigh = CORRECTIONS.get(algorithm.correction)
        correction = weigh and functools.partial(weigh, **bounds)
        objective = Objective(loss, correction, settings.kl.weight, algorithm.entropy_bonus)
        reader = setup.reader(self._policy.network, settings.sampling.temperature)
        self._learner = Learner(reader, objective, algorithm.average)
        self._setup.actor.reference = self._policy.weights().kept() if settings.kl.weight else None

    def learn(self, step: int, groups: Groups, spare: Sample | None) -> Metrics:
        """With nothing to learn from, `spare` still shows whether the sampler is in step."""
        settings, rows = self._setup.settings, list[Metrics]()
        ppo = settings.losses.get("ppo", {})
        staleness = Staleness(ppo.get("low", 0.2), ppo.get("high", 0.2))
        for minibatch in self._minibatches(self._with_logprobs(groups)):
            metrics: Metrics = self._learner.backward(minibatch, staleness)
            if not rows:
                gap = metrics.get("staleness/kl", spare and not groups and self._learner.gap(spare))
                if gap is not None:
                    self._check_gap(gap)
            rows.append(metrics | self._setup.update(step))
        if settings.kl.refresh and step % settings.kl.refresh == 0:
            self._setup.actor.reference = self._policy.weights().kept()
        trained = sum(row["tokens/trained"] for row in rows)
        return means(rows) | staleness.metrics() | {"staleness/kl": gap, "tokens/trained": trained}

    def _minibatches(self, groups: Groups) -> Iterator[Groups]:
        """Groups stay whole, for their shared prompt. Tasks come shuffled already."""
        algorithm = self._setup.settings.algorithm
        count = max(1, min(algorithm.minibatches, len(groups)))
        for _ in range(algorithm.epochs):
            yield from (groups[first::count] for first in range(count))

    def _with_logprobs(self, groups: Groups) -> Groups:
        """Each of these passes is made only for a run that needs it."""
        algorithm, read = self._setup.settings.algorithm, self._learner.reader.logprobs
        if algorithm.correction != "none" and algorithm.minibatches * algorithm.epochs > 1:
            groups = _with(groups, "start_logprobs", read(groups))
        if self._setup.actor.reference is not None:
            with self._policy.wearing(self._setup.actor.reference):
                groups = _with(groups, "ref_logprobs", read(groups))
        return groups


def _with(groups: Groups, field: str, values: Sequence[Sequence[Any]]) -> Groups:
    return [
        [replace(sample, **{field: value}) for sample, value in zip(group, own, strict=True)]
        for group, own in zip(groups, values, strict=True)
    ]
