"""Bringing the workers' log lines and warnings to the run's log, each of them once."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

MAX_REMEMBERED = 10_000
_LOGGERS = ("", "grpohub")


class Line(NamedTuple):
    logger: str
    level: int
    text: str
    key: str
    """Lines with one key say the same. It is the record's `once_per`, or else its message."""


def log_levels() -> dict[str, int]:
    return {name: logging.getLogger(name).getEffectiveLevel() for name in _LOGGERS}


class Forwarding(logging.Handler):
    """A worker's only handler."""

    def __init__(self, send: Callable[[Line], None]) -> None:
        super().__init__()
        self._send = send

    def install(self, levels: dict[str, int]) -> None:
        logging.getLogger().handlers = [self]
        logging.captureWarnings(True)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            key = str(getattr(record, "once_per", None) or record.getMessage())
            self._send(Line(record.name, record.levelno, self.format(record).rstrip(), key))
        except Exception:
            self.handleError(record)


class MergedLog:
    """Shows a line only from the first worker that has logged it."""

    def __init__(self) -> None:
        self._first_worker: OrderedDict[int, int] = OrderedDict()

    def show(self, worker: int, line: Line) -> None:
        if self._first_worker.setdefault(hash((line.logger, line.key)), worker) == worker:
            logging.getLogger(line.logger).log(line.level, "%s", line.text)
        if len(self._first_worker) > MAX_REMEMBERED:
            self._first_worker.popitem(last=False)
