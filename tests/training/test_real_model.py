import json
import math

import pytest

import grpohub as gh
from grpohub.config.schema import DEFAULT_MODEL


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_the_default_model_learns_reverse_text_and_compare_shows_it(seed, cli):
    result = gh.train("reverse-text", seed=seed, quiet=True)
    assert result.before.rewards["similarity"] < 0.35
    assert result.after.rewards["similarity"] >= 0.95
    assert result.after.rewards["exact-match"] >= 0.8
    models = ["--model", DEFAULT_MODEL, "--model", result.path]
    comparison = json.loads(cli("compare", "reverse-text", *models, "--json").out)
    assert comparison["low"] > 0
    assert comparison["verdict"] == "better"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["svg", "sec-search"])
def test_the_default_model_gains_over_two_standard_errors_with_nothing_typed(name):
    result = gh.train(name, quiet=True)
    gain = result.after.reward - result.before.reward
    assert gain > 2 * math.hypot(result.before.stderr, result.after.stderr)


@pytest.mark.slow
def test_the_default_model_learns_gridworld():
    result = gh.train("gridworld", quiet=True)
    before, after = (scores.metrics["success"] for scores in (result.before, result.after))
    assert after >= max(0.7, before + 0.3)
