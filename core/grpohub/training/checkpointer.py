"""Saving a run's state to a checkpoint, and restoring it."""

import json
import logging
from pathlib import Path
from typing import Any

from grpohub.api.errors import RunError
from grpohub.evaluation.metrics import Evaluation, Metrics, as_json, from_json
from grpohub.learning.protocol import TrainingBackend
from grpohub.rollout.tasks import TaskSampler
from grpohub.runs import checkpoints
from grpohub.runs.checkpoints import Best, Training
from grpohub.runs.folder import RunFolder
from grpohub.runs.reading import read_metrics
from grpohub.settings import schema
from grpohub.training.weight_sync import WeightSync

log = logging.getLogger(__name__)


class Checkpointer:
    """Knows the last point that the run could resume from.

    After each step, `mark` records the state that is not in tensors. The tensors match that record
    until the next optimizer step, so a run can be saved at any moment of its rollouts.
    """

    def __init__(
        self,
        *,
        folder: RunFolder,
        backend: TrainingBackend,
        weight_sync: WeightSync,
        tasks: TaskSampler,
        advantage_states: dict[str, dict[str, Any]],
        settings: schema.Checkpoint,
        initial_state: checkpoints.State,
        first_step: int,
        resume_command: str,
    ) -> None:
        self._folder = folder
        self._backend = backend
        self._weight_sync = weight_sync
        self._tasks = tasks
        self._advantage_states = advantage_states
        self._settings = settings
        self._weights_match_state = True
        self.state = initial_state
        self.next_step = first_step
        self.resume_command = resume_command
        self.evaluations: list[Evaluation] = []
        """The first and the latest."""

    def invalidate(self) -> None:
        """The weights are about to change, so nothing can be saved until the next `mark`."""
        self._weights_match_state = False

    def mark(self, step: int, pending: Metrics | None = None) -> None:
        """This step's updates are done. `pending` holds its metrics until their line is written."""
        states = self._advantage_states
        for label in states:
            # The run goes on with what a checkpoint would give back, as a resumed one would.
            states[label] = _through_json(states[label])
        training = Training(
            updates=self._backend.version,
            drawn=dict(self._tasks.sampled),
            unlearned={label: numbers for label, numbers in self._tasks.unused.items() if numbers},
            advantages=_through_json(states),
            lagged=[weights.version for weights in self._weight_sync.history],
            pending=pending,
            evaluations=list(map(as_json, self.evaluations)),
            best=self.state.training.best,
            evaluations_since_best=self.state.training.evaluations_since_best,
        )
        self.state = self.state.model_copy(update={"step": step, "training": training})
        self._weights_match_state = True

    def add_evaluation(self, step: int, evaluation: Evaluation) -> bool:
        """Record it, and return whether these are the best weights so far and should be kept."""
        self.evaluations[1:] = [evaluation]
        return self._track_best(step, evaluation.reward) and self._settings.best

    def _track_best(self, step: int, reward: float | None) -> bool:
        """Whether this held-out reward is a new best. That of step 0 counts too."""
        training = self.state.training
        if reward is None:
            return False
        if training.best is not None and reward <= training.best.reward:
            training.evaluations_since_best += 1
            return False
        training.best = Best(step=step, reward=reward)
        training.evaluations_since_best = 0
        return True

    @property
    def best_checkpoint(self) -> Path | None:
        """None if the best weights are not kept, or are those that the run started with."""
        best = self.state.training.best
        if best is None or not self._settings.best:
            return None
        path = checkpoints.path_of(self._folder.path, best.step)
        return path if path.exists() else None

    def save(self) -> None:
        self._write()
        self.prune()

    def prune(self) -> None:
        checkpoints.prune(self._folder.path, self._settings.keep, self.best_checkpoint)

    def save_on_stop(self) -> None:
        """Save the last mark if the weights still match it. Later rollouts run again on resume."""
        try:
            # No older checkpoint is removed, because these may be the weights that went wrong.
            if self.state.step and self._weights_match_state:
                self._write()
        except RunError as error:
            log.warning("The run could not be saved: %s", error)
        place = "before its first checkpoint"
        if found := checkpoints.every(self._folder.path):
            place = f"at step {checkpoints.step_of(found[-1])}"
        log.warning("The run stopped %s. To resume: %s", place, self.resume_command)

    def restore(self, checkpoint: Path) -> None:
        self.state = checkpoints.read_state(checkpoint)
        training = self.state.training
        state_file = checkpoint / checkpoints.TENSORS
        self._weight_sync.restore(self._backend.load(state_file, training.updates, training.lagged))
        self._tasks.restore(training.drawn, training.unlearned)
        for label in self._advantage_states:
            self._advantage_states[label] = _through_json(training.advantages.get(label, {}))
        self.evaluations = list(map(from_json, training.evaluations))
        is_logged = training.pending is None
        self.next_step = self.state.step + 1 if is_logged else self.state.step
        if "evaluations_since_best" not in training.model_fields_set:
            # An older checkpoint's best leaves out step 0, so the metrics decide.
            training.best = None
            for row in read_metrics(self._folder.path):
                if row["step"] < self.next_step:
                    self._track_best(row["step"], row.get("eval/reward"))

    def _write(self) -> None:
        def write_tensors(folder: Path) -> None:
            self._backend.save(folder, folder / checkpoints.TENSORS, self._weight_sync.history)

        self._folder.sync_metrics()
        checkpoints.save(self._folder.path, self.state, write_tensors)


def _through_json(state: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(state, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise RunError(f"the advantage's `state` must hold only JSON: {error}.") from error
