"""Running one episode: the loop between an environment and a policy."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from grpohub.api.env import Env
from grpohub.api.tool_env import ToolEnv, may_block, may_have_servers, start_servers, stop_servers
from grpohub.chat.replies import Reply
from grpohub.chat.token_history import TokenHistory
from grpohub.errors import RunError, UsageError, describe
from grpohub.isolation.call_limit import PluginInfo
from grpohub.isolation.calls import CLOSING_SECONDS, Caller
from grpohub.isolation.event_loop import submit
from grpohub.isolation.faults import Fault, FaultLog, finite, reward_value
from grpohub.rollout.failures import owner_of
from grpohub.rollout.global_random import EpisodeRandom, SeedDetector
from grpohub.rollout.observations import (
    as_messages,
    checked_solution,
    snapshot,
    unpack,
)
from grpohub.rollout.turn import NoReply, RolloutPolicy, Turn
from grpohub.types.episode import Attachment, Episode, Stop
from grpohub.types.image_parts import image_parts
from grpohub.types.messages import Message, prefill_of, to_dicts, with_system
from grpohub.types.seeds import derive
from grpohub.types.task_images import copy_task
from grpohub.types.text_limits import MAX_TEXT_BYTES, over_limit, text_bytes
from grpohub.types.tool_calls import read_calls
from grpohub.types.trajectory import Owner, SeededTask, Trajectory


async def run_episode(
    rollout: "Rollout", policy: RolloutPolicy, before_turn: Callable[[], Awaitable[None]]
) -> Trajectory:
    """Reset the environment, run its turns with the policy, and close it."""
    try:
        await rollout.reset()
        if rollout.stop is None:
            await rollout.run_turns(policy, before_turn)
    except NoReply as error:
        rollout.end_without_reply(error)
    finally:
        await _close_even_if_cancelled(rollout)
    return rollout.trajectory()


def reset_only(config: "EpisodeConfig", task: SeededTask) -> "Rollout":
    """A rollout that was reset and closed at once, which shows its first messages and its tools."""
    rollout = Rollout(config, task, member=0)

    async def reset_and_close() -> None:
        try:
            await rollout.reset()
        finally:
            await rollout.close()

    submit(reset_and_close()).result()
    return rollout


async def _close_even_if_cancelled(rollout: "Rollout") -> None:
    closing = asyncio.create_task(rollout.close())
    try:
        await asyncio.shield(closing)
    except asyncio.CancelledError:
        await asyncio.wait([closing], timeout=CLOSING_SECONDS)
        raise


@dataclass(frozen=True)
class EpisodeConfig:
    """What all episodes of one environment have in common."""

    label: str
    build: Callable[[], Env]
    build_may_block: bool
    max_turns: int
    timeout: float
    system: str | None = None
    token_limit: int | None = None
    is_agent: bool = False
    faults: FaultLog = field(default_factory=FaultLog)

    @functools.cached_property
    def seed_detector(self) -> SeedDetector:
        return SeedDetector(self.label)


class Rollout:
    """An episode in progress, with its own instance of the environment.

    It is over once `stop` is set. A fault of the environment ends it, and is not raised.
    """

    env: Env

    def __init__(
        self, config: EpisodeConfig, task: SeededTask, member: int, group_number: int = 0
    ) -> None:
        """`member` is the episode's index in its group."""
        self.task = task.task
        self.task_number = task.number
        self.group_number = group_number
        self.member = member
        self.messages: list[Message] = []
        self.replies: list[Reply] = []
        self.tools: list[dict[str, Any]] = []
        self.stop: Stop | None = None
        self.step_rewards: list[float] = []
        self.final_observation: Any = None
        """The observation of the step that ended the episode, which no model sees."""
        self.server_error: UsageError | RunError | None = None
        """Why its MCP servers did not start."""
        self._config = config
        self._random = EpisodeRandom(config.seed_detector)
        self._tokens: TokenHistory | None = None
        self._prefill: str | None = None
        self._seed_key = task.seed_key
        self._left_open = ExitStack()
        self._caller = Caller(
            config.timeout,
            _plugin_info(config.label),
            keep_thread=True,
            at_episode_end=self._left_open.callback,
        )
        self._info: dict[str, Any] = {}
        # A call that timed out may go on changing `task` and `_info`, so these take their place.
        self._original_task = task.task
        self._info_snapshot: dict[str, Any] = {}
        self._metrics: dict[str, float] = {}
        self._attachments: dict[str, Attachment] = {}
        self._error: str | None = None
        self._failure: Owner | None = None
        self._is_open = False

    def turn_seed(self, number: int) -> int:
        return derive(*self._seed_key, self.member, number)

    def is_last_turn(self, number: int) -> bool:
        return number + 1 >= self._config.max_turns

    async def reset(self) -> None:
        def build() -> None:
            # The task is copied, so that what one episode does to it cannot reach the next.
            self.task = copy_task(self.task)
            self.env = self._config.build()
            self._is_open = True

        async def reset() -> Any:
            seed = derive(*self._seed_key)
            call = functools.partial(self.env.reset, seed=seed, options={"task": self.task})
            return await self._caller.call(call, blocking=may_block(self.env, "reset"))

        async with self._ending_on_fault("reset"):
            has_images = bool(image_parts(self.task.prompt))
            await self._caller.call(build, blocking=self._config.build_may_block or has_images)
            result = await self._random.reset(reset)
            observation, _ = unpack(result, "observation", "info")
            messages = await as_messages(observation, self.task.id)
            self.messages = with_system(self._config.system, messages)
            if not self.messages:
                raise Fault("the first observation holds no message")
            if (size := text_bytes(self.messages)) > MAX_TEXT_BYTES:
                raise Fault(over_limit("the first observation", size))
            self._prefill = prefill_of(self.messages)
            if may_have_servers(self.env):
                start = functools.partial(self._start_servers, self.env)
                await self._caller.call(start, blocking=False)
            self.tools = getattr(self.env, "tool_schemas", [])

    async def run_turns(
        self, policy: RolloutPolicy, before_turn: Callable[[], Awaitable[None]]
    ) -> None:
        """Ask the policy and step, until the episode ends."""
        while self.stop is None:
            await before_turn()
            turn = self._next_turn()
            reply = await policy.reply(turn)
            if isinstance(reply, Reply):
                await self._take_reply(turn, reply)
            elif reply == "max_context" and not self.replies:
                self._end_without_room()
            else:
                await self._end_at_limit(reply)

    def end_without_reply(self, error: NoReply) -> None:
        self.stop = "error"
        self._error = self._config.faults.report("the endpoint", Fault(str(error)))
        self._failure = Owner.WORLD if error.is_transient else Owner.SETUP

    async def close(self) -> None:
        try:
            if not self._is_open:
                return
            self._is_open = False
            await stop_servers(self.env)
            if self._caller.is_blocked and may_block(self.env, "close"):
                await self._caller.call_when_unblocked(self.env.close)
            else:
                await self._call("close")
        except Fault as fault:
            # The episode itself is complete, so it still counts.
            self._config.faults.report("the environment's close", fault)
        finally:
            self._caller.release()
            self._left_open.close()

    def trajectory(self) -> Trajectory:
        """The finished episode, not yet scored."""
        assert self.stop is not None
        last = self.replies[-1] if self.replies else Reply("")
        token_counts = (len(reply.ids) or reply.token_count for reply in self.replies)
        episode = Episode(
            task=self.task,
            messages=to_dicts(self.messages),
            reply=last.text,
            reasoning=last.reasoning,
            info=self._info,
            step_rewards=self.step_rewards,
            metrics=self._metrics,
            attachments=self._attachments,
            turn_tokens=[count for count in token_counts if count],
            completion_ids=[token for reply in self.replies for token in reply.ids],
            token_limit=self._config.token_limit,
            cut_off=any(reply.cut_off for reply in self.replies),
            stop=self.stop,
            error=self._error,
            raw_reply=last.raw or last.text,
            turn_limit=self._config.max_turns,
        )
        if self._tokens is None:
            return Trajectory(episode, failure=self._failure)
        return Trajectory(episode, self._tokens.branches, self._tokens.calls, self._failure)

    async def _start_servers(self, env: ToolEnv) -> None:
        try:
            toolset = await start_servers(env, self._config.timeout)
        except (UsageError, RunError) as error:
            self.server_error = error
            raise
        if toolset is not None:
            self._caller.server_cpu_seconds = toolset.cpu_seconds

    def _has_reply(self) -> bool:
        return bool(self.replies)

    def _next_turn(self) -> Turn:
        return Turn(
            rollout=self,
            number=len(self.replies),
            seed=self.turn_seed(len(self.replies)),
            is_last=self.is_last_turn(len(self.replies)),
            messages=self.messages,
            tools=self.tools,
            prefill=self._prefill,
            solve=self._solve,
            tokens=self._tokens,
        )

    async def _solve(self) -> str | None:
        return checked_solution(await self._call("solve"))

    async def _call(self, method: str, *arguments: Any) -> Any:
        call = functools.partial(getattr(self.env, method), *arguments)
        async with self._random.in_use():
            return await self._caller.call(call, blocking=may_block(self.env, method))

    async def _take_reply(self, turn: Turn, reply: Reply) -> None:
        self._tokens = turn.tokens
        if self._prefill is not None:
            # The reply has the prefill's text, so it takes that message's place.
            self.messages.pop()
            self._prefill = None
        observation_start = len(self.messages) + 1
        async with self._ending_on_fault("step"):
            await self._step(turn, reply)
        if self.stop is None and len(self.replies) >= self._config.max_turns:
            await self._end_at_limit("max_turns")
        if self.stop is None and text_bytes(self.messages[observation_start:]) > MAX_TEXT_BYTES:
            await self._end_at_limit("max_context")

    async def _step(self, turn: Turn, reply: Reply) -> None:
        self.messages.append(turn.as_message(reply))
        self.replies.append(reply)
        result = await self._call("step", reply.text)
        names = ("observation", "reward", "terminated", "truncated", "info")
        observation, reward, terminated, truncated, self._info = unpack(result, *names)
        self.step_rewards.append(reward_value(reward, "its reward"))
        if terminated or truncated:
            self.stop = "terminated" if terminated else "truncated"
        else:
            self._info_snapshot = snapshot(self._info)
        if self.stop is None and len(self.replies) < self._config.max_turns:
            added = await as_messages(observation, self.task.id)
            self.messages += added
            self._prefill = prefill_of(added)
        elif self.tools and isinstance(observation, list):
            # Every tool call keeps its result, although the model will not see it.
            added = await as_messages(observation, self.task.id)
            self.messages += [message for message in added if message.role == "tool"]
        else:
            self.final_observation = observation

    def _end_without_room(self) -> None:
        """The model never got to reply, so a score would say nothing about it."""
        self.stop = "max_context"
        self._error = "the prompt leaves no room for the first reply within rollout.max_context"
        self._failure = Owner.SETUP

    async def _end_at_limit(self, limit: Stop) -> None:
        async with self._ending_on_fault("on_end"):
            self.stop = limit
            reward = await self._call("on_end", limit)
            if reward is not None:
                self.step_rewards.append(reward_value(reward, "its reward"))

    def _keep_results(self) -> None:
        self._attachments = dict(self.env.attachments)
        # A metric is only logged, so one that is not a number must not cost the episode.
        for name, value in self.env.metrics.items():
            try:
                self._metrics[str(name)] = finite(value, "it")
            except Fault as fault:
                self._config.faults.report(f"the metric {name!r} is left out", fault)
        if replies := self._replies_with_tools():
            calls = sum(len(read_calls(reply.text)) for reply in replies)
            self._metrics.setdefault("tool_calls", calls)

    def _replies_with_tools(self) -> list[Reply]:
        """The replies in which the model could call a tool."""
        return self.replies if self.tools else []

    @asynccontextmanager
    async def _ending_on_fault(self, method: str) -> AsyncIterator[None]:
        try:
            yield
            if self.stop is not None:
                self._keep_results()
        except Exception as error:
            fault = error if isinstance(error, Fault) else Fault(describe(error))
            self.stop = "timeout" if fault.timed_out else "error"
            self._error = self._config.faults.report(f"the environment's {method}", fault)
            self._failure = owner_of(fault, saw_reply=self._has_reply(), is_agent=method == "run")
            if fault.timed_out:
                self.task = copy_task(self._original_task)
                self._info = self._info_snapshot


def _plugin_info(label: str) -> PluginInfo:
    advice = "To contain work that can spin or crash, run it through gh.isolated."
    return PluginInfo(f"the environment {label!r}", "rollout.timeout", advice)
