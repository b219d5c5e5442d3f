"""A run's opponent for win rates: the episodes of its first evaluation, kept in its folder."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpohub.app.task_digests import task_digest
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError, describe
from grpohub.evaluation.evaluator import HeldOutTasks
from grpohub.evaluation.win_rates import GroupsByEnv, Opponent, unfinished
from grpohub.runs.changes import Change, ChangedInput, unsaved_settings
from grpohub.runs.folder import RunFolder
from grpohub.runs.reading import EVAL, OPPONENT, episode_files, read_rows
from grpohub.runs.resume.changeable import alters_episodes
from grpohub.runs.resume.comparing import Changes
from grpohub.runs.resume.resumption import Resumption
from grpohub.runs.stored_episodes import further_fields, read_trajectory
from grpohub.training.checkpointer import Checkpointer
from grpohub.types.task import Task
from grpohub.types.trajectory import TrajectoryGroup

log = logging.getLogger(__name__)


@dataclass
class RunOpponent:
    """Gives each evaluation the run's opponent. While there is none, an evaluation becomes it."""

    config: RunConfig
    tasks: HeldOutTasks
    folder: RunFolder
    checkpointer: Checkpointer
    opponent: Opponent | None

    def choose(self, own: GroupsByEnv) -> Opponent:
        step = self.checkpointer.state.step
        if self.opponent is None and has_win_rates(self.config) and _is_usable(own, self.config):
            self._keep(own, step)
            self._warn_of_limits(own, step)
        return self.opponent or Opponent(own, step)

    def _keep(self, groups: GroupsByEnv, step: int) -> None:
        in_order = [group for env_groups in groups.values() for group in env_groups]
        digests = [task_digest(seeded.task) for env in groups for seeded in self.tasks[env]]
        further = [
            further_fields(trajectory) | {"task_digest": digest}
            for group, digest in zip(in_order, digests, strict=True)
            for trajectory in group.trajectories
        ]
        self.folder.add_opponent(step, [(group.env, group.episodes) for group in in_order], further)
        # The run goes on with what its folder gives back, as a resumed one would.
        file = episode_files(self.folder.path, OPPONENT)[step]
        self.opponent = Opponent(_read(file, self.tasks, self.config.settings.eval.draws), step)
        self.checkpointer.state.training.opponent_step = step

    def _warn_of_limits(self, groups: GroupsByEnv, step: int) -> None:
        for spec in self.config.envs:
            if spec.relative_rewards and (failed := unfinished(groups[spec.label])):
                log.warning(
                    "%s: %d held-out episodes of step %d failed, so every win rate leaves them "
                    "out, and counts their later tries as unscored. The first cause: %s",
                    spec.label,
                    len(failed),
                    step,
                    failed[0].error,
                )
        if step:
            log.warning(
                "The run has no episodes of its starting model for these tasks and settings, so "
                "its win rates are against step %d. To measure one against the starting model: "
                "grpohub eval --config RUN/config.toml --model RUN",
                step,
            )


def resume_opponent(
    resumption: Resumption, config: RunConfig, tasks: HeldOutTasks, changes: Changes
) -> tuple[Opponent | None, Changes]:
    """The opponent that a run goes on with. A new one alters the score, which is a change."""
    if resumption.folder is None or resumption.state is None or not has_win_rates(config):
        return None, changes
    training = resumption.state.training
    step = training.opponent_step
    # Without a record, the starting model's episodes are those of the evaluation at step 0.
    since = changes.lines[0 if step is None else len(changes.earlier) :]
    opponent = None
    if not any(map(alters_episodes, since)):
        opponent = _find(resumption.folder.path, step or 0, tasks, config)
    has_scores = bool(training.evaluations or training.best)
    if has_scores and (opponent is None or step is None):
        changes = _with_new_scale(changes, resumption, config)
    return opponent, changes


def has_win_rates(config: RunConfig) -> bool:
    return bool(config.settings.eval.every) and any(spec.relative_rewards for spec in config.envs)


def _is_usable(groups: GroupsByEnv, config: RunConfig) -> bool:
    """If most of the episodes failed, every later evaluation would be mostly unscored too."""
    compared = (groups[spec.label] for spec in config.envs if spec.relative_rewards)
    draws = config.settings.eval.draws
    return all(2 * len(unfinished(each)) <= len(each) * draws for each in compared)


def _find(run: Path, step: int, tasks: HeldOutTasks, config: RunConfig) -> Opponent | None:
    """A run that had no relative reward, or is older than win rates, has only its `eval/`."""
    # A later step's file there may be from before the settings that its opponent had.
    for folder in (OPPONENT,) if step else (OPPONENT, EVAL):
        if (file := episode_files(run, folder).get(step)) is None:
            continue
        try:
            groups = _read(file, tasks, config.settings.eval.draws)
        except (UsageError, OSError, LookupError, TypeError, ValueError, AttributeError) as error:
            log.warning("Win rates cannot be measured against %s: %s", file, describe(error))
            continue
        if _is_usable(groups, config):
            return Opponent(groups, step)
    return None


def _read(file: Path, tasks: HeldOutTasks, draws: int) -> GroupsByEnv:
    lines = list(read_rows(file, "group"))

    def groups(env: str) -> Iterator[TrajectoryGroup]:
        own = [line for line in lines if line["env"] == env]
        if len(own) != len(tasks[env]) * draws:
            raise ValueError(f"it has {len(own)} episodes of {env}, not {len(tasks[env]) * draws}")
        for number, seeded in enumerate(tasks[env]):
            members = own[number * draws : (number + 1) * draws]
            _check_task(members, seeded.task)
            trajectories = [read_trajectory(file.parents[1], m, seeded.task) for m in members]
            yield TrajectoryGroup(env, trajectories)

    return {env: list(groups(env)) for env in tasks}


def _check_task(lines: Sequence[dict[str, Any]], task: Task) -> None:
    digest = task_digest(task)
    for line in lines:
        if "task_digest" in line:
            is_same = line["task_digest"] == digest
        else:
            is_same = line["task_id"] == str(task.id)
        if not is_same:
            raise ValueError(f"it has another task in place of {task.id!r}")


def _with_new_scale(changes: Changes, resumption: Resumption, config: RunConfig) -> Changes:
    """Earlier scores had another opponent, or were no win rates, so they no longer count."""
    new_opponent = ChangedInput(changed=["its opponent"], alters_score=True, is_upgrade=True)
    inputs = {
        f"{spec.prefix}rewards.{label}": new_opponent
        for spec in config.envs
        for label in spec.relative_rewards
        if spec.settings.rewards[label].weight
    }
    if not inputs or (changes.new and changes.new.alters_score):
        return changes
    assert resumption.folder is not None and resumption.state is not None
    change = changes.new or Change(
        step=resumption.step,
        settings={},
        alters_score=True,
        unsaved=unsaved_settings(resumption.folder.path, resumption.from_step),
        before_evaluation=resumption.state.training.pending is not None,
    )
    update = {"inputs": inputs | change.inputs, "alters_score": True}
    return replace(changes, new=change.model_copy(update=update))
