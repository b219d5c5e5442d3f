"""What the builders of GRPO and SFT share."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from grpohub.config.schema import Settings
from grpohub.rollout.environments import EnvTasks
from grpohub.rollout.scheduler import RolloutScheduler
from grpohub.rollout.tasks import TaskOrder, TaskSampler
from grpohub.rollout.worker import RolloutWorker
from grpohub.training import difficulty
from grpohub.training.loop import Method


class BuiltMethod(NamedTuple):
    """A method, with what the run folder stores of it."""

    method: Method
    tasks: TaskSampler
    advantage_states: dict[str, dict[str, Any]]
    measurements: Sequence[difficulty.Measurement] = ()
    """The tasks' difficulty, if it was measured at the start."""


def schedule_rollouts(
    envs: Sequence[EnvTasks],
    worker: RolloutWorker,
    settings: Settings,
    group_size: int,
    steps_ahead: int,
    stack: ExitStack,
) -> tuple[TaskSampler, RolloutScheduler]:
    orders: dict[str, TaskOrder] = {env.label: env.order for env in envs}
    tasks = TaskSampler(orders, {env.label: env.spec.weight for env in envs})
    rollouts = RolloutScheduler(
        tasks,
        worker,
        batch_size=settings.batch.prompts,
        group_size=group_size,
        steps=settings.steps,
        steps_ahead=steps_ahead,
    )
    stack.callback(rollouts.close)
    return tasks, rollouts
