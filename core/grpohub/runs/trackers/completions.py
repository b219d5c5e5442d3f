"""What the bundled trackers share: their package, and a table of completions."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from grpohub.errors import UsageError
from grpohub.types.image_parts import with_placeholders
from grpohub.types.tool_calls import as_text

COLUMNS = ("env", "task", "reward", "advantage", "prompt", "completion")
MAX_CHARACTERS = 10_000

Episodes = Sequence[Mapping[str, Any]]


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(
            f"the tracker needs the package {package}, which is in grpohub's extra of that name: "
            f"pip install {package}"
        )


def completions(episodes: Episodes, count: int) -> list[list[Any]]:
    """Rows of `COLUMNS`. A completion is everything from the first reply on."""
    rows = []
    for line in episodes[:count]:
        messages = map(with_placeholders, line["messages"])
        texts = [f"{message.role}: {as_text(message)}" for message in messages]
        first = line["prompt_length"]
        halves = ("\n".join(half)[:MAX_CHARACTERS] for half in (texts[:first], texts[first:]))
        rows.append([line["env"], line["task_id"], line["reward"], line["advantage"], *halves])
    return rows
