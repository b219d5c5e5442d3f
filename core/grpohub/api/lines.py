"""Reading users' line-based files, with errors that name the file and the line."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import pydantic

from grpohub.errors import UsageError

MAX_LINE_CHARS = 10_000_000

Row = TypeVar("Row", bound=pydantic.BaseModel)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines of a UTF-8 file that are not blank, without their line ends."""
    try:
        # Bad bytes get through the decoder as surrogates, so that their line can be named.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number in itertools.count(1):
                if not (line := file.readline(MAX_LINE_CHARS + 1)):
                    return
                if len(line) > MAX_LINE_CHARS:
                    raise UsageError(f"{path}, line {number}: over {MAX_LINE_CHARS:,} characters.")
                line.encode()  # This raises on those surrogates.
                if not line.isspace():
                    yield number, line.rstrip("\n")
    except UnicodeEncodeError:
        raise UsageError(f"{path}, line {number}: not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error


def read_jsonl(path: Path, model: type[Row]) -> Iterator[tuple[int, Row]]:
    """The numbered lines of a JSON Lines file, each checked against a pydantic model."""
    for number, line in read_lines(path):
        try:
            yield number, model.model_validate_json(line)
        except pydantic.ValidationError as error:
            raise UsageError(f"{path}, line {number}: {_explain(error)}") from None


def _explain(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ").replace("at line 1 column", "at column")
    if problem["loc"]:
        return f"{'.'.join(map(str, problem['loc']))}: {reason}."
    if problem["type"] == "value_error":
        return f"{reason}."
    return f"{reason}. Each line must be one whole JSON object."
