"""Saving and finding a run's checkpoints."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import pydantic

from grpohub.api.errors import RunError, UsageError, describe
from grpohub.runs import disk
from grpohub.runs.reading import FORMAT, check_format, read_record

STATE = "state.json"
TENSORS = "training.safetensors"


class Best(pydantic.BaseModel):
    step: int
    reward: float


class Training(pydantic.BaseModel):
    """What resuming needs, besides tensors."""

    updates: int = 0
    drawn: dict[str, int] = {}
    """How many tasks have been sampled so far, by environment."""
    unlearned: dict[str, list[int]] = {}
    """The numbers of tasks sampled but not yet trained on, which a resumed run rolls out again."""
    advantages: dict[str, dict[str, Any]] = {}
    """The advantage's state, by environment."""
    lagged: list[int] = []
    """The versions of the weights that are kept for `sampling.lag`."""
    pending: dict[str, Any] | None = None
    """The step's metrics, if the run stopped before their line was written."""
    evaluations: list[dict[str, Any]] = []
    """The first and the latest evaluation, without their episodes."""
    best: Best | None = None
    """The evaluation with the highest reward. Step 0 can be it, and has no checkpoint."""
    evaluations_since_best: int = 0


class State(pydantic.BaseModel):
    """What a checkpoint's weights belong to."""

    format: int = FORMAT
    step: int
    base: str
    """The model that the run began with: its name on the hub, its folder, or its plugin."""
    plugin_seed: int | None = None
    """If the base is a plugin, the seed that it was built with."""
    plugin_weights: Path | None = None
    """The trained weights that the plugin's model had before this run, if any."""
    lora_targets: str | list[str] | None = None
    quantization: Literal["none", "nf4"] = "none"
    """How the base was quantised under the adapter."""
    training: Training = Training()


def path_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def save(run: Path, state: State, write_tensors: Callable[[Path], None]) -> Path:
    """Save a checkpoint atomically: its folder gets its name only once it is complete."""
    final = path_of(run, state.step)
    text = state.model_dump_json(indent=2) + "\n"
    with disk.writing(run):
        if final.exists():  # a step's tensors never change
            disk.write_whole(final / STATE, text)
        else:
            _write(final, text, write_tensors)
    return final


def _write(final: Path, state: str, write_tensors: Callable[[Path], None]) -> None:
    draft = disk.partial(final)
    try:
        draft.mkdir(parents=True)
        write_tensors(draft)
        (draft / STATE).write_text(state, encoding="utf-8")
        for file in filter(Path.is_file, draft.rglob("*")):
            disk.sync(file)
        draft.rename(final)
    except Exception as error:  # safetensors and tokenizers have their own errors for a full disk
        raise RunError(f"cannot write {final}: {describe(error)}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def prune(run: Path, keep: int, best: Path | None) -> None:
    for old in every(run)[:-keep]:
        if old != best:
            with disk.writing(run):
                shutil.rmtree(old.rename(disk.partial(old)))


def latest(run: Path) -> Path:
    if not (found := every(run)):
        raise UsageError(f"the run {run} has no checkpoint yet; see the setting checkpoint.every.")
    return found[-1]


def read_state(checkpoint: Path) -> State:
    state = read_record(State, checkpoint / STATE)
    check_format(checkpoint / STATE, state.format)
    return state


def every(run: Path) -> list[Path]:
    """The run's checkpoints, from the oldest to the newest."""
    named = (path for path in run.glob("checkpoints/step-*") if path.name[5:].isdecimal())
    return sorted(named, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name[5:])
