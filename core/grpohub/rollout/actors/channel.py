"""Calls in both directions between the run and one worker, over an ordered stream of messages."""

import asyncio
import functools
import itertools
import pickle
import struct
import traceback
from collections.abc import Awaitable, Callable, Mapping
from enum import IntEnum, auto
from typing import Any

from grpohub.errors import RunError, UsageError
from grpohub.isolation.calls import CLOSING_SECONDS

_HEADER = struct.Struct("<BQ")


class WorkerLost(Exception):
    """A worker died, or was given up, before it answered."""


class _Kind(IntEnum):
    CALL = auto()
    NOTIFICATION = auto()
    CANCEL = auto()
    RESULT = auto()
    ERROR = auto()
    CANCELLED = auto()


class Channel:
    """One end. Its methods run on the event loop, and handlers start in the order of the calls."""

    def __init__(
        self,
        handlers: Mapping[str, Callable[..., Awaitable[Any]]],
        send: Callable[[bytes], None],
        dumps: Callable[[Any], bytes],
    ) -> None:
        self._handlers = handlers
        self._send_message = send
        self._dumps = dumps
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[tuple[_Kind, bytes]]] = {}
        self._serving: dict[int, asyncio.Task[bytes]] = {}
        self._closed_by: str | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        """The other end's result. A call that is cancelled briefly waits for its handler to end."""
        if self._closed_by is not None:
            raise WorkerLost(self._closed_by)
        number = next(self._numbers)
        self._send(_Kind.CALL, number, self._dumps((method, arguments)))
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            kind, payload = await asyncio.shield(answer)
        except asyncio.CancelledError:
            self._send(_Kind.CANCEL, number)
            await asyncio.wait([answer], timeout=CLOSING_SECONDS)
            raise
        finally:
            del self._answers[number]
        if kind is _Kind.CANCELLED:
            raise asyncio.CancelledError
        if kind is _Kind.ERROR:
            raise pickle.loads(payload)
        return pickle.loads(payload)

    def notify(self, method: str, *arguments: Any) -> None:
        """A call without an answer. Any thread may make it, if any thread may call `send`."""
        self._send(_Kind.NOTIFICATION, next(self._numbers), self._dumps((method, arguments)))

    def receive(self, message: bytes) -> None:
        if self._closed_by is not None:
            return
        code, number = _HEADER.unpack_from(message)
        kind = _Kind(code)
        payload = message[_HEADER.size :]
        if kind in (_Kind.CALL, _Kind.NOTIFICATION):
            task = self._serving[number] = asyncio.create_task(self._serve(payload))
            task.add_done_callback(functools.partial(self._answer, number, kind))
        elif kind is _Kind.CANCEL:
            if number in self._serving:
                self._serving[number].cancel()
        elif number in self._answers:
            self._answers[number].set_result((kind, payload))

    def close(self, cause: str) -> list[asyncio.Task[bytes]]:
        """Fail this end's calls with `WorkerLost`. Returns the handlers, which are cancelled."""
        self._closed_by = cause
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result((_Kind.ERROR, pickle.dumps(WorkerLost(cause))))
        for task in self._serving.values():
            task.cancel()
        return list(self._serving.values())

    async def _serve(self, payload: bytes) -> bytes:
        method, arguments = pickle.loads(payload)
        return self._dumps(await self._handlers[method](*arguments))

    def _answer(self, number: int, kind: _Kind, task: asyncio.Task[bytes]) -> None:
        del self._serving[number]
        if kind is _Kind.NOTIFICATION:
            return
        if task.cancelled():
            self._send(_Kind.CANCELLED, number)
        elif (error := task.exception()) is not None:
            self._send(_Kind.ERROR, number, pickle.dumps(_portable(error)))
        else:
            self._send(_Kind.RESULT, number, task.result())

    def _send(self, kind: _Kind, number: int, payload: bytes = b"") -> None:
        if self._closed_by is None:
            self._send_message(_HEADER.pack(kind, number) + payload)


def _portable(error: BaseException) -> UsageError | RunError:
    """The error as one that is sure to unpickle, with its message."""
    for kind in (UsageError, RunError):
        if isinstance(error, kind):
            return kind(str(error))
    return RunError(f"an episode worker failed:\n{''.join(traceback.format_exception(error))}")
