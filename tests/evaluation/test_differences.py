"""The paired interval, against values from tables and against its coverage."""

import numpy as np
import pytest

from grpohub.evaluation.differences import TaskPair, paired_difference

# Student's sleep data, for which R's t.test(paired = TRUE) gives 0.7001142 to 2.4598858.
SLEEP_A = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
SLEEP_B = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]


def pairs(a, b, env="e"):
    return [TaskPair(env, str(n), n, *rewards) for n, rewards in enumerate(zip(a, b, strict=True))]


def test_the_interval_is_that_of_the_paired_t_test():
    found = paired_difference(pairs(SLEEP_A, SLEEP_B), {"e": 1})
    assert (found.difference, found.low, found.high) == pytest.approx((1.58, 0.7001142, 2.4598858))
    assert (found.verdict, found.higher, found.lower) == ("better", 9, 0)
    swapped = paired_difference(pairs(SLEEP_B, SLEEP_A), {"e": 1})
    assert (swapped.low, swapped.high, swapped.verdict) == (-found.high, -found.low, "worse")


def test_a_mix_has_welchs_interval():
    """R's t.test of the unpaired sleep data gives -0.2054832 to 3.3654832, at 17.776 degrees."""
    zeros = [0.0] * 10
    both = pairs(SLEEP_A, zeros, "x") + pairs(zeros, SLEEP_B, "y")
    found = paired_difference(both, {"x": 3, "y": 3})
    assert (2 * found.low, 2 * found.high) == pytest.approx((-0.2054832, 3.3654832), abs=1e-6)


def test_the_interval_covers_the_true_difference_95_times_in_100():
    """Rewards are 0 or 1, tasks differ in difficulty, and each has four samples."""
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(1000):
        chance = rng.uniform(0, 0.8, 32)
        a = rng.binomial(4, chance) / 4
        b = rng.binomial(4, chance + rng.uniform(0, 0.2, 32)) / 4
        found = paired_difference(pairs(a, b), {"e": 1})
        covered += found.low <= 0.1 <= found.high
    assert 930 <= covered <= 970


@pytest.mark.parametrize(("changed", "verdict"), [(5, "not shown to differ"), (6, "better")])
def test_a_verdict_needs_as_many_changed_tasks_as_the_sign_test(changed, verdict):
    found = paired_difference(pairs([0] * 64, [1] * changed + [0] * (64 - changed)), {"e": 1})
    assert found.low > 0
    assert found.verdict == verdict


def test_rounding_in_a_sum_of_rewards_is_no_change():
    found = paired_difference(pairs([0.3] * 8, [0.1 + 0.2] * 8), {"e": 1})
    assert (found.difference, found.higher, found.verdict) == (0, 0, "not shown to differ")


def test_a_mix_has_no_difference_if_one_of_its_environments_has_no_score():
    both = pairs(SLEEP_A, SLEEP_B, "x") + pairs([None], [1.0], "y")
    found = paired_difference(both, {"x": 1, "y": 1})
    assert (found.difference, found.low, found.verdict) == (None, None, "not shown to differ")
    assert paired_difference(both, {"x": 1, "y": 0}).difference == pytest.approx(1.58)
