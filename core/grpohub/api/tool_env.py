"""Environments in which the model calls tools."""

import asyncio
import functools
import inspect
import reprlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeGuard

from grpohub.api import python_tool
from grpohub.api.agent_env import AgentEnv
from grpohub.api.env import Env, EnvConfig
from grpohub.api.mcp.entries import read_entries
from grpohub.api.mcp.toolset import Answer, Toolset
from grpohub.api.tool_schemas import Tool, tools_of
from grpohub.errors import ToolError, UsageError, did_you_mean
from grpohub.isolation.call_context import current_call, pause_timeout
from grpohub.isolation.python_session import MAX_HOST_CALLS, PythonSession
from grpohub.types.content import MAX_IMAGES, Content
from grpohub.types.images import Image
from grpohub.types.messages import MessageDict, Observation
from grpohub.types.tool_calls import Call, call_id, read_calls, write_call
from grpohub.types.tool_results import ToolResult, mark, with_images

_BASE_MODULES = ("gymnasium.core", Env.__module__, AgentEnv.__module__, __name__)
"""The methods that environments inherit from these return at once."""
_START_SECONDS_BY_HAND = 300.0


class ToolEnv(Env):
    """Turns the methods marked `@tool` into tools.

    A tool's result goes to the model as text, or as JSON if it is not a string, and the pictures in
    it go as pictures. If a tool or `on_reply` is `async def`, `step` returns a coroutine.
    """

    max_calls = 64
    """The limit on tool calls in an episode. Reaching it truncates it, and calls `on_end`."""
    max_calls_per_turn = 8
    max_result_chars = 8000
    programmatic = False
    """If True, the model gets the one tool `python`, in which the tools are functions."""
    mcp_servers: Sequence[Mapping[str, Any]] | Mapping[str, Any] = ()
    """Each is `{"command", "args", "env"}` or `{"url", "headers"}`. It is read after `reset`."""
    # Private names are mangled, because subclasses use the likes of `_answer` and `_count`.
    __final_reward: float | None
    """The step reward that was given to `end`, or None while the episode goes on."""
    __session: PythonSession | None
    __toolset: Toolset | None = None
    __is_in_episode = False

    def __init__(self, config: EnvConfig | None = None) -> None:
        super().__init__(config)
        cls: type = type(self)
        self.__tools = tools_of(cls)
        taken = {*dir(ToolEnv), *vars(self), "task", "info"}
        if clash := taken.intersection(self.__tools):
            raise UsageError(f"a tool cannot be called {clash.pop()!r}, which ToolEnv uses itself.")
        # A mistake is refused now, unless the servers are a property, which may need the task.
        if not _computes_servers(self):
            read_entries(self.mcp_servers)
        self.__begin_episode()

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """The tools in OpenAI's form."""
        tools = self.__all_tools()
        # The servers are only asked, because `reset` may still choose others for the episode.
        if self.__toolset is None and (entries := read_entries(self.mcp_servers)):
            toolset = Toolset(entries, tools, self.programmatic, _START_SECONDS_BY_HAND)
            try:
                tools = tools | toolset.tools.result()
            finally:
                toolset.close().result()
        return [tool.schema for tool in self.__offered(tools).values()]

    @staticmethod
    def write_call(name: str, /, **arguments: Any) -> str:
        """A call as reply text, for `solve` and for tests. Join several with line breaks."""
        return write_call(name, arguments)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        ToolEnv.close(self)
        start = super().reset(seed=seed, options=options)
        self.__begin_episode()
        self.__is_in_episode = True
        return start

    def close(self) -> None:
        """Stop the MCP servers. A run does that itself, also if this is overridden."""
        if stopped := self._stop_mcp_servers():
            stopped.result()

    def end(self, reward: float = 0.0) -> None:
        """End the episode after this call, with a step reward. Later calls do not run."""
        self.__final_reward = reward

    def on_reply(self, text: str) -> Observation | None:
        """Handle a reply that calls no tool. Return an observation to go on, or None to end."""
        return None

    def step(self, action: str) -> Any:
        self.__is_async = _has_async_hooks(self)
        if self.__is_async:
            return self.__step(action)
        # With nothing to wait for, the coroutine runs to its end at once.
        try:
            self.__step(action).send(None)
        except StopIteration as finished:
            return finished.value

    def _start_mcp_servers(self, servers: Any, timeout: float) -> Toolset | None:
        if self.__toolset is None and (entries := read_entries(servers)):
            self.__toolset = Toolset(entries, self.__tools, self.programmatic, timeout)
            self.__close_toolset = weakref.finalize(self, self.__toolset.close)
            self.__close_toolset.atexit = False
        return self.__toolset

    def _stop_mcp_servers(self) -> Future[None] | None:
        self.__is_in_episode = False
        if self.__toolset is None:
            return None
        self.__toolset = None
        return self.__close_toolset()

    def __begin_episode(self) -> None:
        self.info: dict[str, Any] = {}
        """Returned as each step's info, so that rewards find it in `episode.info`."""
        self.metrics |= {"tool_calls": 0, "tool_errors": 0}
        if self.programmatic:
            self.metrics |= {"python_calls": 0, "python_errors": 0}
        self.__turn = 0
        self.__calls = 0
        self.__final_reward = None
        self.__session = None
        self.__images: list[Image] = []
        """The last call's pictures. While they are held, the rollout need not decode them again."""

    def __all_tools(self) -> dict[str, Tool]:
        return self.__tools | self.__toolset.tools.result() if self.__toolset else self.__tools

    def __offered(self, tools: dict[str, Tool]) -> dict[str, Tool]:
        """The tools that the model sees."""
        return {python_tool.NAME: python_tool.python_tool(tools)} if self.programmatic else tools

    async def __step(self, action: str) -> Any:
        self.__turn += 1
        if calls := read_calls(action):
            observation: Observation | None = await self.__answer(calls)
        else:
            observation = await self.__call(self.on_reply, action)
        ended = self.__final_reward is not None or observation is None
        out_of_calls = not ended and self.__calls >= self.max_calls
        reward = self.__final_reward
        if out_of_calls:
            reward = await self.__call(self.on_end, "truncated")
        return observation or "", reward or 0.0, ended, out_of_calls, dict(self.info)

    async def __answer(self, calls: list[Call]) -> list[MessageDict]:
        if self.__toolset is None and (servers := self.mcp_servers):
            if not self.__is_in_episode:
                raise UsageError("MCP servers run only between reset and close; call reset first.")
            if toolset := self._start_mcp_servers(servers, _START_SECONDS_BY_HAND):
                await self.__wait(toolset.tools)
        offered = self.__offered(self.__all_tools())
        results = []
        for index, call in enumerate(calls):
            is_refused = index >= self.max_calls_per_turn or self.__calls >= self.max_calls
            if is_refused:
                content = self.__error(f"only {index} calls are allowed now; the rest did not run")
            else:
                content = await self.__result(call, offered)
            name = call.name if call.name in offered else "unknown"
            id_ = call_id(self.__turn, index)
            results.append({"role": "tool", "tool_call_id": id_, "name": name, "content": content})
            if is_refused or self.__final_reward is not None:
                break
        return results

    async def __result(self, call: Call, offered: dict[str, Tool]) -> Content:
        try:
            arguments = self.__arguments(call, offered)
        except ToolError as error:
            self.__count_call()
            return self.__error(error)
        if self.programmatic:
            return await self.__run_code(arguments["code"])
        self.__count_call()
        try:
            returned, is_error = await self.__call_tool(call.name, arguments)
        except ToolError as error:
            return self.__error(error)
        if is_error:
            self.__count("tool_errors")
        result = self.__find_images(call.name, returned, mark)
        text = result.to_text()
        self.__images = await self.__decode(call.name, result)
        return with_images(text, self.__images, self.max_result_chars)

    def __find_images(self, tool: str, returned: Any, name: Callable[[int], str]) -> ToolResult:
        try:
            return ToolResult(returned, name)
        except ValueError as error:
            raise self.__unusable(tool, error) from None

    async def __decode(self, tool: str, result: ToolResult) -> list[Image]:
        try:
            if self.__is_async and result.sources:
                return await current_call.get().run_blocking(result.decode)
            return result.decode()
        except ValueError as error:
            raise self.__unusable(tool, error) from None

    def __unusable(self, tool: str, error: ValueError) -> UsageError:
        """A picture that cannot be shown is the set-up's fault, so the episode is not scored."""
        return UsageError(f"task {self.task.id!r}: the result of the tool {tool!r}: {error}")

    def __arguments(self, call: Call, offered: dict[str, Tool]) -> dict[str, Any]:
        if call.problem:
            raise ToolError(call.problem)
        if call.name in offered:
            return offered[call.name].check(call.arguments)
        if call.name in self.__all_tools():
            raise ToolError(f"{call.name} is a function; call it in the code of the tool python")
        hint = did_you_mean(call.name[:80], offered)
        known = ", ".join(offered)
        raise ToolError(f"there is no tool {reprlib.repr(call.name)}{hint} The tools: {known}")

    async def __run_code(self, code: str) -> Content:
        if self.__session is None:
            self.__session = PythonSession(
                functions={n: functools.partial(self.__function, n) for n in self.__all_tools()},
                max_output_chars=self.max_result_chars,
                max_host_calls=MAX_HOST_CALLS + int(min(self.max_calls, 10**9)),
            )
        self.__count("python_calls")
        self.__images = []
        result = await self.__session.run(
            code,
            until=lambda: self.__final_reward is not None or self.__calls >= self.max_calls,
            blocking=not self.__is_async,
        )
        if result.failed:
            self.__count("python_errors")
        return python_tool.output(result.text, self.__images)

    async def __function(self, name: str, /, *positional: Any, **named: Any) -> Any:
        """A tool as the model's code calls it."""
        self.__count_call()
        tool = self.__all_tools()[name]
        try:
            arguments = python_tool.named_arguments(tool, positional, named)
            returned, is_error = await self.__call_tool(name, tool.check(arguments))
            shown = len(self.__images)
            result = self.__find_images(name, returned, lambda n: python_tool.label(shown + n))
            data = result.to_json_data()
            images = await self.__decode(name, result)
            if len(self.__images) + len(images) > MAX_IMAGES:
                raise ToolError(f"one run of code can show at most {MAX_IMAGES} pictures")
            self.__images += images
            if is_error:
                texts = (part if isinstance(part, str) else part["text"] for part in data)
                raise ToolError("\n".join(texts).removeprefix("Error: "))
            return data
        except ToolError:
            self.__count("tool_errors")
            raise

    async def __call_tool(self, name: str, arguments: dict[str, Any]) -> Answer:
        if name in self.__tools:
            return Answer(await self.__call(getattr(self, name), **arguments))
        # A turn that is past its time limit may go on after the servers were stopped.
        if self.__toolset is None or current_call.get().has_timed_out():
            raise TimeoutError
        return await self.__wait(self.__toolset.call(name, arguments))

    async def __wait(self, future: Future[Any]) -> Any:
        return await asyncio.wrap_future(future) if self.__is_async else future.result()

    async def __call(self, method: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """Call a tool or a hook. In an async step, a blocking one runs on the episode's thread."""
        context = current_call.get()
        # A tool may have caught its interruption, and the rest of the turn still must not run.
        if context.has_timed_out():
            raise TimeoutError
        if self.__is_async:
            if _is_async(method):
                return await method(*arguments, **named)
            if _is_blocking(method):
                return await context.run_blocking(functools.partial(method, *arguments, **named))
        return method(*arguments, **named)

    def __error(self, reason: object) -> Content:
        self.__count("tool_errors")
        return with_images(f"Error: {reason}", (), self.max_result_chars)

    def __count_call(self) -> None:
        self.__calls += 1
        self.__count("tool_calls")

    def __count(self, metric: str) -> None:
        self.metrics[metric] = self.metrics.get(metric, 0) + 1


def may_have_servers(env: Env) -> TypeGuard[ToolEnv]:
    return isinstance(env, ToolEnv) and (_computes_servers(env) or bool(env.mcp_servers))


async def start_servers(env: ToolEnv, timeout: float) -> Toolset | None:
    """Start an episode's MCP servers, if it has any. Each start has a time limit of its own."""
    if _computes_servers(env):
        servers = await current_call.get().run_blocking(lambda: env.mcp_servers)
    else:
        servers = env.mcp_servers
    if toolset := env._start_mcp_servers(servers, timeout):
        with pause_timeout():
            await asyncio.wrap_future(toolset.tools)
    return toolset


async def stop_servers(env: Env) -> None:
    if isinstance(env, ToolEnv) and (stopped := env._stop_mcp_servers()):
        await asyncio.shield(asyncio.wrap_future(stopped))


def may_block(env: Env | type[Env], method: str) -> bool:
    """Whether calling this method runs a plugin's synchronous code, which then needs a thread."""
    function = getattr(env, method)
    if isinstance(env, ToolEnv) and getattr(function, "__func__", None) is ToolEnv.step:
        return not _has_async_hooks(env)
    return _is_blocking(function)


def _computes_servers(env: ToolEnv) -> bool:
    """Whether `mcp_servers` is a property, which may need the task and may block."""
    return hasattr(type(env).mcp_servers, "__get__")


def _is_blocking(function: Callable[..., Any]) -> bool:
    is_base_method = getattr(function, "__module__", None) in _BASE_MODULES
    return not (is_base_method or inspect.iscoroutinefunction(function))


def _has_async_hooks(env: ToolEnv) -> bool:
    cls: type = type(env)
    return any(_is_async(getattr(env, name)) for name in (*tools_of(cls), "on_reply", "on_end"))


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))
