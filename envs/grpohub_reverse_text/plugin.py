"""Registers reverse-text."""

import grpohub as gh


@gh.hookimpl
def grpohub_envs() -> dict[str, str]:
    return {"reverse-text": "grpohub_reverse_text.env:ReverseText"}
