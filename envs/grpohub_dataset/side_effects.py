"""What reading a source does besides giving rows. A kept copy of the rows must account for it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

log = logging.getLogger("grpohub.dataset")

Notice = tuple[int, str, str]
"""A line for the log: its level, its text, and its kind."""


@dataclass
class SideEffects:
    told: set[str]
    """The kinds of notice that are in the log already, perhaps for another source."""
    notices: list[Notice] = field(default_factory=list)
    looked_at_other_files: bool = False


_current: ContextVar[SideEffects] = ContextVar("side_effects")


@contextmanager
def recording(told: set[str]) -> Iterator[SideEffects]:
    token = _current.set(effects := SideEffects(told))
    try:
        yield effects
    finally:
        _current.reset(token)


def tell(level: int, text: str, kind: str = "") -> None:
    """Log a line, also in the runs that use the kept copy. Each kind is logged once."""
    effects = _current.get(SideEffects(set()))
    effects.notices.append((level, text, kind))
    if (kind or text) not in effects.told:
        effects.told.add(kind or text)
        log.log(level, "%s", text)


def note_other_file() -> None:
    """Note that the rows depend on a file that is not among the source's, such as a picture."""
    if (effects := _current.get(None)) is not None:
        effects.looked_at_other_files = True
