"""Writing to the terminal, with secrets hidden and with control characters escaped."""

import contextlib
import io
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from grpohub.app.escapes import escape_controls, unstyle_library_logs
from grpohub.secrets.redaction import redact, redact_data, redact_message

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: object = "", style: str = "") -> None:
    """Print a line. It is not wrapped, so that a command in it can be copied."""
    out.print(Text(_shown(text), style), soft_wrap=True)


def say_to_stderr(text: object) -> None:
    err.print(Text(_shown(text)), soft_wrap=True)


def section(title: str, rows: Iterable[Sequence[object]]) -> None:
    """Print a heading over aligned columns, unless there are no rows."""
    if not (rows := list(rows)):
        return
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for column in range(len(rows[0])):
        table.add_column(style="cyan" if column == 0 else "", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_shown(cell)) for cell in row))
    say(title, "bold")
    out.print(table, "")


def _shown(text: object) -> str:
    return escape_controls(redact(str(text)))


def print_json(value: Any) -> None:
    print(json.dumps(redact_data(value), indent=2))


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send what plugins and their child processes print to standard error instead."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        say_to_stderr(prefix + self.format(record))


def _show_traceback(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    sys.stderr.write(redact_message("".join(traceback.format_exception(error))))


def set_up() -> None:
    """Show grpohub's log, and let a terminal that is not UTF-8 show any text."""
    logger = logging.getLogger("grpohub")
    logger.handlers = [_LogHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    unstyle_library_logs()
    sys.excepthook = _show_traceback
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
