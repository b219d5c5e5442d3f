"""Registers long-context."""

import grpohub as gh


@gh.hookimpl
def grpohub_envs() -> dict[str, str]:
    return {"long-context": "grpohub_long_context.env:LongContext"}
