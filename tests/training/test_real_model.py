import pytest

import grpohub as gh


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_default_model_learns_reverse_text(seed):
    result = gh.train("reverse-text", seed=seed, quiet=True)
    assert result.before.reward < 0.35
    assert result.after.reward >= 0.85


@pytest.mark.slow
def test_the_default_model_learns_gridworld():
    result = gh.train("gridworld", quiet=True)
    before, after = (scores.metrics["success"] for scores in (result.before, result.after))
    assert after >= max(0.7, before + 0.3)
