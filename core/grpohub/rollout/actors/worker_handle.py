"""The run's end of the channel to one worker."""

import asyncio
from collections import Counter
from typing import Protocol

from grpohub.rollout.actors.channel import Channel
from grpohub.rollout.actors.cluster import Cluster
from grpohub.rollout.actors.frames import Frame
from grpohub.rollout.actors.logs import Line, MergedLog
from grpohub.rollout.actors.pickling import dumps_for_worker
from grpohub.rollout.packed_requests import PackedRequest
from grpohub.secrets.redaction import remember_spellings
from grpohub.types.sampling import Completion


class GroupCalls(Protocol):
    """What a worker asks of the run for one of its groups."""

    async def sample(self, member: int, packed: PackedRequest) -> Completion: ...

    async def take_slot(self) -> None: ...


class WorkerHandle:
    """Asks Ray for an actor on construction. Once it is lost, it stays so."""

    def __init__(self, cluster: Cluster, number: int, cpus: int, merged_log: MergedLog) -> None:
        self._cluster = cluster
        self._number = number
        self._merged_log = merged_log
        handlers = {
            "sample": self._sample,
            "take_slot": self._take_slot,
            "log": self._log,
            "hide": self._hide,
        }
        self.channel = Channel(handlers, self._send, dumps_for_worker)  # type: ignore[arg-type]
        self.groups: dict[int, GroupCalls] = {}
        self.load = Counter[str]()
        """How many groups and pairs it has of each environment."""
        self.place = asyncio.Future[str]()
        """Its machine and its process, once it runs."""
        self.lost = asyncio.Future[str]()
        """Why it was lost."""
        self._silent_seconds = 0
        cluster.send(Frame("start", number, cpus))

    def on_frame(self, frame: Frame) -> None:
        self._silent_seconds = 0
        if frame.kind == "started":
            self.place.set_result(frame.content)
        elif frame.kind == "lost":
            self.stop(frame.content)
        else:
            for message in frame.content:
                self.channel.receive(message)

    def stop(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)
            self.channel.close(cause)
            self._cluster.send(Frame("stop", self._number))

    async def watch(self, patience: float) -> None:
        """Wait until it is lost, and give it up if it is silent for that many seconds."""
        # Time is counted in ticks, so that a suspended run does not take its workers for hung.
        while not self.lost.done():
            await asyncio.wait([self.lost], timeout=1)
            self._silent_seconds += 1
            if self._silent_seconds > patience:
                self.stop(f"it has not answered for {patience:g} s")

    def _send(self, message: bytes) -> None:
        self._cluster.send(Frame("messages", self._number, message))

    async def _sample(self, group: int, member: int, packed: PackedRequest) -> Completion:
        return await self.groups[group].sample(member, packed)

    async def _take_slot(self, group: int) -> None:
        await self.groups[group].take_slot()

    async def _log(self, line: Line) -> None:
        self._merged_log.show(self._number, line)

    async def _hide(self, spellings: set[str]) -> None:
        remember_spellings(spellings)
