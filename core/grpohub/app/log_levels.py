"""Showing grpohub's log, and having all of it made for a run's file whatever a program shows."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from grpohub.app.escapes import escape_controls, unstyle_library_logs

_logger = logging.getLogger("grpohub")


class Recorder(logging.Handler):
    """A handler that shows the user nothing, and so does not count as the program's logging."""

    def handle(self, record: logging.LogRecord) -> bool:
        # `logging` would have shown this by itself, had it found no handler at all.
        fallback = logging.lastResort
        is_unshown = not _showing_handlers() and _logger.handlers[:1] == [self]
        if is_unshown and fallback and record.levelno >= fallback.level:
            fallback.handle(record)
        return bool(super().handle(record))


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


@contextmanager
def showing_log(level: int) -> Iterator[None]:
    """Show grpohub's log from this level up, unless the program has set up logging itself."""
    unstyle_library_logs()
    if _showing_handlers():
        yield
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    # A program that has silenced grpohub gets no warnings from a quiet call.
    is_quiet = level > logging.INFO
    handler.setLevel(max(level, _logger.level) if is_quiet else level)
    with logging_info():
        _logger.addHandler(handler)
        try:
            yield
        finally:
            _logger.removeHandler(handler)


_lock = threading.Lock()
_blocks = 0
_lowered = ExitStack()


@contextmanager
def logging_info() -> Iterator[None]:
    """Make records from INFO up. The handlers that exist already get only what they got before.

    Runs on several threads may begin and end in any order, so the last one restores the level.
    """
    global _blocks
    with _lock:
        if not _blocks and _logger.getEffectiveLevel() > logging.INFO:
            _lowered.enter_context(_lowered_level())
        _blocks += 1
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                _lowered.close()


@contextmanager
def _lowered_level() -> Iterator[None]:
    own_level = _logger.level
    threshold = _logger.getEffectiveLevel()

    def is_wanted(record: logging.LogRecord) -> bool:
        deciding: logging.Logger | None = logging.getLogger(record.name)
        while deciding is not None and not deciding.level:
            deciding = deciding.parent
        return deciding is not _logger or record.levelno >= threshold

    handlers = _showing_handlers()
    for handler in handlers:
        handler.addFilter(is_wanted)
    _logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        _logger.setLevel(own_level)
        for handler in handlers:
            handler.removeFilter(is_wanted)


def _showing_handlers() -> list[logging.Handler]:
    inherited = logging.root.handlers if _logger.propagate else []
    return [each for each in (*_logger.handlers, *inherited) if not isinstance(each, Recorder)]
