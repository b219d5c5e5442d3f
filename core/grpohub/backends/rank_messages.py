"""What rank 0 and the other ranks send each other."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Work:
    """A function for a rank to run on the objects that it has built."""

    kind: Literal["build", "call", "submit"]
    """The first two run in order on the rank's main thread, and `submit` runs at once."""
    numbers: list[int]
    """One for each answer. A built object is known by its number from then on."""
    pickled: bytes
    """The function and its arguments."""


@dataclass(frozen=True)
class Reference:
    """In place of an argument: the object that the rank built under this number."""

    number: int


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Answer:
    number: int
    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class EndOfRun:
    result: Any
    """None if rank 0 has stopped the run."""


@dataclass(frozen=True)
class NextRun:
    exists: bool
