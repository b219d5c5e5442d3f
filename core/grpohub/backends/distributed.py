"""Several ranks under torchrun. Rank 0 runs the loop, and the others repeat its backend's calls."""

import atexit
import functools
import logging
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle

from grpohub.backends.ranks import current_rank
from grpohub.errors import RunError, UsageError

Value = TypeVar("Value")
HoldSignals = Callable[[], AbstractContextManager[None]]

COLLECTIVE_TIMEOUT = timedelta(days=30)
"""Ranks wait through all rollouts. One that dies is noticed by its closed connection."""
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)
"""Rank 0 saves the run on these, and the others ignore them. Windows has no SIGHUP."""


class Coordinator:
    """Sends rank 0's calls to the ranks that are in `serve_rank_zero`."""

    def __init__(self, ranks: int, hold_signals: HoldSignals) -> None:
        self.ranks = ranks
        self._hold_signals = hold_signals
        self.result: Any = None
        """What `serve_rank_zero` returns on the other ranks. None makes it raise."""
        self._out_of_sync = False

    def build_on_all_ranks(
        self, build: Callable[[], Any], build_local: Callable[[], Value]
    ) -> Value:
        """Build the backend that later calls go to: by `build_local` here, by `build` elsewhere."""
        return self._run(("build", build), build_local)

    def call_on_all_ranks(self, local: object, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call a method of each rank's backend, and return rank 0's result."""
        # A signal in the middle would leave the ranks out of sync, and the run unsaved.
        with self._hold_signals():
            return self._run((method, arguments), lambda: getattr(local, method)(*arguments))

    def end_run(self) -> None:
        # Ranks that are stuck in a collective end when this process does.
        if not self._out_of_sync:
            with suppress(RuntimeError):
                _broadcast(pickle.dumps(("end", self.result)))

    def _run(self, message: tuple[str, Any], run_local: Callable[[], Value]) -> Value:
        if self._out_of_sync:
            raise RunError("the ranks are out of sync, and each holds only part of the optimizer.")
        pickled = pickle_for_ranks(message)
        self._out_of_sync = True
        with _connected():
            _broadcast(pickled)
            result = run_local()
        self._out_of_sync = False
        return result


def pickle_for_ranks(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(
            f"with several ranks, the model's factory and the loss must be picklable: {error}"
        ) from error


@contextmanager
def coordinating(hold_signals: HoldSignals) -> Iterator[Coordinator | None]:
    """Rank 0's coordinator for one run, if torchrun started this process."""
    rank = current_rank()
    if rank is None:
        yield None
        return
    _join()
    coordinator = Coordinator(rank.count, hold_signals)
    try:
        yield coordinator
    finally:
        coordinator.end_run()


def serve_rank_zero() -> Any:
    """Repeat rank 0's calls to its backend until the run ends, and return the run's result."""
    _join()
    # torchrun signals all ranks. This one must outlive the signal, for rank 0 to save the run.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    logger = logging.getLogger("grpohub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with _connected():
            result = _repeat_calls()
    finally:
        logger.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if result is None:
        raise RunError("rank 0 has stopped the run; its output says why.")
    return result


def announce_run(another: bool) -> None:
    """Tell the ranks in `serve_several_runs` whether there is another run."""
    if current_rank():
        _join()
        _broadcast(pickle.dumps(another))


def serve_several_runs() -> None:
    _join()
    with _connected():
        while pickle.loads(_broadcast(None)):
            serve_rank_zero()


def _repeat_calls() -> Any:
    backend = None
    while True:
        name, payload = pickle.loads(_broadcast(None))
        if name == "end":
            return payload
        if name == "build":
            backend = payload()
        else:
            getattr(backend, name)(*payload)


@functools.cache
def _join() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        raise UsageError("grpohub starts torch.distributed itself; do not call init_process_group.")
    dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
    atexit.register(dist.destroy_process_group)


def _broadcast(message: bytes | None) -> Any:
    import torch.distributed as dist

    box = [message]
    dist.broadcast_object_list(box, src=0)
    return box[0]


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, RunError) or not any(w in str(error) for w in ("gloo", "NCCL")):
            raise
        raise RunError("another rank has ended or cannot be reached; see its output.") from error
