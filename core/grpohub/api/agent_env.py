"""Environments whose own program drives the model, through OpenAI's or Anthropic's API."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from grpohub.api.env import Env, EnvConfig, answer_as_text
from grpohub.types.messages import MessageDict, Observation

MODEL_NAME = "policy"


class Connection(Protocol):
    """The trainer's side of an `Endpoint`."""

    def base_url(self) -> str: ...

    def api_key(self, role: str) -> str: ...

    def add_role(self, role: str) -> None: ...

    async def chat(self, role: str, body: Mapping[str, Any]) -> MessageDict: ...


class Endpoint:
    """The policy, as one episode's agent calls it. The trainer makes it, and passes it to `run`."""

    class Error(RuntimeError):
        """A call was refused. Over HTTP, it is a response with the status 400."""

        def __init__(self, message: str, code: str = "invalid_request") -> None:
            super().__init__(message)
            self.code = code

        @property
        def context_exceeded(self) -> bool:
            """Whether the messages leave no room for a reply. Shorter ones may still get one."""
            return self.code == "context_length_exceeded"

    model = MODEL_NAME
    """A name to give clients. A request may name any model, and the policy answers."""

    def __init__(self, connection: Connection, role: str = "") -> None:
        self._connection = connection
        self._role = role

    @property
    def base_url(self) -> str:
        """The address for either SDK's client, on this machine's loopback interface."""
        return self._connection.base_url()

    @property
    def api_key(self) -> str:
        """The key of this episode and role. It is refused once the episode has ended."""
        return self._connection.api_key(self._role)

    @property
    def environ(self) -> dict[str, str]:
        """The variables from which both SDKs take the address and key, as in a child process."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
        }

    async def chat(
        self,
        messages: Sequence[MessageDict],
        tools: Sequence[Mapping[str, Any]] | None = None,
        stop: str | Sequence[str] | None = None,
        max_tokens: int | None = None,
    ) -> MessageDict:
        """One call without HTTP, which returns the assistant message. Calls may overlap."""
        body = {"messages": messages, "tools": tools, "stop": stop, "max_tokens": max_tokens}
        return await self._connection.chat(self._role, body)

    def as_role(self, role: str) -> "Endpoint":
        """An endpoint whose calls count for this role, which is compared only with itself."""
        if not (isinstance(role, str) and role):
            raise ValueError(f"a role is a name such as 'black', not {role!r}")
        self._connection.add_role(role)
        return Endpoint(self._connection, role)


class AgentEnv(Env):
    """Runs a program that calls the model. A subclass needs `tasks`, `run` and `rewards`.

    `max_turns` is the limit on an episode's model calls.
    """

    def __init__(self, config: EnvConfig | None = None) -> None:
        super().__init__(config)
        self.role_rewards: dict[str, float] = {}
        """What each role gets on top of the episode's reward."""
        self.info: dict[str, Any] = {}
        """Rewards find it as `episode.info`."""
        self.gave_up = False
        """If set, the episode never scores above one of its group that did not give up."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self.role_rewards = {}
        self.info = {}
        self.gave_up = False
        return super().reset(seed=seed, options=options)

    def run(self, policy: Endpoint) -> Any:
        """Run the agent on `self.task`. It may be `async def`.

        The result is `episode.reply`: a string, or None for the last call's text.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run(self, policy)")

    def solve(self, messages: Sequence[MessageDict] = ()) -> str | None:
        """A good reply to the call that has these messages. By default, the task's answer."""
        return answer_as_text(self.task.answer)
