"""Registers the built-in algorithm parts, through the hooks that any plugin uses."""

from grpohub.hub.hookspecs import hookimpl


@hookimpl
def grpohub_advantages() -> dict[str, str]:
    return {"grpo": "grpohub.algorithm.advantages:grpo"}


@hookimpl
def grpohub_losses() -> dict[str, str]:
    return {"ppo": "grpohub.algorithm.losses:ppo"}
