"""Finding the run to resume, and the checkpoint that it goes on from."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from grpohub.config.dicts import SettingsDict
from grpohub.errors import UsageError
from grpohub.runs import checkpoints, disk
from grpohub.runs.folder import NO_CHECKPOINT_YET, RunFolder, locked
from grpohub.runs.inputs import Inputs
from grpohub.runs.migrations import migrated_state
from grpohub.runs.reading import DIFFICULTY, read_about, read_metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumption:
    """What a run goes on from. A new run has none of it."""

    folder: RunFolder | None = None
    settings: SettingsDict = field(default_factory=dict)
    """Those that the run saved. One that was killed in its first moment has none."""
    checkpoint: Path | None = None
    state: checkpoints.State | None = None
    """The checkpoint's state, in today's form."""
    from_step: int | None = None
    """The step that the user chose to go back to. `settings` are then those of that step."""

    @property
    def step(self) -> int:
        return self.state.step if self.state else 0

    @property
    def examples(self) -> int:
        """The sum of the batch sizes of the steps so far."""
        return (self.state.training.examples or 0) if self.state else 0

    @property
    def inputs(self) -> Inputs:
        return self.state.inputs if self.state else Inputs()

    @property
    def difficulty(self) -> Path | None:
        """The file of the tasks' difficulty, if the run measured that at its start."""
        if self.folder is not None and (self.folder.path / DIFFICULTY).exists():
            return self.folder.path / DIFFICULTY
        return None


@contextmanager
def resuming(run: Path | None, saved: SettingsDict, from_step: int | None) -> Iterator[Resumption]:
    """Lock the run's folder, and find its checkpoint. Without a run there is nothing to resume."""
    if run is None:
        yield Resumption()
        return
    with locked(run) as folder:
        if from_step is None:
            checkpoint = _checkpoint_to_resume(run, saved)
        else:
            checkpoint = _chosen_checkpoint(run, from_step)
        if checkpoint is None:
            yield Resumption(folder, saved, from_step=from_step)
        else:
            state = migrated_state(checkpoints.read_state(checkpoint), saved, run)
            yield Resumption(folder, saved, checkpoint, state, from_step)


def run_to_resume(command: str, out: Path | None, can_start_anew: bool) -> Path | None:
    """The run's folder, or None if it holds no run and a new one starts there."""
    if out is None:
        raise UsageError("--resume needs the run's folder, as --out DIR.")
    if can_start_anew and not (out / "run.json").exists():
        log.warning("There is no run in %s to resume, so a new one starts.", out)
        return None
    saved_command = read_about(out).command
    if saved_command != command:
        raise UsageError(
            f"{out} is a run of `grpohub {saved_command}`. To start from its weights, give it as "
            "--model, and choose another --out."
        )
    return out


def check_from_step(from_step: object, resume: bool) -> None:
    if from_step is None:
        return
    if not resume:
        raise UsageError(
            "--from-step goes back in a run that exists, so it needs --resume --out RUN. To start "
            "a new run from a step's weights, give --model RUN:STEP."
        )
    if isinstance(from_step, bool) or not isinstance(from_step, int) or from_step < 0:
        raise UsageError(f"--from-step takes a step's number, from 0, not {from_step!r}.")


def _chosen_checkpoint(run: Path, step: int) -> Path | None:
    """Step 0 has no checkpoint, so the run starts over."""
    if not step:
        return None
    found = {checkpoints.step_of(path): path for path in checkpoints.every(run)}
    problem = f"{run} has no checkpoint of step {step}."
    if step in found:
        checkpoint = found.pop(step)
        if (damage := checkpoints.find_damage(checkpoint)) is None:
            return checkpoint
        problem = damage
    choices = f"one of {', '.join(map(str, found))}, or " if found else ""
    raise UsageError(f"{problem} Give --from-step {choices}0 to start over.")


def _checkpoint_to_resume(run: Path, saved: SettingsDict) -> Path | None:
    """The newest intact checkpoint, or None if the run never saved one and so starts over."""
    if checkpoints.every(run):
        return _newest_intact(run)
    # Starting over drops the history, which a run that has lost its checkpoints must keep.
    done = max((row["step"] for row in read_metrics(run)), default=0)
    every = saved.get("checkpoint", {}).get("every") or math.inf
    # A run with `auto` is new enough to have the mark until its first checkpoint.
    interval = 0 if every == "auto" else every
    was_saving = any(run.glob(f"checkpoints/{disk.PARTIAL}"))
    was_due = done > interval or (done == saved.get("steps") and not was_saving)
    if was_due and not (run / NO_CHECKPOINT_YET).exists():
        raise UsageError(
            f"{run} has made {done} steps, but its checkpoints are gone, so it cannot be "
            "resumed; choose another --out."
        )
    if done:
        log.warning("%s stopped before its first checkpoint, so it starts over.", run)
    return None


def _newest_intact(run: Path) -> Path:
    damages = []
    for checkpoint in reversed(checkpoints.every(run)):
        if damage := checkpoints.find_damage(checkpoint):
            damages.append(damage)
            continue
        if damages:
            log.warning(
                "%s The run goes back to its last good checkpoint, that of step %d.",
                " ".join(damages),
                checkpoints.step_of(checkpoint),
            )
        return checkpoint
    advice = "start anew in another --out"
    if loadable := checkpoints.newest_loadable(run):
        name = checkpoints.short_name(loadable)
        advice = f"start a new run from its intact weights with --model {name}"
    raise UsageError(
        f"{run} has no good checkpoint to resume from. {' '.join(damages[:8])} Nothing was "
        f"changed. Restore a checkpoint from a copy, or {advice}"
    )
