"""Writing what a run logs, its progress and the error that ends it to its `log.txt`."""

import logging
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from grpohub.app.escapes import escape_controls
from grpohub.app.log_levels import Recorder, logging_info
from grpohub.app.progress import PlainProgress
from grpohub.errors import RunError, UsageError
from grpohub.runs import disk
from grpohub.runs.log_file import HEADER, log_path
from grpohub.secrets.redaction import redact_message

log = logging.getLogger(__name__)

_current: ContextVar["RunLog | None"] = ContextVar("current_run_log", default=None)
_capturing: list["RunLog"] = []


class RunLog(Recorder):
    """One run's log. Its lines wait in memory until the run has a folder."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._waiting: list[tuple[datetime, str]] = []
        self._file: BinaryIO | None = None
        self._writing = threading.RLock()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Take in grpohub's log, and the exception that ends this block. Blocks may be nested."""
        if self in _capturing:
            yield
            return
        logger = logging.getLogger("grpohub")
        token = _current.set(self)
        _capturing.append(self)
        try:
            with logging_info():
                logger.addHandler(self)
                yield
        except BaseException as error:
            self.write(_describe_end(error))
            raise
        finally:
            logger.removeHandler(self)
            _capturing.remove(self)
            _current.reset(token)
            self._close_file()

    def open(self, run: Path) -> None:
        """Append to the run's file from now on. It stays open, so it is never another run's."""
        path = log_path(run)
        try:
            if not path.exists():
                disk.write_whole(path, HEADER, durable=False)
            with self._writing:
                self._file = path.open("ab", buffering=0)
                self._write_waiting()
        except OSError as error:
            log.warning("The log cannot be saved as %s, and the run goes on: %s", path, error)

    def emit(self, record: logging.LogRecord) -> None:
        if _owner() is self:
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            try:
                self.write(prefix + self.format(record))
            except Exception:
                self.handleError(record)

    def write(self, text: str) -> None:
        with self._writing:
            self._waiting.append((datetime.now().astimezone(), text))
            self._write_waiting()

    def _write_waiting(self) -> None:
        while self._file is not None and self._waiting:
            time, text = self._waiting.pop(0)
            # A waiting line may quote a secret that has only since become known.
            text = escape_controls(redact_message(text)).replace("\n", "\n    ")
            # A run does not depend on its log, and reports a full disk when it writes a record.
            with suppress(OSError):
                self._file.write(f"{time.isoformat(' ', 'seconds')} {text}\n".encode())

    def _close_file(self) -> None:
        with self._writing, suppress(OSError):
            file, self._file = self._file, None
            if file is not None:
                file.close()


class LoggedProgress(PlainProgress):
    """The lines of progress, for the log alone."""

    def __init__(self, run_log: RunLog) -> None:
        self._run_log = run_log

    def say(self, line: str) -> None:
        self._run_log.write(line)


def _owner() -> RunLog | None:
    """Tasks on the event loop inherit their run. A bare thread's is known only if there is one."""
    current = _current.get()
    running = list(_capturing)
    if current in running:
        return current
    return running[0] if len(running) == 1 else None


def _describe_end(error: BaseException) -> str:
    if isinstance(error, UsageError | RunError):
        return f"error: {error}"
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return f"The run was stopped by {error!r}."
    return "error: " + "".join(traceback.format_exception(error)).rstrip()
