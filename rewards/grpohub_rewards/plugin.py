"""Registers the bundled rewards."""

import grpohub as gh


@gh.hookimpl
def grpohub_rewards() -> dict[str, str]:
    return {
        "env": "grpohub_rewards.steps:step_total",
        "exact-match": "grpohub_rewards.matching:exact_match",
        "format": "grpohub_rewards.tags:well_formed",
        "similarity": "grpohub_rewards.matching:similarity",
    }
