"""A row once its prompt and its answer are found."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from grpohub_dataset.image_store import Locations
from grpohub_dataset.messages import Prompt

Answer = str | tuple[str, ...] | None


class ParsedRow(NamedTuple):
    place: str
    id: str | None
    prompt: Prompt
    answer: Answer
    data: dict[str, Any]
    images: Sequence[str]
    """The marks of the pictures that have no place in the prompt yet."""
    locations: Locations
