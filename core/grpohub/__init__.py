"""Environments and rewards for training language models with GRPO.

The names in `__all__` are the public API. Each is imported when first used, so that `grpohub list`
and a plugin's hook module need not wait for Gymnasium. None of them loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from grpohub.api.agent_env import AgentEnv, Endpoint
    from grpohub.api.chat_client import ChatClient
    from grpohub.api.env import Env, EnvConfig, SingleTurnEnv
    from grpohub.api.lines import read_jsonl, read_lines
    from grpohub.api.parts import LossBatch, Reward, advantage, group_reward, loss, reward, tool
    from grpohub.api.tool_env import ToolEnv
    from grpohub.api.trl import from_trl
    from grpohub.app.functions import evaluate, play, sft, train
    from grpohub.errors import RunError, ToolError, UsageError
    from grpohub.isolation.call_context import pause_timeout
    from grpohub.isolation.python_session import PythonSession
    from grpohub.isolation.sandbox.jail import Sandbox
    from grpohub.isolation.sandbox.workspace import Workspace
    from grpohub.isolation.workers import isolated
    from grpohub.registry.hookspecs import hookimpl
    from grpohub.registry.parts import get_advantage, get_loss, get_reward, make
    from grpohub.tools.check.function import check
    from grpohub.types.episode import Episode
    from grpohub.types.task import LazyTasks, Task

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
    "Workspace",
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
    "registry.hookspecs",
    "errors",
    "isolation.call_context",
    "api.parts",
    "types.task",
    "types.episode",
    "api.chat_client",
    "api.env",
    "api.agent_env",
    "api.tool_env",
    "isolation.python_session",
    "isolation.workers",
    "isolation.sandbox.jail",
    "isolation.sandbox.workspace",
    "api.lines",
    "api.trl",
    "registry.parts",
    "app.functions",
    "tools.check.function",
)
"""The modules that hold the public names, with those that import fastest first."""

if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> object:
        if name in __all__:
            for home in _HOMES:
                module = import_module(f"grpohub.{home}")
                if hasattr(module, name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'grpohub' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
