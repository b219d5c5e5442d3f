"""Registers svg."""

import grpohub as gh


@gh.hookimpl
def grpohub_envs() -> dict[str, str]:
    return {"svg": "grpohub_svg.env:Svg"}
