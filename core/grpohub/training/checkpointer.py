"""Saving a run's state to a checkpoint, and restoring it."""

import json
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpohub.backends.protocol import TrainingBackend
from grpohub.config import schema
from grpohub.errors import RunError
from grpohub.evaluation import best_metric
from grpohub.evaluation.metrics import (
    Evaluation,
    Metrics,
    as_json,
    from_json,
    is_constant,
    is_mostly_unscored,
)
from grpohub.rollout.tasks import TaskSampler
from grpohub.runs import checkpoints
from grpohub.runs.changes import Change, unsaved_settings
from grpohub.runs.checkpoints import Best
from grpohub.runs.disk import FolderLost
from grpohub.runs.folder import RunFolder
from grpohub.runs.resume.changeable import alters_episodes
from grpohub.runs.retention import Retention
from grpohub.training.weight_sync import WeightSync

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Checkpointer:
    """Keeps the latest state that the run could resume from, and tracks its best evaluation.

    After each step, `mark` records the state that is not in tensors. The tensors match that record
    until the next optimizer step, so a run can be saved at any moment of its rollouts.
    """

    folder: RunFolder
    backend: TrainingBackend
    weight_sync: WeightSync
    tasks: TaskSampler
    advantage_states: dict[str, dict[str, Any]]
    batch_size: int
    settings: schema.Checkpoint
    retention: Retention
    state: checkpoints.State
    next_step: int
    resume_command: str
    evaluations: list[Evaluation] = field(default_factory=list, init=False)
    """The first and the latest."""
    _weights_match_state: bool = field(default=True, init=False)

    @property
    def examples(self) -> int:
        """The sum of the batch sizes of the steps so far."""
        return self.state.training.examples or self.state.step * self.batch_size

    def invalidate(self) -> None:
        """The weights are about to change, so nothing can be saved until the next `mark`."""
        self._weights_match_state = False

    def mark(self, step: int, pending: Metrics | None = None) -> None:
        """This step's updates are done. `pending` holds its metrics until their line is written."""
        states = self.advantage_states
        for label in states:
            # The run goes on with what a checkpoint would give back, as a resumed one would.
            states[label] = _through_json(states[label])
        examples = self.examples + (step - self.state.step) * self.batch_size
        unused = self.tasks.unused.items()
        update = {
            "updates": self.backend.version,
            "drawn": dict(self.tasks.sampled),
            "examples": examples,
            "unlearned": {label: list(numbers) for label, numbers in unused if numbers},
            "retried": self.tasks.retried,
            "advantages": _through_json(states),
            "lagged": [weights.version for weights in self.weight_sync.history],
            "pending": None if pending is None else dict(pending),
            "evaluations": list(map(as_json, self.evaluations)),
        }
        training = self.state.training.model_copy(update=update)
        self.state = self.state.model_copy(update={"step": step, "training": training})
        self._weights_match_state = True

    def add_evaluation(self, step: int, evaluation: Evaluation) -> bool:
        """Record it, and return whether these are the best weights so far and should be kept."""
        self.evaluations = [*self.evaluations[:1], evaluation]
        training = self.state.training
        if is_mostly_unscored(evaluation):
            log.warning(
                "Most episodes of the evaluation at step %d are unscored, so it counts neither for "
                "the best checkpoint nor for eval.patience. The first cause: %s",
                step,
                next((e.error for e in evaluation.episodes if e.reward is None), None),
            )
            return False
        if self._is_score_constant():
            return False
        if all(episode.error for episode in evaluation.episodes):
            # Failed episodes are scored 0, which may lie above every real reward.
            if training.best is not None:
                training.evaluations_since_best += 1
            return False
        candidate = self._as_best(step, evaluation)
        return candidate is not None and training.track_best(candidate) and self.settings.best

    def _as_best(self, step: int, evaluation: Evaluation) -> Best | None:
        metric = self.settings.metric
        if self.state.training.best is None:
            best_metric.check_reported(metric, evaluation)
        value = best_metric.value_of(metric, evaluation)
        if value is None or evaluation.reward is None or not math.isfinite(value):
            log.warning("The evaluation at step %d has no %s, so it cannot be best.", step, metric)
            return None
        is_reward = metric == schema.HELD_OUT_REWARD
        return Best(
            step=step, reward=evaluation.reward, metric=metric, value=None if is_reward else value
        )

    @property
    def best_step(self) -> int | None:
        """The step of the best evaluation. None while its metric has always been the same."""
        best = self.state.training.best
        return None if best is None or self._is_score_constant() else best.step

    def _is_score_constant(self) -> bool:
        training = self.state.training
        # Any evaluation between the first and the latest would have changed one of these.
        is_undecided = (
            training.best is not None
            and training.best.step == training.scored_since
            and not training.evaluations_since_best
        )
        if not is_undecided or len(self.evaluations) < 2:
            return False
        metric = self.settings.metric
        if metric == schema.HELD_OUT_REWARD:
            return is_constant(self.evaluations)
        return all(best_metric.value_of(metric, each) == 0 for each in self.evaluations)

    @property
    def best_checkpoint(self) -> Path | None:
        """None if the best weights are not kept, or are those that the run started with."""
        return self._checkpoint_of(self.state.training.best)

    def _checkpoint_of(self, best: Best | None) -> Path | None:
        if best is None or not self.settings.best:
            return None
        path = checkpoints.path_of(self.folder.path, best.step)
        return path if path.exists() else None

    def save(self) -> None:
        self._write()
        self.prune()

    def prune(self) -> None:
        training = self.state.training
        bests = map(self._checkpoint_of, (training.best, *training.earlier_bests))
        kept = self.retention.kept(self.folder.path, with_bests=self.settings.best)
        self.folder.prune_checkpoints({*kept, *filter(None, bests)})

    def save_on_stop(self) -> None:
        """Save the last mark if the weights still match it. Later rollouts run again on resume."""
        try:
            self.folder.check_owned()
            # No older checkpoint is removed, because these may be the weights that went wrong.
            if self.state.step and self._weights_match_state:
                self._write()
        except FolderLost as error:
            # There is nothing to resume, or the command would resume another run.
            log.warning("%s", error)
            return
        except RunError as error:
            log.warning("The run could not be saved: %s", error)
        place = "before its first checkpoint, and will start over"
        if found := checkpoints.every(self.folder.path):
            place = f"at step {checkpoints.step_of(found[-1])}"
        log.warning("The run stopped %s. %s", place, self.resume_advice())

    def resume_advice(self) -> str:
        """How to resume. The command comes last, so that it is easy to copy."""
        keys = ", ".join(unsaved_settings(self.folder.path))
        condition = f", add {keys} again, which a run folder does not keep, to" if keys else ""
        return f"To resume{condition}: {self.resume_command}"

    def restore(self, checkpoint: Path, state: checkpoints.State, change: Change | None) -> None:
        """`change` has the settings that are not those which the checkpoint was saved under."""
        self.state = state
        training = self.state.training
        state_file = checkpoint / checkpoints.TENSORS
        self.weight_sync.restore(self.backend.load(state_file, training.updates, training.lagged))
        self.tasks.restore(
            training.drawn, training.unlearned, training.drawn_before_weights, training.retried
        )
        for label in self.advantage_states:
            self.advantage_states[label] = _through_json(training.advantages.get(label, {}))
        self.evaluations = list(map(from_json, training.evaluations))
        is_logged = training.pending is None
        self.next_step = self.state.step + 1 if is_logged else self.state.step
        if change is not None:
            self._apply(change)

    def _apply(self, change: Change) -> None:
        """Drop the parts of the state that belong to the old settings."""
        training = self.state.training
        if "algorithm.advantage" in change.settings:
            training.advantages = {}
            for label in self.advantage_states:
                self.advantage_states[label] = {}
        labels = {*training.drawn, *self.advantage_states}
        if any(f"envs.{label}.weight" in change.settings for label in labels):
            training.drawn_before_weights = self.tasks.restart_shares()
        kl_weight = change.settings.get("kl.weight")
        if kl_weight is not None and not kl_weight.old:
            log.info("The KL reference is the weights of step %d.", self.state.step)
        if alters_episodes(change):
            training.opponent_step = None
        metric = self.settings.metric
        if change.alters_score and (self.evaluations or training.best):
            self._restart_scores("the held-out reward")
        elif training.best and (
            training.best.metric != metric or best_metric.is_altered(metric, change)
        ):
            self._restart_scores("checkpoint.metric")

    def resume_win_rates(self, opponent_step: int | None) -> None:
        """Record the opponent that the run goes on with. Without one, these weights become it."""
        training = self.state.training
        training.opponent_step = opponent_step
        if opponent_step is None and not self.evaluations:
            training.scored_since = self.state.step

    def _restart_scores(self, altered: str) -> None:
        training = self.state.training
        kept = ""
        if training.best is not None and (path := self.best_checkpoint):
            training.earlier_bests.append(training.best)
            kept = f" The best checkpoint so far, {path}, is kept."
        log.warning(
            "The new settings alter %s, so earlier scores no longer count for the best checkpoint "
            "or for eval.patience.%s",
            altered,
            kept,
        )
        self.evaluations = []
        training.evaluations = []
        training.best = None
        training.evaluations_since_best = 0
        training.scored_since = self.state.step

    def _write(self) -> None:
        def write_tensors(folder: Path) -> None:
            self.backend.save(folder, folder / checkpoints.TENSORS, self.weight_sync.history)

        self.folder.save_checkpoint(self.state, write_tensors)


def _through_json(state: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(state, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise RunError(f"the advantage's `state` must hold only JSON: {error}.") from error
