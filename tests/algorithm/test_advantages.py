from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grpohub as gh
from grpohub.registry.parts import Advantage

RELATIVE = ["grpo", "dr-grpo", "rloo", "tailrl"]
ALL = [*RELATIVE, "psr", "nsr", "w-reinforce", "running-baseline"]

# Eighths add exactly, and tie often.
groups = st.lists(st.integers(-16, 16).map(lambda n: n / 8), min_size=1, max_size=12)


def advantages(name, rewards, **options):
    return gh.get_advantage(name, **options)(rewards)


@pytest.mark.parametrize(
    ("name", "options", "rewards", "expected"),
    [
        ("grpo", {}, [0, 0, 0, 1], [-0.25 / 0.5001] * 3 + [0.75 / 0.5001]),
        ("grpo", {"std_floor": 0.1}, [0, 0, 0, 1], [-0.25 / 0.5001] * 3 + [0.75 / 0.5001]),
        ("grpo", {"std_floor": 0.1}, [0.99, 0.99, 0.99, 1], [-0.025] * 3 + [0.075]),
        ("dr-grpo", {}, [0, 1, 5], [-2, -1, 3]),
        ("rloo", {}, [0, 1, 5], [-3, -1.5, 4.5]),
        ("tailrl", {}, [3, 0, 1], [4.5, -3, -1.5]),
        ("psr", {}, [0, 0.5, 1], [0, 1, 1]),
        ("nsr", {"threshold": 1}, [0, 0.5, 1], [-1, -1, 0]),
        ("nsr", {}, [0, 0], [-1, -1]),
        ("w-reinforce", {}, [0, 1], [-1, 0.1]),
    ],
)
def test_values_worked_by_hand(name, options, rewards, expected):
    found = advantages(name, rewards, **options)
    assert found.dtype == np.float64
    assert found == pytest.approx(expected, abs=1e-12)


def test_the_running_baseline_is_a_plain_mean_and_then_a_moving_one():
    advantage = gh.get_advantage("running-baseline", rate=0.4)
    # The baselines are 2 (its own mean), 2, 3 and 3 + 0.4 (8 - 3).
    found = [advantage(rewards).tolist() for rewards in ([1, 3], [4], [8], [0])]
    assert found == [[-1, 1], [2], [5], [-5]]


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=16))
def test_tailrl_equals_its_definition_in_exact_arithmetic(rewards):
    size = len(rewards)
    ladder = [0, *sorted(map(Fraction, rewards))]

    def weight(k):
        return sum((ladder[j] - ladder[j - 1]) / (size - j + 1) for j in range(1, k + 1))

    weights = [weight(ladder.index(Fraction(reward), 1)) for reward in rewards]
    expected = [float(size * w - sum(weights)) for w in weights]
    assert advantages("tailrl", rewards) == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("name", ALL)
@given(rewards=groups, rng=st.randoms(use_true_random=False))
def test_order_does_not_matter_and_more_reward_never_gets_less(name, rewards, rng):
    found = advantages(name, rewards)
    order = rng.sample(range(len(rewards)), len(rewards))
    assert advantages(name, [rewards[n] for n in order]) == pytest.approx(found[order], abs=1e-9)
    pairs = list(zip(rewards, found, strict=True))
    assert all(a >= b for r, a in pairs for s, b in pairs if r >= s)  # and so ties are equal


@pytest.mark.parametrize("name", RELATIVE)
@given(rewards=groups, shift=st.integers(-1000, 1000))
def test_a_shift_changes_nothing_and_the_sum_is_zero(name, rewards, shift):
    found = advantages(name, rewards)
    assert advantages(name, [reward + shift for reward in rewards]) == pytest.approx(
        found, abs=1e-8
    )
    assert found.sum() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("name", [*RELATIVE, "running-baseline"])
@given(st.floats(-1e6, 1e6), st.integers(0, 16))
def test_equal_rewards_and_a_group_of_one_give_exact_zeros(name, reward, size):
    assert advantages(name, [reward] * size).tolist() == [0] * size


@pytest.mark.parametrize("name", ALL)
@given(rewards=groups, unscored_places=st.lists(st.integers(0, 12), max_size=4))
def test_unscored_members_get_none_and_change_no_one_elses(name, rewards, unscored_places):
    from grpohub.training.batch import group_advantages

    patchy = list(rewards)
    for place in unscored_places:
        patchy.insert(place, None)
    episodes = [gh.Episode(gh.Task("t", "?"), [], reward=reward) for reward in patchy]
    found = group_advantages(gh.get_advantage(name), episodes, {})
    assert [value is None for value in found] == [reward is None for reward in patchy]
    assert [value for value in found if value is not None] == advantages(name, rewards).tolist()


def test_an_advantage_of_the_wrong_length_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text("def short(rewards):\n    return rewards[1:]\n")
    with pytest.raises(gh.RunError, match="one finite number for each reward"):
        gh.get_advantage("mine.py:short")([0, 1])


def episode_of(*step_rewards, **fields):
    turns = {"step_rewards": list(step_rewards), "turn_tokens": [1] * len(step_rewards)}
    return gh.Episode(gh.Task("1", "?"), [], **turns | fields)


def test_turn_grpo_matches_values_worked_out_by_hand():
    # The second has 0.5 besides its step rewards.
    # The returns at gamma = 0.5 are [0.25, 0.5, 1], [1.25, 0.5] and [0].
    episodes = [episode_of(0, 0, 1), episode_of(1, 0), episode_of(0)]
    found = gh.get_advantage("turn-grpo", gamma=0.5)([1, 1.5, 0], episodes)
    # The first turn's have the mean 0.5 and the standard deviation sqrt(0.4375) = 0.6614.
    expected = [[-0.3779, 0, 0], [1.1337, 0], [-0.7558]]
    assert [row.tolist() for row in found] == [pytest.approx(row, abs=1e-4) for row in expected]


def test_turn_grpo_weights_step_rewards_as_the_total_does():
    episodes = [episode_of(9, 0, step_weight=0), episode_of(0, 0, step_weight=0)]
    found = gh.get_advantage("turn-grpo")([1, 1], episodes)
    assert [row.tolist() for row in found] == [[0, 0], [0, 0]]


def test_an_advantage_with_the_wrong_number_of_turns_is_refused():
    wrong = Advantage("wrong", lambda rewards: [[1.0], [1.0]])
    with pytest.raises(gh.RunError, match=r"for episodes of \[2, 1\] turns"):
        wrong([0, 1], [episode_of(0, 0), episode_of(1)])
