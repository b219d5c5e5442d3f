"""Environments and rewards for training language models with GRPO.

The names in `__all__` are the public API. Each is imported when first used, so that `grpohub list`
and a plugin's hook module need not wait for Gymnasium. None of them loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from grpohub.api.agent_env import AgentEnv, Endpoint
    from grpohub.api.call_context import pause_timeout
    from grpohub.api.chat_client import ChatClient
    from grpohub.api.env import Env, EnvConfig, SingleTurnEnv
    from grpohub.api.errors import RunError, UsageError
    from grpohub.api.isolation import isolated
    from grpohub.api.lines import read_jsonl, read_lines
    from grpohub.api.parts import LossBatch, Reward, advantage, group_reward, loss, reward, tool
    from grpohub.api.python_session import PythonSession
    from grpohub.api.sandbox import Sandbox
    from grpohub.api.tool_env import ToolEnv
    from grpohub.api.tool_schemas import ToolError
    from grpohub.api.trl import from_trl
    from grpohub.api.values import Episode, LazyTasks, Task
    from grpohub.checking.calls import check
    from grpohub.entrypoints.functions import evaluate, play, sft, train
    from grpohub.hub.hookspecs import hookimpl
    from grpohub.hub.parts import get_advantage, get_loss, get_reward, make

__all__ = [
    "AgentEnv",
    "ChatClient",
    "Endpoint",
    "Env",
    "EnvConfig",
    "Episode",
    "LazyTasks",
    "LossBatch",
    "PythonSession",
    "Reward",
    "RunError",
    "Sandbox",
    "SingleTurnEnv",
    "Task",
    "ToolEnv",
    "ToolError",
    "UsageError",
    "advantage",
    "check",
    "evaluate",
    "from_trl",
    "get_advantage",
    "get_loss",
    "get_reward",
    "group_reward",
    "hookimpl",
    "isolated",
    "loss",
    "make",
    "pause_timeout",
    "play",
    "read_jsonl",
    "read_lines",
    "reward",
    "sft",
    "tool",
    "train",
]

_HOMES = (
    "hub.hookspecs",
    "api.errors",
    "api.call_context",
    "api.parts",
    "api.values",
    "api.chat_client",
    "api.env",
    "api.agent_env",
    "api.tool_env",
    "api.python_session",
    "api.isolation",
    "api.sandbox",
    "api.lines",
    "api.trl",
    "hub.parts",
    "entrypoints.functions",
    "checking.calls",
)
"""The lightest first."""

if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := import_module(f"grpohub.{home}"), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'grpohub' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
