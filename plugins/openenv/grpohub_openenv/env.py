"""The environment `openenv:URL`, in which each episode is one session of a running server."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import urlsplit

import pydantic

import grpohub as gh
from grpohub_openenv.client import Json, Server, ServerError, Session, first_observations
from grpohub_openenv.observations import Shown, show_mcp_result, show_observation
from grpohub_openenv.tools import Tools, discover_tools

SEEDS = {"train": range(1_000, 1_001_000), "eval": range(1_000)}
SEED_PROBES = 3
MALFORMED = "Error: a tool call is malformed or cut off."


@gh.group_reward
def server_reward(episodes: list[gh.Episode], missed_step: float | None = None) -> list[float]:
    """The sum of the server's rewards, and a cost for each step left out of an unfinished episode.

    Where steps cost reward, stopping early would otherwise beat reaching the goal. A missed step
    earns `missed_step`. By default that is the group's worst step, or 0 if that is lower, and at
    most -1 for an episode that took no step.
    """
    steps = [[reward or 0.0 for reward in episode.info["rewards"]] for episode in episodes]
    worst_step = min(0.0, *(min(rewards, default=0.0) for rewards in steps))
    # One reply may hold several calls, so an episode can have more steps than turns.
    step_limit = max(episodes[0].turn_limit or 0, *map(len, steps))
    totals = []
    for episode, rewards in zip(episodes, steps, strict=True):
        missed = 0 if episode.metrics["done"] else step_limit - len(rewards)
        default = worst_step if rewards else min(worst_step, -1.0)
        totals.append(sum(rewards) + missed * (default if missed_step is None else missed_step))
    return totals


class OpenEnv(gh.AgentEnv):
    """A running OpenEnv server. Its action, or its own tools, are the model's tools."""

    class Config(gh.EnvConfig):
        prompt: str = "Act in this environment by calling the tools."
        """The instruction before the first observation. OpenEnv has none, so describe the goal."""
        reset: dict[str, Any] = {}
        """Arguments of the server's reset, besides the task's seed."""
        hide: list[str] = []
        """Fields of observations that the model must not see, such as "metadata"."""
        max_result_chars: pydantic.PositiveInt = 8000
        """A longer tool result is cut, and says so."""
        random_starts: bool = False
        """Whether to train although the server gives one seed different starts."""

    url: ClassVar[str]
    config: Config
    rewards = {"server": gh.Reward(server_reward)}

    @classmethod
    def load(cls, config: Config) -> Server:
        return Server(cls.url)

    def provenance(self) -> Mapping[str, str | float]:
        return {key: str(self.shared.metadata.get(key)) for key in ("name", "version")}

    def tasks(self, split: str) -> Sequence[gh.Task]:
        name = self.shared.metadata.get("name")
        if split == "train" and not (self.config.random_starts or self.shared.uses_seed):
            self._check_that_seed_is_used()
            self.shared.uses_seed = True

        def task(number: int) -> gh.Task:
            seed = SEEDS[split][number]
            return gh.Task(f"seed-{seed}", f"{name}, with seed {seed}", data={"seed": seed})

        return gh.LazyTasks(len(SEEDS[split]), task)

    def _check_that_seed_is_used(self) -> None:
        """GRPO compares the episodes of a group, so they have to be tries at one problem."""
        arguments = {"seed": SEEDS["train"][0]} | self.config.reset
        first, *others = first_observations(self.url, arguments, SEED_PROBES)
        differing = {
            field
            for other in others
            for field in first.keys() | other.keys()
            if first.get(field) != other.get(field) and field not in self.config.hide
        }
        if differing:
            raise gh.UsageError(
                f"the OpenEnv server at {self.url} ignores the seed of `reset`, so a group would "
                f"compare different problems: its starts differ in {sorted(differing)}. Make it "
                "use the seed. If those fields do not matter to the model, name them in env.hide. "
                "To train on noisier advantages instead, add --set env.random_starts=true."
            )

    async def run(self, policy: gh.Endpoint) -> None:
        self.metrics = {"tool_calls": 0, "tool_errors": 0, "done": 0}
        async with self.shared.session() as session:
            tools = await discover_tools(session, self.shared.action_schema)
            start = await session.request("reset", self.task.data | self.config.reset)
            self.info = {"rewards": [], "observation": start["observation"]}
            self._is_over = False
            text, images = show_observation(start["observation"], self.config.hide)
            first = Shown(f"{self.config.prompt}\n\n{text}", images)
            messages = [{"role": "user", "content": first.content()}]
            while not self._is_over:
                reply = await policy.chat(messages, tools=tools.schemas)
                messages += [reply, *await self._answer(reply, session, tools)]

    async def _answer(self, reply: Json, session: Session, tools: Tools) -> list[Json]:
        """Run the reply's calls in order. A reply that attempts none ends the episode."""
        calls = reply.get("tool_calls", ())
        # A call that cannot be read stays in the content.
        has_malformed_call = "<tool_call>" in reply["content"]
        self._is_over = not (calls or has_malformed_call)
        results: list[Shown] = []
        for call in calls:
            self.metrics["tool_calls"] += 1
            try:
                text, images = await self._call(call["function"], session, tools)
            except gh.ToolError as error:
                self.metrics["tool_errors"] += 1
                text, images = f"Error: {error}", []
            if (extra := len(text) - self.config.max_result_chars) > 0:
                text = f"{text[:-extra]}\n[{extra:,} more characters cut]"
            results.append(Shown(text, images))
            if self._is_over:
                break
        if has_malformed_call:
            self.metrics["tool_errors"] += 1
            if not results:
                return [{"role": "user", "content": MALFORMED}]
            # Some chat templates refuse a user's message directly after a tool's.
            results[-1] = results[-1]._replace(text=f"{results[-1].text}\n\n{MALFORMED}")
        return [
            {"role": "tool", "tool_call_id": call["id"], "content": result.content()}
            for call, result in zip(calls, results, strict=False)
        ]

    async def _call(self, function: Json, session: Session, tools: Tools) -> Shown:
        name = function["name"]
        if name not in tools.names:
            raise gh.ToolError(
                f"there is no tool {name!r:.80}. The tools: {', '.join(tools.names)}"
            )
        try:
            step = await session.request(
                "step", tools.action(name, json.loads(function["arguments"]))
            )
        except ServerError as error:
            # The server ends a session when it cannot serialise its objection to an action. The
            # reply caused that, so the episode is scored on its steps so far.
            self._is_over = error.code == "SESSION_ERROR"
            raise gh.ToolError(error.reason) from None
        observation = self.info["observation"] = step["observation"]
        self.info["rewards"].append(step.get("reward"))
        self._is_over = bool(step.get("done"))
        self.metrics["done"] = self._is_over
        if not tools.is_mcp:
            return show_observation(observation, self.config.hide)
        if not isinstance(failure := observation.get("error"), dict):
            try:
                return show_mcp_result(observation, self.config.hide)
            except gh.UsageError as error:
                raise gh.UsageError(f"task {self.task.id!r}: {error}") from None
        if failure.get("error_type") == "transport_error":
            raise ConnectionError(f"the server at {self.url} cannot reach its tool: {failure}")
        raise gh.ToolError(failure.get("message"))


@functools.cache
def family(url: str) -> type[OpenEnv]:
    """The environment for the name openenv:URL."""
    parts = urlsplit(url)
    is_address = parts.scheme in ("http", "https") and parts.hostname
    if not is_address or parts.query or parts.fragment or "@" in parts.netloc:
        raise gh.UsageError(
            "after openenv: comes the http or https address of a running server, with no "
            "credentials or query, as in openenv:http://127.0.0.1:8000."
        )
    members = {"url": url.rstrip("/"), "__doc__": OpenEnv.__doc__, "__module__": __name__}
    return type("OpenEnv", (OpenEnv,), members)
