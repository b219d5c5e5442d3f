"""The errors that are raised on purpose, and the wording that their messages share."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from grpohub.secrets.redaction import redact, redact_message

_NOT_PLUGIN_CODE = (
    str(Path(__file__).parent),
    "<frozen",
    sysconfig.get_path("stdlib") + "/importlib",
    sysconfig.get_path("stdlib") + "/concurrent",
)


class UsageError(ValueError):
    """A mistake in a name, setting or file. The message names the cause and the fix."""

    def __str__(self) -> str:
        return str(redact(super().__str__()))


class RunError(RuntimeError):
    """A run stopped because going on would train on wrong numbers, or on nothing."""

    def __str__(self) -> str:
        return str(redact(super().__str__()))


class ToolError(Exception):
    """Raise it in a tool to tell the model what it did wrong. The episode goes on."""


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a sentence about an unknown word: a suggestion, or else a full stop."""
    close = difflib.get_close_matches(word, sorted(known), n=1, cutoff=cutoff)
    return f"; did you mean {close[0]!r}?" if close else "."


def describe(error: BaseException) -> str:
    """An exception in one sentence, with the line of the plugin that it came from."""
    frames = traceback.extract_tb(error.__traceback__)
    plugin_frames = [frame for frame in frames if not frame.filename.startswith(_NOT_PLUGIN_CODE)]
    location = (
        f" ({plugin_frames[-1].filename}, line {plugin_frames[-1].lineno})" if plugin_frames else ""
    )
    # This reaches run folders, and an HTTP client's error quotes its URL.
    message = redact_message(str(error))
    return f"{type(error).__name__}: {message}{location}"


@contextmanager
def blame(what: str, kind: type[UsageError] = UsageError) -> Iterator[None]:
    """Report whatever a plugin raises while it is set up as one message that starts with `what`."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{what}: {describe(error)}") from error


@contextmanager
def within(location: str) -> Iterator[None]:
    """Prefix any `UsageError` raised inside with `location`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{location}: {error}") from error
