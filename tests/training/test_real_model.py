import json

import pytest

import grpohub as gh
from grpohub.settings.schema import DEFAULT_MODEL


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_default_model_learns_reverse_text_and_compare_shows_it(seed, cli):
    result = gh.train("reverse-text", seed=seed, quiet=True)
    assert result.before.reward < 0.35
    assert result.after.reward >= 0.85
    models = ["--model", DEFAULT_MODEL, "--model", result.path]
    comparison = json.loads(cli("compare", "reverse-text", *models, "--json").out)
    assert comparison["low"] > 0
    assert comparison["verdict"] == "better"


@pytest.mark.slow
def test_the_default_model_learns_gridworld():
    result = gh.train("gridworld", quiet=True)
    before, after = (scores.metrics["success"] for scores in (result.before, result.after))
    assert after >= max(0.7, before + 0.3)
