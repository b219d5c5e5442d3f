"""Running and scoring held-out tasks, during training or outside of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from grpohub.config.run_config import RunConfig
from grpohub.evaluation.metrics import Evaluation, blend, summarise
from grpohub.evaluation.win_rates import GroupsByEnv, Opponent, labelled, with_win_rates
from grpohub.rollout.forfeits import cap_forfeits
from grpohub.rollout.worker import RolloutWorker
from grpohub.runs.episode_records import Groups
from grpohub.types.trajectory import GroupSpec, SeededTask

HeldOutTasks = Mapping[str, Sequence[SeededTask]]
"""Each environment's evaluation tasks, by label."""


@dataclass(frozen=True)
class Evaluator:
    """Scores held-out tasks with the worker's policy "eval"."""

    worker: RolloutWorker
    config: RunConfig
    tasks: HeldOutTasks
    choose_opponent: Callable[[GroupsByEnv], Opponent | None] = lambda own: None
    """It gets the policy's own episodes, which are the opponent of a first evaluation."""

    def evaluate(self, save: Callable[[Groups], None] | None = None) -> Evaluation:
        """`save` gets the scored episodes of each task."""
        config = self.config
        by_env = self.run_episodes()
        opponent = self.choose_opponent(by_env)
        specs = {spec.label: spec for spec in config.envs}
        scored = {
            env: with_win_rates(self.worker, specs[env], groups, opponent)
            for env, groups in by_env.items()
        }
        if save is not None:
            save([(group.env, group.episodes) for groups in scored.values() for group in groups])
        results = {
            env: labelled(summarise(groups), specs[env], opponent) for env, groups in scored.items()
        }
        return blend(results, config.weights) if config.is_mix else results[config.label]

    def run_episodes(self) -> GroupsByEnv:
        """The episodes, scored by all but the relative rewards."""
        specs = [
            GroupSpec(label, task, self.config.settings.eval.draws, policy="eval", ranks=False)
            for label, tasks in self.tasks.items()
            for task in tasks
        ]
        scored = self.worker.run_batch_with_retry(specs)
        # A task may have a single episode, so one that failed is compared with all the others.
        return {env: cap_forfeits([g for g in scored if g.env == env]) for env in self.tasks}
