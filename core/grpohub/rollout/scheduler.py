"""Which training episodes run when: batches, mixes, refills and overlap."""

import time
from collections import Counter, deque
from typing import NamedTuple

from grpohub.errors import RunError
from grpohub.rollout.stopwatch import Stopwatch
from grpohub.rollout.tasks import TaskSampler
from grpohub.rollout.worker import RolloutWorker, RunningBatch, stop_batches
from grpohub.types.trajectory import GroupSpec, TrajectoryGroup

MAX_LOST_GROUPS = 8
"""Fewer unscored groups in a row may be the fault of their tasks, and need not be an outage."""


class _StartedGroup(NamedTuple):
    spec: GroupSpec
    batch: RunningBatch
    position: int


class _FinishedGroup(NamedTuple):
    spec: GroupSpec
    group: TrajectoryGroup


class RolloutScheduler:
    """Starts groups in the order of their tasks, and gives them to the trainer in that order.

    Only the training loop's thread calls it, so that order does not depend on timing.
    """

    def __init__(
        self,
        tasks: TaskSampler,
        worker: RolloutWorker,
        *,
        batch_size: int,
        group_size: int,
        steps: int,
        steps_ahead: int,
    ) -> None:
        """With overlap, the batches of `steps_ahead` later steps run beside the current one."""
        self._tasks = tasks
        self._worker = worker
        self._batch_size = batch_size
        self._group_size = group_size
        self._steps = steps
        self._steps_ahead = steps_ahead
        self._groups_ahead = 0
        self._started: deque[_StartedGroup] = deque()
        self._timed_until: dict[RunningBatch, float] = {}
        """For each batch that is in use, the time up to which `_rollout_seconds` includes it."""
        self._rollout_seconds = 0.0
        self._running = Stopwatch()
        self._trainer_waiting = Stopwatch()

    def next_batch(self, step: int) -> list[TrajectoryGroup]:
        """The scored groups of this step, and any that an outage cost."""
        self._groups_ahead = min(self._steps_ahead, self._steps - step) * self._batch_size
        while missing := self._batch_size + self._groups_ahead - len(self._started):
            self._started += self._start(min(missing, self._batch_size))
        return self._take(self._batch_size)

    def refill(self, count: int, expected: int) -> list[TrajectoryGroup]:
        """`count` more groups. The step is expected to ask for `expected` in all from now on."""
        if self._groups_ahead:
            # Later steps take whatever is left over, and any more would exceed their lag.
            self._started += self._start(count)
        elif len(self._started) < count:
            self._started += self._start(max(count, expected) - len(self._started))
        return self._take(count)

    def end_step(self) -> int:
        """Cancel the groups that a refill started and did not need. Returns their number.

        Their tasks come first in the next step, so the order of tasks is as without them.
        """
        if self._groups_ahead:
            return 0
        surplus = len(self._started)
        self.close()
        while self._started:
            spec = self._started.pop().spec
            self._tasks.put_back(spec.env_label, spec.task)
        return surplus

    def timers(self) -> dict[str, float]:
        """Running totals in seconds, under the keys of their metrics."""
        return {
            "time/rollout": self._rollout_seconds,
            "time/score": self._worker.scoring_seconds,
            "time/learner_wait": self._trainer_waiting.seconds,
            "time/sampler_wait": time.perf_counter() - self._running.seconds,
        }

    def close(self) -> None:
        """Stop every episode that is still running."""
        stop_batches(self._timed_until)
        self._timed_until.clear()

    def _start(self, count: int, only: str | None = None) -> list[_StartedGroup]:
        """Start a batch of the next tasks. `only` chooses their environment."""
        tasks = self._tasks.sample(count, only)
        specs = [GroupSpec(label, task, self._group_size) for label, task in tasks]
        self._running.start()
        started_at = time.perf_counter()
        batch = self._worker.start(specs)
        self._timed_until[batch] = started_at
        batch.ended.add_done_callback(lambda _: self._running.stop())
        return [_StartedGroup(spec, batch, position) for position, spec in enumerate(specs)]

    def _finish(self, started: _StartedGroup) -> _FinishedGroup:
        """Wait for the group, and count the time that its batch has taken to get there."""
        spec, batch, position = started
        group = batch.wait_for(position)
        untimed = max(0.0, batch.scored_at[position] - self._timed_until[batch])
        self._rollout_seconds += untimed
        self._timed_until[batch] += untimed
        if position == len(batch.scored_at) - 1:
            del self._timed_until[batch]
        return _FinishedGroup(spec, group)

    def _take(self, count: int) -> list[TrajectoryGroup]:
        """Wait for the oldest groups, and return them with those of each environment together."""
        taken = []
        with self._trainer_waiting.running():
            oldest = [self._finish(self._started.popleft()) for _ in range(count)]
            for label in self._tasks.labels:
                of_env = [finished for finished in oldest if finished.spec.env_label == label]
                taken += of_env + self._replace_lost(label, of_env)
        for spec, group in taken:
            if group.is_lost:
                self._tasks.retry_later(spec.env_label, spec.task)
            else:
                self._tasks.mark_used(spec.env_label, spec.task)
        return [group for _, group in taken]

    def _replace_lost(self, label: str, taken: list[_FinishedGroup]) -> list[_FinishedGroup]:
        """Run further tasks in place of the groups that an outage cost.

        If the outage lasts, the run stops before the step is committed, so it costs no task.
        """
        lost = [group for _, group in taken if group.is_lost]
        missing = len(lost)
        replacements: list[_FinishedGroup] = []
        while missing and (not replacements or len(lost) < MAX_LOST_GROUPS):
            finished = [self._finish(started) for started in self._start(missing, only=label)]
            replacements += finished
            lost_again = [group for _, group in finished if group.is_lost]
            lost += lost_again
            missing = len(lost_again)
        if 2 * missing > len(taken):
            errors = Counter(episode.error for group in lost for episode in group.episodes)
            ((cause, _),) = errors.most_common(1)
            raise RunError(
                f"{len(lost)} groups of {label} were unscored in one step, and a resumed run will "
                f"try their tasks again. Most common cause: {cause}"
            )
        return replacements
