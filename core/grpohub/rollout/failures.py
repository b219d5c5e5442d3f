"""Deciding who caused an episode's failure. Nothing else decides that."""

import errno
import socket
import urllib.error
from collections.abc import Iterator
from http import HTTPStatus

from grpohub.api.agent_env import Endpoint
from grpohub.api.chat_client import ChatClient
from grpohub.errors import RunError, UsageError
from grpohub.isolation.faults import Fault
from grpohub.isolation.time_limit import CpuTimeoutError
from grpohub.types.trajectory import Owner

_OUTAGE_ERRORS = (TimeoutError, MemoryError, socket.gaierror, urllib.error.URLError)
_OUTAGE_CLASS_NAMES = {
    "ConnectionError",  # Python, requests and redis
    "Timeout",  # requests
    "TransportError",  # httpx
    "ClientConnectionError",  # aiohttp
    "APIConnectionError",  # openai, anthropic and litellm
}
"""HTTP clients share no base class, and most of them are not installed."""
_OUTAGE_ERRNOS = {
    errno.EAGAIN,
    errno.EHOSTUNREACH,
    errno.EMFILE,
    errno.ENETUNREACH,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ENOSPC,
}
_OUTAGE_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS}
_SETUP_ERRORS = (UsageError, ImportError, NameError, NotImplementedError, Endpoint.Error)
_SETUP_STATUSES = {HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN}
REFUSED_REQUEST_CODES = ("invalid_request", "invalid_messages", "unsupported_route")
"""The codes with which the policy's endpoint refuses a request that it cannot serve."""
_PARSING_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    SyntaxError,
    AssertionError,
    UnboundLocalError,
    RecursionError,
)
"""What code raises when a text does not have the form that it expects."""

OWNER_OF_LOST_WORKERS = Owner.WORLD_TIMEOUT
"""For a group that keeps ending its workers. No reply can be blamed, and it has had its tries."""


def owner_of(fault: Fault, *, saw_reply: bool, is_agent: bool = False) -> Owner:
    """Who caused a plugin's fault. `saw_reply` says whether the call had one episode's reply."""
    raised = fault.__cause__
    if timed_out_on_reply(fault, saw_reply=saw_reply):
        return Owner.REPLY_OR_SETUP
    if fault.timed_out:
        return Owner.WORLD_TIMEOUT
    if raised is None:
        # The plugin returned the wrong thing.
        return Owner.SETUP
    errors = list(_chain(raised))
    if any(map(_refuses_messages, errors)):
        return Owner.REPLY_OR_SETUP if saw_reply else Owner.SETUP
    if any(map(_is_setup_mistake, errors)):
        return Owner.SETUP
    if any(map(_is_outage, errors)):
        return Owner.WORLD
    # Each framework has exceptions of its own for a reply that breaks its format.
    if is_agent and saw_reply:
        return Owner.REPLY
    if isinstance(raised, _PARSING_ERRORS):
        return Owner.REPLY_OR_SETUP if saw_reply else Owner.SETUP
    # Each service has exceptions of its own for an outage, and a second try does no harm.
    return Owner.WORLD


def timed_out_on_reply(fault: Fault, *, saw_reply: bool) -> bool:
    """Whether the call used up its time limit by computing on one episode's reply."""
    return saw_reply and isinstance(fault.__cause__, CpuTimeoutError)


def unconfirmed(fault: Fault) -> Fault:
    """A time-out that a second call did not repeat, which therefore counts as the world's."""
    return Fault(str(fault), timed_out=True)


def is_worth_a_retry(fault: Fault) -> bool:
    """Whether the same call may soon succeed, and has not used up a limit or retries already."""
    raised = fault.__cause__
    if raised is None or isinstance(raised, TimeoutError | MemoryError | ChatClient.Error):
        return False
    return any(map(_is_outage, _chain(raised)))


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps, as frameworks wrap the errors of their clients."""
    pending = [error]
    seen = set()
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        yield error
        if wrapped := error.__cause__ or error.__context__:
            pending.append(wrapped)
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions


def _refuses_messages(error: BaseException) -> bool:
    """Whether an endpoint refused the messages, which hold the replies and what they led to."""
    if isinstance(error, ChatClient.Error):
        return error.cause == "messages"
    return getattr(error, "code", None) == "invalid_messages"


def _is_setup_mistake(error: BaseException) -> bool:
    if isinstance(error, ChatClient.Error):
        return error.cause in ("setup", "images")
    if isinstance(error, Endpoint.Error) and error.context_exceeded:
        return False
    # An unbound local is what code raises when none of its branches matched the reply.
    if isinstance(error, _SETUP_ERRORS) and not isinstance(error, UnboundLocalError):
        return True
    is_refused_request = getattr(error, "code", None) in REFUSED_REQUEST_CODES
    return is_refused_request or _http_status(error) in _SETUP_STATUSES


def _is_outage(error: BaseException) -> bool:
    if (status := _http_status(error)) is not None:
        return status in _OUTAGE_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    if isinstance(error, RunError):
        # `ChatClient` raises this when its retries are used up, as a bridge does for its runtime.
        return True
    if isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS:
        return True
    class_names = {cls.__name__ for cls in type(error).__mro__}
    return isinstance(error, _OUTAGE_ERRORS) or bool(class_names & _OUTAGE_CLASS_NAMES)


def _http_status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None
