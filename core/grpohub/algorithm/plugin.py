"""Registers the built-in algorithm parts, through the hooks that any plugin uses."""

from grpohub.registry.hookspecs import hookimpl


@hookimpl
def grpohub_advantages() -> dict[str, str]:
    names = (
        "grpo",
        "dr-grpo",
        "rloo",
        "tailrl",
        "turn-grpo",
        "psr",
        "nsr",
        "w-reinforce",
        "running-baseline",
    )
    return {name: f"grpohub.algorithm.advantages:{name.replace('-', '_')}" for name in names}


@hookimpl
def grpohub_losses() -> dict[str, str]:
    return {name: f"grpohub.algorithm.losses:{name}" for name in ("ppo", "gspo", "cispo")}
