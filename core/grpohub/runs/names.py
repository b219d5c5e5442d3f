"""The names of a run's weights: `RUN` for the newest, `RUN:best` and `RUN:STEP`."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from grpohub.errors import UsageError
from grpohub.runs import checkpoints
from grpohub.runs.best import Fall, find_fall, read_progress
from grpohub.runs.checkpoints import name_of
from grpohub.runs.reading import read_about

log = logging.getLogger(__name__)

BEST = "best"


class RunStep(NamedTuple):
    """The weights that a run had after a step. Step 0 is the model that it started from."""

    run: Path
    step: int

    @property
    def checkpoint(self) -> Path | None:
        return checkpoints.path_of(self.run, self.step).resolve() if self.step else None

    @property
    def lasting_name(self) -> str:
        """A name that means these weights in any directory, however the run goes on."""
        return str(self.checkpoint or f"{self.run.resolve()}:0")


def split_tag(name: str | Path) -> tuple[Path, str | None]:
    """The path, and what follows its last colon. A colon in a real folder's name starts no tag."""
    # Unlike pathlib's, these functions raise nothing for an unknown user or a name too long.
    path = os.path.expanduser(Path(name))  # noqa: PTH111
    head, colon, tag = path.rpartition(":")
    if not colon or os.path.exists(path):  # noqa: PTH110
        return Path(path), None
    return Path(os.path.expanduser(head)), tag  # noqa: PTH111


def split_name(name: str | Path) -> tuple[Path, str | None] | None:
    """The run and its tag, or None if this names no run."""
    run, tag = split_tag(name)
    return (run, tag) if os.path.isfile(run / "run.json") else None  # noqa: PTH113


def find_step(name: str | Path) -> RunStep | None:
    """The weights of this name, or None if it names no run. It warns of a better checkpoint."""
    if (parts := split_name(name)) is None:
        return None
    run, tag = parts
    if tag is None:
        return RunStep(run, _newest_step(run))
    if tag == BEST:
        return RunStep(run, _best_step(run))
    if not tag.isdecimal():
        raise UsageError(
            f"{str(name)!r} names nothing in the run {run}. Write {name_of(run, BEST)} for its "
            f"best checkpoint, or a step after the colon. {_describe_steps(run)}"
        )
    if not _has_weights(run, int(tag)):
        raise UsageError(f"the run {run} has no checkpoint of step {tag}. {_describe_steps(run)}")
    return RunStep(run, int(tag))


def run_of(lasting_name: str | Path) -> Path | None:
    """The run that has the weights of this name, as a checkpoint or as its step 0."""
    parts = split_name(lasting_name)
    return parts[0] if parts else checkpoints.run_of(Path(lasting_name))


def check_no_tag(name: str | Path) -> None:
    """Refuse `:best` or `:STEP` after something that is no run."""
    run, tag = split_tag(name)
    if tag is not None and (tag == BEST or tag.isdecimal()) and "://" not in str(name):
        read_about(run)


def advise_best(run: Path, fall: Fall) -> str:
    """A sentence on how to get the weights from before the fall."""
    if fall.best.step == 0:
        return f"The best is the model that the run started from; to use it: {name_of(run, BEST)}"
    if _has_weights(run, fall.best.step):
        return f"To use the best checkpoint: {name_of(run, BEST)}"
    return f"The checkpoint of step {fall.best.step} was not kept. {_describe_steps(run)}"


def _newest_step(run: Path) -> int:
    step = checkpoints.step_of(checkpoints.latest(run))
    try:
        fall = find_fall(run, step)
    except UsageError:
        # The weights load without the run's other files.
        log.debug("The evaluations of %s cannot be read.", run, exc_info=True)
        return step
    if fall is not None and fall.best.step != step:
        log.warning(
            "%s loads its newest checkpoint, that of step %d, but its %s. %s",
            run,
            step,
            fall.describe(),
            advise_best(run, fall),
        )
    return step


def _best_step(run: Path) -> int:
    training = read_progress(run)
    since = ""
    if training.scored_since:
        since = f" since a resume altered its scores after step {training.scored_since}"
    if (best := training.best) is None:
        raise UsageError(
            f"the run {run} has no best checkpoint, because it has no scored evaluation{since}; "
            f"see the setting eval.every. {_describe_steps(run)}"
        )
    # A later evaluation that could tell the weights apart would have changed one of these.
    is_undecided = best.step == training.scored_since and not training.evaluations_since_best
    if is_undecided and len(training.evaluations) > 1:
        raise UsageError(
            f"the run {run} has no best checkpoint, because its evaluations{since} are unscored or "
            f"give every task the same {best.metric}. {_describe_steps(run)}"
        )
    if not _has_weights(run, best.step):
        raise UsageError(
            f"the best evaluation of {run} is that of step {best.step}, whose checkpoint was "
            f"removed or never saved; see the setting checkpoint.best. {_describe_steps(run)}"
        )
    if best.step == 0:
        log.warning("%s:best is step 0, the model that the run started from.", run)
    else:
        log.info("%s:best is step %d, with %s = %.3f.", run, best.step, best.metric, best.score)
    if training.earlier_bests:
        earlier = ", ".join(name_of(run, each.step) for each in training.earlier_bests)
        log.info("That is the best%s. Before that, it was %s.", since, earlier)
    return best.step


def _has_weights(run: Path, step: int) -> bool:
    return step in (0, *map(checkpoints.step_of, checkpoints.every(run)))


def _describe_steps(run: Path) -> str:
    steps = ", ".join(str(checkpoints.step_of(path)) for path in checkpoints.every(run))
    saved = f"It has checkpoints of these steps: {steps}." if steps else "It has no checkpoint."
    return f"{saved} {name_of(run, 0)} is the model that it started from."
