"""Finding the run to resume, and checking that it can go on."""

import logging
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from grpohub.config.layers import Given, Layer, flatten
from grpohub.config.plan import Plan
from grpohub.errors import UsageError
from grpohub.runs import checkpoints, disk
from grpohub.runs.changes import Change, read_changes
from grpohub.runs.folder import NO_CHECKPOINT_YET
from grpohub.runs.inputs import Inputs
from grpohub.runs.reading import read_about, read_metrics
from grpohub.runs.resume.allowed_changes import (
    alters_score,
    check_allowed,
    describe_change,
    differences,
    settings_before,
)
from grpohub.runs.resume.changed_inputs import changed_inputs, check_same_tasks
from grpohub.runs.resume.settings import secret_keys, unsaved

log = logging.getLogger(__name__)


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


def checkpoint_to_resume(run: Path, saved: Layer) -> Path | None:
    """The newest intact checkpoint, or None if the run never saved one and so starts over."""
    if checkpoints.every(run):
        return _newest_intact(run)
    # Starting over drops the history, which a run that has lost its checkpoints must keep.
    done = max((row["step"] for row in read_metrics(run)), default=0)
    interval = saved.get("checkpoint", {}).get("every") or math.inf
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
        advice = (
            f"start a new run from its intact weights with --model {shlex.quote(str(loadable))}"
        )
    raise UsageError(
        f"{run} has no good checkpoint to resume from. {' '.join(damages[:8])} Nothing was "
        f"changed. Restore a checkpoint from a copy, or {advice}"
    )


@dataclass(frozen=True)
class Changes:
    """What `changes.jsonl` holds once a run is resumed."""

    earlier: tuple[Change, ...] = ()
    """Those that the checkpoint has taken in."""
    new: Change | None = None

    @property
    def lines(self) -> tuple[Change, ...]:
        return self.earlier if self.new is None else (*self.earlier, self.new)

    def announce(self, steps: int) -> None:
        if self.new is None:
            return
        for key, value in self.new.settings.items():
            log.info("After step %d, %s.", self.new.step, describe_change(key, value))
        for key, changed in self.new.inputs.items():
            log.warning("After step %d, %s.", self.new.step, changed.describe(key))
        if self.new.step == steps:
            log.warning("The run has made all its %d steps. To train on, raise --steps.", steps)


def find_changes(
    run: Path,
    checkpoint: Path | None,
    saved: Layer,
    current: Layer,
    given: Given,
    plans: Sequence[Plan],
    inputs: Inputs,
) -> Changes:
    """Compare the current settings and inputs with the checkpoint's, and refuse what cannot change.

    A change that came after the checkpoint was saved is in `config.toml` already. It now holds
    from the checkpoint's step on, since the steps after that one are run again.
    """
    state = checkpoints.read_state(checkpoint) if checkpoint else None
    taken_in = state.training.changes if state else 0
    recorded = read_changes(run)
    old = settings_before(saved, recorded[taken_in:])
    new = flatten(current)
    earlier = tuple(recorded[:taken_in])
    left_out = earlier[-1].unsaved if earlier else read_about(run).unsaved
    changed = differences(old, new, given, left_out)
    advice = "start anew in another --out."
    if checkpoint is not None:
        advice = f"start a new run from its weights with --model {shlex.quote(str(checkpoint))}"
    check_allowed(changed, run, advice)
    old_inputs = state.inputs if state else Inputs()
    check_same_tasks(old_inputs, inputs, plans, run, advice)
    edited = changed_inputs(old_inputs, inputs, plans, changed)
    # The next resume must ask for a secret that is new, or that an older grpohub had saved.
    not_saved = {*unsaved(current, given), *(secret_keys(saved) - new.keys())}
    new_secrets = (secret_keys(given.values) | secret_keys(saved)) & (not_saved - set(left_out))
    if not (changed or edited or new_secrets):
        return Changes(earlier)
    is_score_edited = any(each.alters_score for each in edited.values())
    change = Change(
        step=state.step if state else 0,
        settings=changed,
        inputs=edited,
        alters_score=alters_score(changed, old, new) or is_score_edited,
        unsaved=sorted(not_saved),
        before_evaluation=state is None or state.training.pending is not None,
    )
    return Changes(earlier, change)


def trained_so_far(run: Path, checkpoint: Path, saved: Layer) -> tuple[int, int]:
    """The checkpoint's number of steps, and the sum of their batch sizes."""
    state = checkpoints.read_state(checkpoint)
    examples = state.training.examples
    if examples is None:
        examples = state.step * settings_before(saved, read_changes(run))["batch.prompts"]
    return state.step, examples
