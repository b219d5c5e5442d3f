"""Registers sec-search and its reward."""

import grpohub as gh


@gh.hookimpl
def grpohub_envs() -> dict[str, str]:
    return {"sec-search": "grpohub_sec_search.env:SecSearch"}


@gh.hookimpl
def grpohub_rewards() -> dict[str, str]:
    return {"f-beta": "grpohub_sec_search.scores:f_beta"}
