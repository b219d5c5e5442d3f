"""Training only on the tasks whose measured mean reward lies in a range."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import pydantic

from grpohub.api.lines import read_jsonl
from grpohub.errors import RunError, UsageError
from grpohub.evaluation.metrics import mean_or_none
from grpohub.isolation import watchdog
from grpohub.rollout.environments import EnvTasks
from grpohub.rollout.scheduler import MAX_LOST_GROUPS
from grpohub.rollout.tasks import LONGEST_EPOCH, Shuffle, Split, TaskOrder
from grpohub.rollout.worker import RolloutWorker
from grpohub.types.trajectory import GroupSpec, SeededTask, TrajectoryGroup

log = logging.getLogger(__name__)

TASKS_AT_ONCE = 32


class Measurement(pydantic.BaseModel):
    """A line of `difficulty.jsonl`."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    env: str | None = None
    task_id: str
    index: pydantic.NonNegativeInt | None = None
    """The task's index in the training split, which saves a search by id."""
    reward: pydantic.FiniteFloat | None


def measure(env: EnvTasks, worker: RolloutWorker) -> list[Measurement]:
    """The mean reward of each task of a sample. An outage stops it, or tasks would be lost."""
    measurements = []
    lost_in_a_row = 0
    for task, group in run_sample(env, worker, env.spec.settings.difficulty.tasks):
        measurements.append(measurement(task, group))
        lost_in_a_row = lost_in_a_row + 1 if group.is_lost else 0
        if lost_in_a_row >= MAX_LOST_GROUPS:
            raise RunError(
                f"the difficulty of {lost_in_a_row} tasks of {env.label} in a row could not be "
                f"measured. The last cause: {group.episodes[0].error}"
            )
    return measurements


def run_sample(
    env: EnvTasks, worker: RolloutWorker, size: int
) -> Iterator[tuple[SeededTask, TrajectoryGroup]]:
    """Roll out a group on each task of a seeded sample. Tasks are numbered by split index."""
    settings = env.spec.settings
    split = env.order.split
    shuffle = Shuffle(len(split), settings.seed, env.label)
    count = min(size, len(split), LONGEST_EPOCH)
    group_size = max(settings.batch.group_size, 4)
    log.info("Measuring the difficulty of %d tasks of %s.", count, env.label)
    for start in range(0, count, TASKS_AT_ONCE):
        indices = [shuffle[n] for n in range(start, min(count, start + TASKS_AT_ONCE))]
        tasks = [
            SeededTask(split[index], (settings.seed, env.label, "difficulty", index), index)
            for index in indices
        ]
        specs = [GroupSpec(env.label, task, group_size) for task in tasks]
        with watchdog.watching("The measurement ends here."):
            groups = worker.run_batch_with_retry(specs)
        yield from zip(tasks, groups, strict=True)


def measurement(task: SeededTask, group: TrajectoryGroup) -> Measurement:
    mean = mean_or_none(group.rewards)
    return Measurement(env=group.env, task_id=str(task.task.id), index=task.number, reward=mean)


def read(path: Path, env: EnvTasks) -> list[Measurement]:
    """This environment's lines, each with the index of its task."""
    lines = list(read_jsonl(path, Measurement))
    if not (env_lines := [(number, row) for number, row in lines if row.env in (None, env.label)]):
        raise UsageError(f"{path} has no line for the environment {env.label!r}.")
    split = env.order.split
    first_lines = dict[str, int]()
    indices_by_id = _find_indices(split, {row.task_id for _, row in env_lines if row.index is None})
    for number, row in env_lines:
        row.index = indices_by_id.get(row.task_id) if row.index is None else row.index
        if (first := first_lines.setdefault(row.task_id, number)) != number:
            raise UsageError(f"{path}, line {number}: task {row.task_id!r} is on line {first} too.")
        if row.index is None or row.index >= len(split) or str(split[row.index].id) != row.task_id:
            raise UsageError(
                f"{path}, line {number}: {env.label} has no training task {row.task_id!r} "
                "there; was it measured with other options?"
            )
    return [row for _, row in env_lines]


def _find_indices(split: Split, ids: set[str]) -> dict[str, int]:
    indices_by_id: dict[str, int] = {}
    for index in range(min(len(split), LONGEST_EPOCH)):
        if len(indices_by_id) == len(ids):
            break
        if (name := str(split[index].id)) in ids:
            indices_by_id.setdefault(name, index)
    return indices_by_id


def narrow(env: EnvTasks, rows: Sequence[Measurement]) -> None:
    """Limit the environment to the measured tasks that are in range."""
    settings = env.spec.settings
    rewards = [r.reward for r in rows if r.reward is not None]
    above = settings.difficulty.above
    below = settings.difficulty.below
    kept = sorted(r.index or 0 for r in rows if r.reward is not None and above < r.reward < below)
    if not kept:
        span = f"from {min(rewards):.3g} to {max(rewards):.3g}" if rewards else "all unscored"
        raise UsageError(
            f"no task of {env.label} has a mean reward between difficulty.above = {above:g} and "
            f"difficulty.below = {below:g}; the {len(rows)} measured are {span}."
        )
    log.info("Training on %d of %d measured tasks of %s.", len(kept), len(rows), env.label)
    env.order = TaskOrder(env.order.split, settings.seed, env.label, kept)
