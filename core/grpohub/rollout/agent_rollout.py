"""An episode of an `AgentEnv`, whose program makes the calls that the policy answers."""

import asyncio
import functools
import inspect
import reprlib
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from grpohub.api.agent_env import AgentEnv, Endpoint
from grpohub.api.tool_env import may_block
from grpohub.chat.protocol import RefusedMessages
from grpohub.chat.replies import Reply
from grpohub.endpoint.chat_completions import read_request
from grpohub.endpoint.proxies import exempt_loopback_from_proxies
from grpohub.endpoint.wire_api import PolicyRequest, PolicyResponse, Session
from grpohub.isolation.call_context import current_call
from grpohub.isolation.calls import CLOSING_SECONDS, Caller
from grpohub.isolation.faults import Fault, reward_value
from grpohub.isolation.image_thread import parse_off_loop
from grpohub.rollout.agent_branches import AgentCall, CallTree
from grpohub.rollout.episode import EpisodeConfig, Rollout
from grpohub.rollout.failures import REFUSED_REQUEST_CODES
from grpohub.rollout.observations import checked_solution, with_files_read
from grpohub.rollout.policies import TokenPolicy
from grpohub.rollout.turn import RolloutPolicy, Turn
from grpohub.types.episode import Stop
from grpohub.types.image_parts import image_parts
from grpohub.types.messages import Message, MessageDict, to_dicts, with_system
from grpohub.types.text_limits import MAX_TEXT_BYTES, text_bytes
from grpohub.types.tool_calls import through_first_call
from grpohub.types.trajectory import Owner, SeededTask, Trajectory

if TYPE_CHECKING:
    from grpohub.endpoint.server import AgentServer

_ENDED = "the episode has ended"
_TOO_LONG = "the messages exceed the maximum context length, rollout.max_context"
_starting = asyncio.Lock()
_LONGEST_REFUSAL = 500
MAX_ABANDONED_IN_A_ROW = 64
"""A client that never waits long enough for a reply would otherwise try for ever."""


def _server() -> "AgentServer":
    # Only an agent that asks for an address or a key waits for uvicorn to be imported.
    from grpohub.endpoint.server import agent_server

    return agent_server()


class AgentRollout(Rollout):
    """An agent's episode in progress, which is also the `Connection` behind its `Endpoint`."""

    env: AgentEnv

    def __init__(
        self, config: EpisodeConfig, task: SeededTask, member: int, group_number: int = 0
    ) -> None:
        super().__init__(config, task, member, group_number)
        self._loop = asyncio.get_running_loop()
        self._tree = CallTree()
        self._turns_started = 0
        self._abandoned_turns: list[int] = []
        """The numbers of turns whose callers stopped waiting, which later calls take again."""
        self._abandoned_in_a_row = 0
        self._in_flight: set[asyncio.Task[PolicyResponse]] = set()
        self._limit: asyncio.Future[Stop] = self._loop.create_future()
        """The limit that ends the episode, or the policy's failure."""
        self._last_call_overflowed = False
        self._last_refusal: Endpoint.Error | None = None
        """Why the endpoint could not serve a request, if no call has come since."""
        self._is_over = False
        self._keys: dict[str, str] = {}
        self._keys_lock = threading.Lock()
        self._roles = {""}
        self._role_rewards: dict[str, float] = {}
        self._result: str | None = None
        self._pause_time_limit: Callable[[], AbstractContextManager[None]] = nullcontext
        # The agent may occupy the environment's own thread while it waits for `solve`.
        self._solver = Caller(config.timeout)

    async def run_turns(
        self, policy: RolloutPolicy, before_turn: Callable[[], Awaitable[None]]
    ) -> None:
        """Run the agent until it returns, raises, hangs or passes the limit on turns."""
        self._policy = policy
        self._before_turn = before_turn
        exempt_loopback_from_proxies()
        # Agents start one at a time. Hundreds that set up their clients in one pass of the event
        # loop would hold it for longer than a client waits for its connection.
        async with _starting:
            await asyncio.sleep(0)
        agent = asyncio.create_task(self._run_agent())
        either: list[asyncio.Future[Any]] = [agent, self._limit]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await self._stop(agent)
        if self._limit.done() and self._limit.result() == "timeout":
            await self._end_unanswered()
        elif self._last_call_overflowed and not self._has_reply():
            self._end_without_room()
        elif self._limit.done():
            await self._end_at_limit(self._limit.result())
        elif self._last_call_overflowed and agent.exception():
            # The model's own replies may have filled the context, so the episode is scored.
            await self._end_at_limit("max_context")
        else:
            async with self._ending_on_fault("run"):
                self._result = agent.result()
                self.stop = "terminated"

    def trajectory(self) -> Trajectory:
        calls = self._tree.calls
        last_calls = self._tree.last_calls()
        self.replies = [call.reply for call in calls if call.reply]
        if calls:
            self.messages = calls[-1].conversation
        episode = super().trajectory().episode
        reply = self.replies[-1].text if self.replies else ""
        if self._result is not None and self._result != reply:
            reply = self._result
            episode = replace(episode, raw_reply=reply)
        episode = replace(
            episode,
            reply=reply,
            conversations=[to_dicts(call.conversation) for call in last_calls],
            roles=[call.role for call in last_calls],
            role_rewards=self._role_rewards,
        )
        return Trajectory(episode, *self._tree.tokens(), self._failure)

    def base_url(self) -> str:
        return _server().base_url

    def api_key(self, role: str) -> str:
        with self._keys_lock:
            if role not in self._keys and not self._is_over:
                self._keys[role] = self._issue_key(role)
            return self._keys.get(role, "ended")

    def add_role(self, role: str) -> None:
        self._roles.add(role)

    async def chat(self, role: str, body: Mapping[str, Any]) -> MessageDict:
        request = await parse_off_loop(self._read, body, bool(image_parts(body["messages"])))
        answering = self._answer(role, request)
        if asyncio.get_running_loop() is self._loop:
            answer = await answering
        else:
            answer = await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(answering, self._loop)
            )
        return answer.message.to_dict()

    def _issue_key(self, role: str) -> str:
        from grpohub.endpoint.server import Agent

        session = Session(
            ask_policy=functools.partial(self._answer, role),
            count_tokens=functools.partial(self._count_tokens, role),
        )
        runs_on_loop = not may_block(self.env, "run")
        return _server().issue_key(Agent(session, self.task.id, runs_on_loop, self._note_refusal))

    def _note_refusal(self, error: Endpoint.Error) -> None:
        if error.code in REFUSED_REQUEST_CODES:
            self._last_refusal = error

    def _read(self, body: Mapping[str, Any]) -> PolicyRequest:
        """The only files that it reads are those that the task's own prompt names."""
        try:
            messages = with_files_read(body["messages"], self._original_task.prompt)
            return read_request({**body, "messages": messages})
        except (Endpoint.Error, ValueError) as error:
            code = error.code if isinstance(error, Endpoint.Error) else "invalid_request"
            raise Endpoint.Error(f"task {self.task.id!r}: {error}", code) from None

    def _has_reply(self) -> bool:
        return bool(self._tree.calls)

    async def _end_unanswered(self) -> None:
        async with self._ending_on_fault("run"):
            raise Fault(
                f"it stopped waiting for {MAX_ABANDONED_IN_A_ROW} replies in a row; give its "
                "client a longer timeout",
                timed_out=True,
            )

    async def _run_agent(self) -> str | None:
        def start() -> Any:
            self._pause_time_limit = current_call.get().pause_time_limit
            return self.env.run(Endpoint(self))

        blocking = may_block(self.env, "run")
        try:
            result = await self._caller.call(start, blocking=blocking, restart_after_pause=True)
        except Fault as fault:
            if self._last_refusal is None or fault.timed_out:
                raise
            # Not every client's error shows that it is a refusal, and a child process has none.
            reason = str(self._last_refusal)[:_LONGEST_REFUSAL]
            note = "" if reason in str(fault) else f"; its last request was refused: {reason}"
            raise Fault(f"{fault}{note}") from self._last_refusal
        if not isinstance(result, str | None):
            raise Fault(f"it returned {reprlib.repr(result)}, not a string or None")
        return result

    async def _stop(self, agent: asyncio.Task[str | None]) -> None:
        with self._keys_lock:
            self._is_over = True
        for key in self._keys.values():
            _server().revoke(key)
        self._solver.release()
        if agent.cancel():
            self._caller.interrupt()
        # Nothing else reads the error of an agent that was stopped.
        agent.add_done_callback(lambda _: agent.cancelled() or agent.exception())
        for task in self._in_flight:
            task.cancel()
        if unfinished := [task for task in (agent, *self._in_flight) if not task.done()]:
            await asyncio.wait(unfinished, timeout=CLOSING_SECONDS)

    async def _answer(self, role: str, request: PolicyRequest) -> PolicyResponse:
        """Answer one call. The agent's time limit does not run while it waits."""
        if self._is_over or self._limit.done():
            # An agent that retries at once must not keep the event loop to itself.
            await asyncio.sleep(0.1)
            raise Endpoint.Error(_ENDED, "episode_ended")
        self._last_refusal = None
        with self._pause_time_limit():
            number = await self._free_turn()
            task = asyncio.create_task(self._take_turn(role, request, number))
            self._in_flight.add(task)
            task.add_done_callback(functools.partial(self._on_turn_done, number))
            try:
                return await task
            except asyncio.CancelledError:
                caller = asyncio.current_task()
                if caller and caller.cancelling():
                    raise
                if not self._is_over:
                    # The sampler has closed, so the run is stopping and the agent is not at fault.
                    self._limit.cancel()
                raise Endpoint.Error(_ENDED, "episode_ended") from None

    async def _free_turn(self) -> int:
        """The number of the turn that a new call takes. Past the limit, the call is refused."""
        while not self._abandoned_turns:
            if self._turns_started < self._config.max_turns:
                self._turns_started += 1
                return self._turns_started - 1
            if not self._in_flight:
                raise await self._refuse_at_limit("max_turns")
            # A client's retry can arrive before the news that it dropped the first attempt.
            await asyncio.wait(self._in_flight, return_when=asyncio.FIRST_COMPLETED)
        if self._is_over or self._limit.done():
            raise Endpoint.Error(_ENDED, "episode_ended")
        return self._abandoned_turns.pop()

    def _on_turn_done(self, number: int, task: asyncio.Task[PolicyResponse]) -> None:
        self._in_flight.discard(task)
        if not task.cancelled():
            self._abandoned_in_a_row = 0
            return
        self._abandoned_turns.append(number)
        self._abandoned_in_a_row += 1
        # Overlapping calls may all be dropped at once, which is a single attempt.
        attempts = self._abandoned_in_a_row - len(self._abandoned_turns) + 1
        if attempts >= MAX_ABANDONED_IN_A_ROW and not (self._is_over or self._limit.done()):
            self._limit.set_result("timeout")

    async def _refuse_at_limit(self, limit: Stop) -> Endpoint.Error:
        # The calls that are within the limit still get their replies.
        if self._in_flight:
            await asyncio.wait(self._in_flight)
        if not self._limit.done():
            self._limit.set_result(limit)
        return Endpoint.Error(f"the episode has reached its limit, {limit}", limit)

    def _new_call(self, role: str, request: PolicyRequest) -> AgentCall:
        messages = with_system(self._config.system, request.messages)
        return self._tree.start(role, messages, request.tools, request.reply_format.json_schema)

    async def _count_tokens(self, role: str, request: PolicyRequest) -> int:
        """The length of the prompt that this call would be sampled from. It costs no turn."""
        if text_bytes(request.messages) > MAX_TEXT_BYTES:
            raise Endpoint.Error(_TOO_LONG, "context_length_exceeded")
        call = self._new_call(role, request)
        call.copy_tokens()
        try:
            return self._policy.count_tokens(self._turn_of(call, request, self._turns_started))
        except RefusedMessages as error:
            raise Endpoint.Error(str(error)) from None

    async def _take_turn(self, role: str, request: PolicyRequest, number: int) -> PolicyResponse:
        call = self._new_call(role, request)
        call.take_tokens()
        turn = self._turn_of(call, request, number)
        reply = await self._ask_policy(turn)
        stop_string = self._stop_string_of(reply, request.stop)
        text = reply.text
        for stop in request.stop:
            text = text.partition(stop)[0]
        if not request.reply_format.parallel_tool_calls:
            text = through_first_call(text)
        reply = replace(reply, text=text)
        self._tree.finish(call, turn, reply, turn.as_message(reply))
        sampled = call.model_call
        prompt_tokens = sampled.start if sampled else self._policy.count_tokens(turn)
        return PolicyResponse(
            message=call.continuation,
            cut_off=reply.cut_off,
            stop_string=stop_string,
            prompt_tokens=prompt_tokens,
            completion_tokens=len(reply.ids) or reply.token_count,
            reasoning_tokens=self._reasoning_tokens(reply),
        )

    def _reasoning_tokens(self, reply: Reply) -> int:
        if not (reply.reasoning and isinstance(self._policy, TokenPolicy)):
            return 0
        codec = self._policy.chat.codec
        # A prefill's thinking was not sampled.
        return min(len(codec.encode(reply.reasoning, continues=True)), len(reply.ids))

    def _stop_string_of(self, reply: Reply, stops: Sequence[str]) -> str | None:
        written = reply.text
        if stops and isinstance(self._policy, TokenPolicy):
            # A sampled reply's text has already been cut before the string.
            written = self._policy.chat.codec.decode(reply.ids)
        return min((stop for stop in stops if stop in written), key=written.index, default=None)

    def _turn_of(self, call: AgentCall, request: PolicyRequest, number: int) -> Turn:
        return Turn(
            rollout=self,
            number=number,
            seed=self.turn_seed(number),
            is_last=self.is_last_turn(number),
            messages=call.messages,
            tools=call.tools,
            prefill=call.prefill,
            solve=functools.partial(self._solve_call, call.messages),
            tokens=call.tokens,
            stop=request.stop,
            max_tokens=request.max_tokens,
            reply_format=request.reply_format,
        )

    async def _ask_policy(self, turn: Turn) -> Reply:
        await self._before_turn()
        try:
            is_huge = text_bytes(turn.messages) > MAX_TEXT_BYTES
            reply = "max_context" if is_huge else await self._policy.reply(turn)
        except RefusedMessages as error:
            raise Endpoint.Error(str(error)) from None
        except Exception as error:
            # The policy's failure is the run's, and the agent must not be able to swallow it.
            if not self._limit.done():
                self._limit.set_exception(error)
            raise Endpoint.Error("the policy failed", "policy_failed") from None
        self._last_call_overflowed = reply == "max_context"
        if isinstance(reply, Reply):
            return reply
        if reply == "max_context":
            raise Endpoint.Error(_TOO_LONG, "context_length_exceeded")
        # Two calls that both reach the limit must not wait for each other.
        self._in_flight -= {asyncio.current_task()}
        raise await self._refuse_at_limit(reply)

    async def _solve_call(self, messages: list[Message]) -> str | None:
        solve = self.env.solve
        if inspect.signature(solve).parameters:
            solve = functools.partial(solve, to_dicts(messages))
        reply = await self._solver.call(solve, blocking=may_block(self.env, "solve"))
        return checked_solution(reply)

    def _replies_with_tools(self) -> list[Reply]:
        return [call.reply for call in self._tree.calls if call.tools and call.reply]

    def _keep_results(self) -> None:
        super()._keep_results()
        self._info = dict(self.env.info)
        if self.env.gave_up is True:
            self._failure = Owner.REPLY
        for role, reward in self.env.role_rewards.items():
            if not role or role not in self._roles:
                raise Fault(f"role_rewards has {role!r}, which was never given to `as_role`")
            self._role_rewards[role] = reward_value(reward, f"role_rewards[{role!r}]")
        self._metrics["branches"] = len(self._tree.last_calls())
        for role in sorted(self._roles - {""}):
            self._metrics[f"role_rewards/{role}"] = self._role_rewards.get(role, 0.0)
