"""Running and scoring held-out tasks, during training or outside of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from grpohub.config.run_config import RunConfig
from grpohub.evaluation.metrics import Evaluation, blend, summarise
from grpohub.rollout.forfeits import cap_forfeits
from grpohub.rollout.worker import RolloutWorker
from grpohub.runs.folder import Groups
from grpohub.types.trajectory import GroupSpec, SeededTask

HeldOutTasks = Mapping[str, Sequence[SeededTask]]
"""Each environment's evaluation tasks, by label."""


@dataclass(frozen=True)
class Evaluator:
    """Scores held-out tasks with the worker's policy "eval"."""

    worker: RolloutWorker
    config: RunConfig
    tasks: HeldOutTasks

    def evaluate(self, save: Callable[[Groups], None] | None = None) -> Evaluation:
        """`save` gets the scored episodes of each task."""
        config = self.config
        specs = [
            GroupSpec(label, task, config.settings.eval.draws, policy="eval")
            for label, tasks in self.tasks.items()
            for task in tasks
        ]
        scored = self.worker.run_batch_with_retry(specs)
        # A task may have a single episode, so one that failed is compared with all the others.
        by_env = {env: cap_forfeits([g for g in scored if g.env == env]) for env in self.tasks}
        if save is not None:
            save([(group.env, group.episodes) for groups in by_env.values() for group in groups])
        results = {label: summarise(groups) for label, groups in by_env.items()}
        return blend(results, config.weights) if config.is_mix else results[config.label]
