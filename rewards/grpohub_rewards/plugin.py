"""Registers the bundled rewards."""

import grpohub as gh


@gh.hookimpl
def grpohub_rewards() -> dict[str, str]:
    return {
        "contains": "grpohub_rewards.matching:contains",
        "env": "grpohub_rewards.steps:step_total",
        "exact-match": "grpohub_rewards.matching:exact_match",
        "format": "grpohub_rewards.tags:well_formed",
        "json-fields": "grpohub_rewards.json_fields:json_fields",
        "json-schema": "grpohub_rewards.schemas:JsonSchema",
        "judge": "grpohub_rewards.judges.absolute:Judge",
        "legibility": "grpohub_rewards.style:legibility",
        "length": "grpohub_rewards.style:length",
        "math": "grpohub_rewards.symbolic:Math",
        "noise": "grpohub_rewards.noise:noise",
        "numeric": "grpohub_rewards.numbers:numeric",
        "pairwise-judge": "grpohub_rewards.judges.pairwise:PairwiseJudge",
        "ranking-judge": "grpohub_rewards.judges.ranking:RankingJudge",
        "regex": "grpohub_rewards.patterns:Regex",
        "repetition": "grpohub_rewards.style:repetition",
        "similarity": "grpohub_rewards.matching:similarity",
        "unit-tests": "grpohub_rewards.unit_tests:UnitTests",
    }
