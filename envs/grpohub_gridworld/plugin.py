"""Registers gridworld."""

import grpohub as gh


@gh.hookimpl
def grpohub_envs() -> dict[str, str]:
    return {"gridworld": "grpohub_gridworld.env:GridWorld"}
