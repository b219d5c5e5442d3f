import pytest

import grpohub as gh


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_default_model_learns_reverse_text(seed):
    result = gh.train("reverse-text", seed=seed, quiet=True)
    assert result.before.reward < 0.35
    assert result.after.reward >= 0.85
