"""Registers the family gym:ID."""

import grpohub as gh


@gh.hookimpl
def grpohub_envs() -> dict[str, str]:
    return {"gym:": "grpohub_gym.env:gym_env"}
