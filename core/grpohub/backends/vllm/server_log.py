"""Finding the cause of a crash in a server's log."""

import re

SHOWN_LINES = 25
SHOWN_CHARACTERS = 600

# vLLM starts a line with its process, and a logged line also with its level, time and source.
_PREFIX = re.compile(r"(?:\(\w+ pid=\d+\) ?)*(?:(?P<level>[A-Z]+) [\d-]+ [\d:.]+ \[[^\]]*\] ?)?")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"[\w.]*(Error|Exception)(: |$)|[\w ]+: error: ")
_HARMLESS_LEVELS = ("DEBUG", "INFO", "WARNING")
# vLLM inspects a model in a subprocess, and logs these before that process's own error.
_WRAPPERS = ("subprocess.CalledProcessError", "RuntimeError: Error raised in subprocess")


def first_error(log: str) -> str | None:
    """The first exception or usage error with the rest of its message, if the log has one.

    The errors after it only say that the engine's process has died.
    """
    lines = _COLOUR.sub("", log).splitlines()
    for number, line in enumerate(lines):
        level, text = _split(line)
        is_cause = _ERROR.match(text) and not text.startswith(_WRAPPERS)
        if is_cause and level not in _HARMLESS_LEVELS:
            return _shortened([text, *_continuation(text, lines[number + 1 :])])
    return None


def last_lines(log: str) -> str:
    return _shortened(log.splitlines()[-SHOWN_LINES:])


def _continuation(error: str, later_lines: list[str]) -> list[str]:
    """The lines under an error of pydantic, which checks vLLM's flags and gives its causes so."""
    if "validation error" not in error:
        return []
    return [_split(line)[1] for line in later_lines[:2]]


def _split(line: str) -> tuple[str | None, str]:
    prefix = _PREFIX.match(line)
    assert prefix is not None
    return prefix["level"], line[prefix.end() :]


def _shortened(lines: list[str]) -> str:
    return "\n".join(line[:SHOWN_CHARACTERS] for line in lines)
