"""Saving and finding a run's checkpoints."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import pydantic

from grpohub.api.errors import UsageError
from grpohub.runs.folder import FORMAT, writing

STATE = "state.json"

Record = TypeVar("Record", bound=pydantic.BaseModel)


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


def save(run: Path, state: State, write_weights: Callable[[Path], None], keep: int) -> Path:
    """A checkpoint gets its name only when it is whole, and only then do older ones go."""
    final = run / "checkpoints" / f"step-{state.step:06d}"
    partial = final.with_name(f".{final.name}.partial")
    with writing(run):
        try:
            partial.mkdir(parents=True)
            write_weights(partial)
            (partial / STATE).write_text(state.model_dump_json(indent=2) + "\n", encoding="utf-8")
            partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        for old in _all(run)[:-keep]:
            shutil.rmtree(old)
    return final


def latest(run: Path) -> Path:
    if not (found := _all(run)):
        raise UsageError(f"the run {run} has no checkpoint yet; see the setting checkpoint.every.")
    return found[-1]


def read_state(checkpoint: Path) -> State:
    path = checkpoint / STATE
    state = read_record(State, path)
    if state.format > FORMAT:
        raise UsageError(f"{path} has format {state.format}; upgrade grpohub to read it.")
    return state


def read_record(model: type[Record], path: Path) -> Record:
    """One of a checkpoint's JSON files."""
    try:
        return model.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise UsageError(
            f"{path} is damaged: {place}{': ' * bool(place)}{problem['msg']}."
        ) from error
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}.") from error


def _all(run: Path) -> list[Path]:
    named = (path for path in run.glob("checkpoints/step-*") if path.name[5:].isdecimal())
    return sorted(named, key=lambda path: int(path.name[5:]))
