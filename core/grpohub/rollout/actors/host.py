"""A worker's end of the channel: it runs and scores the groups that the run gives it."""

import asyncio
import functools
import pickle
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from grpohub.errors import blame
from grpohub.isolation import watchdog
from grpohub.isolation.calls import CLOSING_SECONDS
from grpohub.rollout.actors.channel import Channel
from grpohub.rollout.actors.logs import Forwarding
from grpohub.rollout.actors.packed_envs import PackedEnvs, already_logged
from grpohub.rollout.actors.pickling import dumps_for_run
from grpohub.rollout.actors.surroundings import Surroundings
from grpohub.rollout.environments import build_rollout_env, closing
from grpohub.rollout.groups import LocalGroup, RolloutEnv, yield_to_loop
from grpohub.rollout.packed_requests import pack
from grpohub.rollout.scoring import Outcome
from grpohub.rollout.turn import RolloutPolicy
from grpohub.secrets.redaction import on_new_spellings
from grpohub.types.sampling import Completion, Request
from grpohub.types.trajectory import GroupSpec, PairSpec, PolicyName, TrajectoryGroup

Policies = Mapping[PolicyName, Mapping[str, RolloutPolicy]]


@dataclass
class _Episode:
    channel: Channel
    group: int
    member: int
    turns_without_request: int = 0

    async def before_turn(self) -> None:
        """Lockstep is the run's to keep. It holds back the request, which is tokenized by then."""
        # An agent's calls come from other tasks than its episode's.
        _current_episode.set(self)
        self.turns_without_request += 1
        await yield_to_loop()


_current_episode: ContextVar[_Episode] = ContextVar("current_episode")


class RunsBatcher:
    """Takes the place of the run's `RequestBatcher` in a worker's policies."""

    async def sample(self, request: Request) -> Completion:
        episode = _current_episode.get()
        episode.turns_without_request -= 1
        return await episode.channel.call("sample", episode.group, episode.member, pack(request))


@dataclass
class _RunsSlots:
    """The run gives a group that is being scored one slot, and takes it back with the scores."""

    channel: Channel
    group: int

    async def __aenter__(self) -> None:
        await self.channel.call("take_slot", self.group)

    async def __aexit__(self, *error: object) -> None:
        pass


class Host:
    """Holds the environments, rewards and policies of one worker."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        handlers = {
            "load_envs": self._load_envs,
            "load_policies": self._load_policies,
            "run_episode": self._run_episode,
            "score": self._score,
            "forget": self._forget,
            "compare": self._compare,
        }
        self.channel = Channel(handlers, send, dumps_for_run)  # type: ignore[arg-type]
        self._envs: dict[str, RolloutEnv] = {}
        self._policies: Policies = {}
        self._groups: dict[int, LocalGroup] = {}
        self._open_envs = ExitStack()
        # This is never closed, because the watchdog has to see this process end.
        self._watchdog = ExitStack()
        self._watchdog.enter_context(watchdog.watching("That costs a worker.", is_worker=True))

    async def stop(self) -> None:
        """End the episodes that are running, and close every environment."""
        if handlers := self.channel.close("the run has ended"):
            await asyncio.wait(handlers, timeout=CLOSING_SECONDS)
        with suppress(Exception):
            await asyncio.to_thread(self._open_envs.close)

    async def _load_envs(
        self, surroundings: Surroundings, log_levels: dict[str, int], envs: PackedEnvs
    ) -> None:
        def load() -> None:
            surroundings.enter()
            on_new_spellings(functools.partial(self.channel.notify, "hide"))
            specs = envs.unpack()
            self._open_envs.enter_context(closing(*specs))
            self._envs = {spec.label: build_rollout_env(spec) for spec in specs}

        Forwarding(functools.partial(self.channel.notify, "log")).install(log_levels)
        # A plugin's set-up may wait for the event loop.
        await asyncio.to_thread(load)

    async def _load_policies(self, pickled: bytes) -> None:
        with blame("it cannot load the model's tokenizer"), already_logged():
            self._policies = pickle.loads(pickled)

    async def _run_episode(self, key: int, spec: GroupSpec | None, member: int) -> bool:
        """Only a group's first call has its spec. Returns whether a turn made no request."""
        if spec is not None:
            policy = self._policies[spec.policy][spec.env_label]
            slots = _RunsSlots(self.channel, key)
            self._groups[key] = LocalGroup(spec, self._envs[spec.env_label], policy, slots)
        episode = _Episode(self.channel, key, member)
        await self._groups[key].run_episode(member, episode.before_turn)
        return episode.turns_without_request > 0

    async def _score(self, key: int) -> TrajectoryGroup:
        return await self._groups[key].score()

    async def _forget(self, key: int) -> None:
        self._groups.pop(key, None)

    async def _compare(self, pair: PairSpec) -> Outcome:
        return await self._envs[pair.env_label].scorer.compare(pair)
