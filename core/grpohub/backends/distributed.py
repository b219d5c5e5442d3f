"""Rank 0's side of torchrun: it runs the loop, and builds and calls objects on all ranks."""

import functools
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import cloudpickle

from grpohub.backends.links import CLOSING_SECONDS, Link, join_ranks, out_of_sync
from grpohub.backends.rank_messages import Answer, Cancel, EndOfRun, NextRun, Reference, Work
from grpohub.backends.ranks import current_rank
from grpohub.errors import RunError, UsageError

Value = TypeVar("Value")
HoldSignals = Callable[[], AbstractContextManager[None]]

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)
"""Rank 0 saves the run on these, and the others ignore them. Windows has no SIGHUP."""

_numbers = itertools.count()


@dataclass(frozen=True)
class OnRanks(Generic[Value]):
    """An object of which each rank has its own. As an argument, it stands for that one."""

    local: Value
    reference: Reference


class Coordinator:
    """Runs functions on this rank and on those that are in `serve_rank_zero`."""

    def __init__(self, hold_signals: HoldSignals) -> None:
        self._others = _other_ranks()
        self.ranks = 1 + len(self._others)
        self._hold_signals = hold_signals
        self.result: Any = None
        """What `serve_rank_zero` returns on the other ranks. None makes it raise."""

    def build(self, build: Callable[..., Value], *arguments: Any) -> OnRanks[Value]:
        """Have every rank build an object.

        Another rank calls its `close` when the run ends, and idles in its `wait`, if it has those.
        """
        number = next(_numbers)
        return OnRanks(self._run("build", number, build, arguments)[0], Reference(number))

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Run the function on every rank, and return this one's result."""
        return self.gather(functools.partial(_on_first_rank, function), *arguments)[0]

    def gather(self, function: Callable[..., Value], *arguments: Any) -> list[Value]:
        """Run the function on every rank, and return their results in order."""
        # A signal in the middle would leave the ranks out of sync, and the run unsaved.
        with self._hold_signals():
            return self._run("call", next(_numbers), function, arguments)

    def submit(
        self, rank: int, count: int, function: Callable[..., list[Future[Value]]], *arguments: Any
    ) -> list[Future[Value]]:
        """The `count` futures that the function returns on another rank. Any thread may call it."""
        numbers = [next(_numbers) for _ in range(count)]
        return self._others[rank - 1].start(Work("submit", numbers, _pickled(function, arguments)))

    def end_run(self) -> None:
        # Ranks that are stuck in a collective end when this process does.
        if not out_of_sync.is_set():
            for other in self._others:
                other.link.send(EndOfRun(self.result))

    def _run(
        self,
        kind: Literal["build", "call"],
        number: int,
        function: Callable[..., Value],
        arguments: tuple[Any, ...],
    ) -> list[Value]:
        if out_of_sync.is_set():
            raise RunError("an earlier failure has left the ranks out of sync.")
        work = Work(kind, [number], _pickled(function, arguments))
        out_of_sync.set()
        answers = [other.start(work)[0] for other in self._others]
        try:
            result = function(*(a.local if isinstance(a, OnRanks) else a for a in arguments))
        except RuntimeError as error:
            if not is_lost_connection(error):
                raise
            raise _why_a_rank_ended(answers) from error
        results = [result, *(answer.result() for answer in answers)]
        out_of_sync.clear()
        return results


class _OtherRank:
    """The answers that one rank still owes."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._lock = threading.Lock()
        self._owed: dict[int, Future[Any]] = {}
        self._has_ended = False
        self.link = Link(number, join_ranks(), self._receive)
        self.link.start()

    def start(self, work: Work) -> list[Future[Any]]:
        futures = {number: Future[Any]() for number in work.numbers}
        with self._lock:
            self._owed |= futures
        for number, future in futures.items():
            future.add_done_callback(functools.partial(self._forget, number))
        self.link.send(work)
        if self._has_ended:
            self._receive(None)
        return list(futures.values())

    def _forget(self, number: int, future: Future[Any]) -> None:
        with self._lock:
            del self._owed[number]
        if future.cancelled():
            self.link.send(Cancel(number))

    def _receive(self, answer: Answer | None) -> None:
        if answer is None:
            with self._lock:
                self._has_ended = True
                numbers = list(self._owed)
            ended = f"rank {self._number} has ended or cannot be reached; see its output."
            for number in numbers:
                self._receive(Answer(number, error=RunError(ended)))
        elif (future := self._owed.get(answer.number)) is not None:
            # Another thread may cancel the future at any moment.
            with suppress(InvalidStateError):
                if answer.error is None:
                    future.set_result(answer.value)
                else:
                    future.set_exception(answer.error)


@contextmanager
def coordinating(hold_signals: HoldSignals) -> Iterator[Coordinator | None]:
    """Rank 0's coordinator for one run, if torchrun started this process."""
    if current_rank() is None:
        yield None
        return
    coordinator = Coordinator(hold_signals)
    try:
        yield coordinator
    finally:
        coordinator.end_run()


def announce_run(another: bool) -> None:
    """Tell the ranks in `serve_several_runs` whether there is another run."""
    if current_rank():
        for other in _other_ranks():
            other.link.send(NextRun(another))


def pickle_for_ranks(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(
            f"with several ranks, the model's factory and the loss must be picklable: {error}"
        ) from error


def is_lost_connection(error: BaseException) -> bool:
    """torch has no exception class for a collective whose other side has ended."""
    return not isinstance(error, RunError) and any(w in str(error) for w in ("gloo", "NCCL"))


@functools.cache
def _other_ranks() -> list[_OtherRank]:
    return [_OtherRank(number) for number in range(1, join_ranks().size())]


def _pickled(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    sent = [a.reference if isinstance(a, OnRanks) else a for a in arguments]
    return pickle_for_ranks((function, sent))


def _on_first_rank(function: Callable[..., Value], *arguments: Any) -> Any:
    """The function's result, which the other ranks need not send."""
    result = function(*arguments)
    return None if join_ranks().rank() else result


def _why_a_rank_ended(answers: list[Future[Any]]) -> BaseException:
    """The error that a rank sent before it ended, rather than those of the ranks that lost it."""
    done, _ = wait(answers, CLOSING_SECONDS, return_when="FIRST_EXCEPTION")
    errors = (answer.exception() for answer in answers if answer in done)
    unknown = RunError("another rank has ended or cannot be reached; see its output.")
    return next(filter(None, errors), unknown)
