"""The other ranks' side of torchrun: they run what rank 0 sends until it ends the run."""

import atexit
import functools
import logging
import pickle
import signal
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from grpohub.backends.distributed import STOP_SIGNALS, is_lost_connection
from grpohub.backends.links import Link, join_ranks, out_of_sync
from grpohub.backends.rank_messages import Answer, Cancel, EndOfRun, NextRun, Reference, Work
from grpohub.errors import RunError, UsageError, describe

STOPPING_SECONDS = 60
"""How long rank 0 may take from the end of a run that failed to the end of its process."""
_STOPPED = "rank 0 has stopped the run; its output says why."


def serve_rank_zero() -> Any:
    """Work for rank 0 until the run ends, and return the run's result."""
    with _quiet_and_ignoring_signals():
        result = _worker_rank().serve_run()
    if result is None:
        # When this rank ends, torchrun kills rank 0, which may not have printed its error yet.
        atexit.register(_worker_rank().link.wait_until_closed, STOPPING_SECONDS)
        raise RunError(_STOPPED)
    return result


def serve_several_runs() -> None:
    while _worker_rank().next_message().exists:
        serve_rank_zero()


class _WorkerRank:
    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._submitted: dict[int, Future[Any]] = {}
        self._inbox = deque([Future[Any]()])
        """The main thread's messages, and last a future for the one that comes next."""
        self.link = Link(0, join_ranks(), self._receive)
        self.link.start()

    def serve_run(self) -> Any:
        with ExitStack() as stack:
            stack.callback(self._objects.clear)
            while not isinstance(message := self.next_message(), EndOfRun):
                self._do(message, stack)
        return message.result

    def next_message(self) -> Any:
        """A sampler decodes on this thread until the message comes."""
        waiters = (built.wait for built in self._objects.values() if hasattr(built, "wait"))
        message = next(waiters, Future.result)(self._inbox[0])
        if message is None:
            out_of_sync.set()
            raise RunError(_STOPPED)
        self._inbox.popleft()
        return message

    def _do(self, work: Work, stack: ExitStack) -> None:
        (number,) = work.numbers
        try:
            value = self._run(work)
        except Exception as error:
            out_of_sync.set()
            if is_lost_connection(error):
                raise RunError("another rank has ended; see its output.") from error
            self.link.send(Answer(number, error=_as_sent(error)))
            # The other ranks may wait for this one in a collective, so it has to end.
            raise
        if work.kind == "build":
            self._objects[number] = value
            if hasattr(value, "close"):
                stack.callback(value.close)
        self.link.send(Answer(number, value if work.kind == "call" else None))

    def _run(self, work: Work) -> Any:
        function, arguments = pickle.loads(work.pickled)
        objects = self._objects
        return function(*(objects[a.number] if isinstance(a, Reference) else a for a in arguments))

    def _receive(self, message: Work | Cancel | EndOfRun | NextRun | None) -> None:
        if isinstance(message, Cancel):
            if (future := self._submitted.get(message.number)) is not None:
                future.cancel()
        elif isinstance(message, Work) and message.kind == "submit":
            self._submit(message)
        else:
            arriving = self._inbox[-1]
            self._inbox.append(Future())
            arriving.set_result(message)

    def _submit(self, work: Work) -> None:
        try:
            futures = self._run(work)
        except Exception as error:
            for number in work.numbers:
                self.link.send(Answer(number, error=_as_sent(error)))
            return
        for number, future in zip(work.numbers, futures, strict=True):
            self._submitted[number] = future
            future.add_done_callback(functools.partial(self._answer, number))

    def _answer(self, number: int, future: Future[Any]) -> None:
        del self._submitted[number]
        if future.cancelled():
            return
        if error := future.exception():
            self.link.send(Answer(number, error=_as_sent(error)))
        else:
            self.link.send(Answer(number, future.result()))


@functools.cache
def _worker_rank() -> _WorkerRank:
    return _WorkerRank()


def _as_sent(error: BaseException) -> Exception:
    """The error with this rank's number, in a form that is sure to pickle."""
    rank = f"on rank {join_ranks().rank()}"
    if isinstance(error, UsageError):
        return UsageError(f"{rank}, {error}")
    return RunError(f"{rank}, {error if isinstance(error, RunError) else describe(error)}")


@contextmanager
def _quiet_and_ignoring_signals() -> Iterator[None]:
    # torchrun signals all ranks. This one must outlive the signal, for rank 0 to save the run.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    logger = logging.getLogger("grpohub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, handler)
