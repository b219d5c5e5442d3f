"""Finding the run to resume, and checking that it can go on."""

import logging
import math
from pathlib import Path

from grpohub.api.errors import UsageError
from grpohub.runs import checkpoints, disk
from grpohub.runs.reading import read_about, read_metrics
from grpohub.settings.layers import Layer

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
    """The newest checkpoint, or None if the run never saved one and so starts over."""
    if found := checkpoints.every(run):
        return found[-1]
    # Starting over drops the history, which a run that has lost its checkpoints must keep.
    done = max((row["step"] for row in read_metrics(run)), default=0)
    interval = saved.get("checkpoint", {}).get("every") or math.inf
    was_saving = any(run.glob(f"checkpoints/{disk.PARTIAL}"))
    if done > interval or (done == saved.get("steps") and not was_saving):
        raise UsageError(
            f"{run} has made {done} steps, but its checkpoints are gone, so it cannot be "
            "resumed; choose another --out."
        )
    if done:
        log.warning("%s stopped before its first checkpoint, so it starts over.", run)
    return None
