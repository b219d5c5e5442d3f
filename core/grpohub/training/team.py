"""Several ranks under torchrun. Rank 0 runs the loop; the others only make its trainee's calls."""

from __future__ import annotations

import atexit
import functools
import logging
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import cloudpickle

from grpohub.api.errors import RunError, UsageError
from grpohub.training.measures import as_json, from_json
from grpohub.training.ranks import Rank, own_rank
from grpohub.training.results import Result

if TYPE_CHECKING:
    from grpohub.learning.trainee import Regimen, Trainee
    from grpohub.policy.policy import Policy

PATIENCE = timedelta(days=30)
"""Ranks wait through all rollouts. One that dies is noticed by its closed connection."""


class Team:
    """Rank 0's hold on all ranks."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self._broken = rank, False
        self.result: Result | None = None
        """What the other ranks' `gh.train` returns too."""

    def trainee(
        self,
        load: Callable[[], Policy],
        regimen: Regimen,
        unsharded: Policy,
        undisturbed: Callable[[], AbstractContextManager[None]],
    ) -> Trainee:
        """Stands for one trainee on each rank. `load` gives a policy that is not yet placed."""
        self._undisturbed = undisturbed
        start = functools.partial(_sharded, unsharded=unsharded)
        self._own = self._everywhere("start", (load, regimen), start)
        stand_in: Any = _StandIn(self._call)
        return stand_in

    def _call(self, method: str, *arguments: Any) -> Any:
        # A signal in the middle would leave the ranks out of step, and the run unsaved.
        with self._undisturbed():
            return self._everywhere(method, arguments, getattr(self._own, method))

    def _everywhere(self, name: str, arguments: tuple[Any, ...], here: Callable[..., Any]) -> Any:
        if self._broken:
            raise RunError("the ranks are out of step, and each holds only part of the optimiser.")
        try:
            message = cloudpickle.dumps((name, arguments))
        except Exception as error:
            raise UsageError(
                f"with several ranks, the model's factory and the loss must be picklable: {error}"
            ) from error
        self._broken = True
        with _connected():
            _broadcast(message)
            result = here(*arguments)
        self._broken = False
        return result

    def dismiss(self) -> None:
        if self._broken:  # they are inside a collective, and end when this process does
            return
        result = self.result
        if result is not None:  # episodes may hold anything
            before, after = (e and from_json(as_json(e)) for e in (result.before, result.after))
            result = replace(result, before=before, after=after)
        with suppress(RuntimeError):
            _broadcast(pickle.dumps(("end", result)))


class _StandIn:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)


@contextmanager
def leading() -> Iterator[Team | None]:
    """The team, if torchrun started this process."""
    if (rank := own_rank()) is None:
        yield None
        return
    _join()
    team = Team(rank)
    try:
        yield team
    finally:
        team.dismiss()


def follow() -> Result:
    """What every rank but the first does in place of a run."""
    _join()
    # torchrun signals all ranks. This one must outlive it, for rank 0 to save the run.
    stops = (signal.SIGINT, signal.SIGTERM)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in stops}
    logger = logging.getLogger("grpohub")
    level, trainee = logger.level, None
    logger.setLevel(logging.ERROR)
    try:
        with _connected():
            while (message := pickle.loads(_broadcast(None)))[0] != "end":
                name, arguments = message
                if name == "start":
                    trainee = _sharded(*arguments)
                else:
                    getattr(trainee, name)(*arguments)
    finally:
        logger.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if message[1] is None:
        raise RunError("rank 0 has stopped the run, and says why.")
    return message[1]


def announce_run(follows: bool) -> None:
    """Tell the ranks in `follow_several` whether there is another run."""
    if own_rank():
        _join()
        _broadcast(pickle.dumps(follows))


def follow_several() -> None:
    _join()
    with _connected():
        while pickle.loads(_broadcast(None)):
            follow()


def _sharded(
    load: Callable[[], Policy], regimen: Regimen, unsharded: Policy | None = None
) -> Trainee:
    import torch

    from grpohub.learning.shards import Fsdp
    from grpohub.learning.trainee import Trainee
    from grpohub.policy.memory import memory_for

    policy = load()
    if policy.placement.device.type == "cuda":
        torch.cuda.set_device(policy.placement.device)
    with memory_for("loading"), torch.no_grad():
        shards = Fsdp(policy.model, policy.placement)
        shards.run(policy.probe)
    return Trainee(policy, regimen, shards, unsharded)


@functools.cache
def _join() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        raise UsageError("grpohub starts torch.distributed itself; do not call init_process_group.")
    dist.init_process_group("gloo", timeout=PATIENCE)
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
