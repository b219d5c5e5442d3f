"""The hooks. Each returns `{name: object or "module:attribute"}`.

A string is imported only when its name is used. A name that ends in ":" is a family: its object
is a factory that gets the rest of the name.
"""

from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("grpohub")
hookimpl = pluggy.HookimplMarker("grpohub")

NOUNS = {
    "envs": "environment",
    "rewards": "reward",
    "advantages": "advantage",
    "losses": "loss",
    "models": "model",
    "trackers": "tracker",
}


@hookspec
def grpohub_envs() -> dict[str, Any]:
    """Subclasses of `Env`."""
    raise NotImplementedError


@hookspec
def grpohub_rewards() -> dict[str, Any]:
    """Rewards and group rewards."""
    raise NotImplementedError


@hookspec
def grpohub_advantages() -> dict[str, Any]:
    """Functions from a group's rewards to its advantages."""
    raise NotImplementedError


@hookspec
def grpohub_losses() -> dict[str, Any]:
    """Functions from a batch to per-token losses and metrics."""
    raise NotImplementedError


@hookspec
def grpohub_models() -> dict[str, Any]:
    """Factories that take no arguments and return a transformers causal model and its tokenizer."""
    raise NotImplementedError


@hookspec
def grpohub_trackers() -> dict[str, Any]:
    """Classes with `log(step, metrics, episodes)`, and optionally `start` and `close`."""
    raise NotImplementedError
