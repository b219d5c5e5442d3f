"""Reading a run folder, which may be in use."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from grpohub.errors import UsageError

FORMAT = 1
EVAL = "eval"
"""The folder of a run's held-out episodes."""
OPPONENT = "opponent"
"""The folder of the episodes that a run's win rates are measured against."""
EARLY_STOP = "early-stop.json"
DIFFICULTY = "difficulty.jsonl"
_CONTENT_HASH = re.compile("[0-9a-f]{24}")

Record = TypeVar("Record", bound=pydantic.BaseModel)


class About(pydantic.BaseModel):
    """What readers need of `run.json`."""

    format: int
    command: str = "train"
    unsaved: list[str] = []
    """The settings that were given, but that `config.toml` cannot or must not hold."""
    objects: list[str] = []
    """The settings that were Python objects, which only Python can give again."""


class EarlyStop(pydantic.BaseModel):
    """Why a run ended before its last step, though nothing went wrong."""

    step: int
    cause: str
    """It is "callback" or "eval.patience"."""


def read_early_stop(run: Path) -> EarlyStop | None:
    path = run / EARLY_STOP
    return read_record(EarlyStop, path) if path.exists() else None


def read_about(run: Path) -> About:
    if not (path := run / "run.json").is_file():
        inner = sorted(file.parent for file in run.glob("*/run.json"))
        advice = f" Did you mean a run inside it, such as {inner[0]}?" if inner else ""
        raise UsageError(f"{run} is not a run folder: it has no run.json.{advice}")
    about = read_record(About, path)
    check_format(path, about.format)
    return about


def check_format(path: Path, version: int, newest: int = FORMAT) -> None:
    if version > newest:
        raise UsageError(f"{path} has format {version}; upgrade grpohub to read it.")


def read_record(model: type[Record], path: Path) -> Record:
    """One of a run's JSON files."""
    try:
        return model.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        prefix = f"{place}: " if place else ""
        raise UsageError(f"{path} is damaged: {prefix}{problem['msg']}.") from error
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}.") from error


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    return list(read_rows(path, "step")) if path.exists() else []


def episode_files(run: Path, folder: str = "episodes") -> dict[int, Path]:
    """The files of training episodes, or of those in `EVAL` or `OPPONENT`, by step and in order."""
    files = (path for path in run.glob(f"{folder}/step-*.jsonl") if path.stem[5:].isdecimal())
    return dict(sorted((int(path.stem[5:]), path) for path in files))


def stored_file(run: Path, name: Any) -> Path | None:
    """The file of this name, if it is a plain one in the run's folder of attachments."""
    folder = run / "attachments"
    try:
        path = (run / name).resolve()
        # A link may lead to any folder, so only a name that a run gives counts there.
        if folder.is_symlink() and not _CONTENT_HASH.fullmatch(path.stem):
            return None
        return path if path.parent == folder.resolve() and path.is_file() else None
    except (OSError, RuntimeError, TypeError, ValueError):
        return None


def read_rows(path: Path, number_key: str) -> Iterator[dict[str, Any]]:
    """JSON objects with an integer under `number_key`. A half-written last line is skipped."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    if line.isspace() or not line.endswith("\n"):
                        continue
                    row = None
                if not (isinstance(row, dict) and isinstance(row.get(number_key), int)):
                    reason = f"it is no JSON object with a {number_key!r}"
                    raise UsageError(f"{path} is damaged at line {number}: {reason}.")
                yield row
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}.") from error
