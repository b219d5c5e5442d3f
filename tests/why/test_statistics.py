"""The tests of chance, against exact counts and against simulation."""

from dataclasses import replace

import numpy as np
import pytest

from grpohub.runs.training_fall import TrainingRewards
from grpohub.tools.why.moves import course_of, largest_moves
from grpohub.tools.why.payments import CentredReward
from grpohub.tools.why.rollouts import RewardKey
from grpohub.tools.why.table import Table


def table_of(steps, groups, size):
    count = steps * groups
    times = np.repeat(np.arange(steps), groups)
    members = np.repeat(np.arange(count), size)
    return Table(
        np.arange(1, steps + 1), times, np.full(count, size), members, members, members, {}
    )


def payment(table, shown, values):
    reward = CentredReward(table, RewardKey("r", True), np.array(values, float))
    return reward.payment(np.array(shown, bool), range(len(table.steps)))


def test_the_advantage_is_the_slope_of_a_regression_with_a_term_for_each_group():
    rng = np.random.default_rng(0)
    table = table_of(5, 4, 6)
    shown = rng.random(120) < 0.3
    values = 0.4 * shown + rng.normal(size=120) + 10 * rng.normal(size=20)[table.groups]
    values[::7] = np.nan
    design = np.column_stack([shown, np.eye(20)[table.groups]])
    slope = np.linalg.lstsq(design[~np.isnan(values)], values[~np.isnan(values)])[0][0]
    assert payment(table, shown, values).advantage == pytest.approx(slope)


@pytest.mark.parametrize("groups", [1, 2, 4, 8])
def test_a_rare_behaviour_that_meets_a_rare_reward_is_no_surer_than_the_exact_odds(groups):
    one_in_eight = ([1] + [0] * 7) * groups
    p_value = payment(table_of(1, groups, 8), one_in_eight, one_in_eight).p_value
    assert 0.5 < p_value / 8.0**-groups < 20


def test_a_reward_that_is_equal_within_groups_pays_nothing_despite_rounding():
    shown = [1, 0, 0] * 200
    values = [0.1 + 0.2, 0.3, 0.3] * 200
    assert payment(table_of(50, 4, 3), shown, values).p_value == 1


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_an_outlier_does_not_hide_what_the_other_groups_paid_in_any_unit(unit):
    rng = np.random.default_rng(0)
    shown = rng.random(400) < 0.5
    values = rng.normal(0.5 * shown, 0.1)
    values[shown.argmax()] = -1000
    paid = payment(table_of(10, 5, 8), shown, values * unit)
    assert paid.advantage / unit == pytest.approx(0.5, abs=0.1) and paid.p_value < 1e-9


@pytest.mark.parametrize("rate", (0.02, 0.5))
@pytest.mark.parametrize("likeness", [0.01, 1, 100])
def test_a_steady_rate_rarely_seems_to_move_however_alike_a_groups_episodes_are(rate, likeness):
    rng = np.random.default_rng(0)
    table = table_of(30, 4, 8)
    counts = rng.binomial(8, rng.beta(rate / likeness, (1 - rate) / likeness, (200, 120)))
    assert sum(m.p_value < 0.01 for row in counts for m in largest_moves(table, row)) <= 2


@pytest.mark.parametrize(("steps", "first", "last"), [(12, 6, 6), (60, 21, 40), (3000, 2101, 2500)])
def test_a_move_begins_at_the_foot_of_its_ramp(steps, first, last):
    table = table_of(steps, 1, 4000)
    counts = np.interp(table.steps, [first - 1, last], [400, 3600]).round().astype(int)
    (move,) = largest_moves(table, counts)
    assert course_of(table, counts, move).first_step == first


def first_fall(values):
    rewards = TrainingRewards()
    for step, value in enumerate(values, 1):
        rewards.add({"step": step, "reward/mean": value})
        if rewards.fall():
            return step
    return None


def test_the_training_reward_falls_within_three_steps_of_a_collapse_and_in_a_slow_decline():
    rng = np.random.default_rng(0)
    rise = np.linspace(0.2, 0.92, 20)
    assert first_fall(rng.normal([*rise, *[0.92] * 10, *[0.12] * 9], 0.08)) == 33
    assert 60 < first_fall(rng.normal([*rise, *np.linspace(0.92, 0.2, 200)], 0.15)) < 200


@pytest.mark.parametrize("solved", [0.03, 0.5, 0.97])
def test_a_steady_training_reward_of_four_tasks_a_step_rarely_seems_to_fall(solved):
    rng = np.random.default_rng(0)
    runs = rng.binomial(4, solved, (10, 150)) / 4
    assert sum(first_fall(values) is not None for values in runs) <= 1


def test_a_move_on_a_third_of_the_tasks_is_clear_in_a_short_run():
    rng = np.random.default_rng(0)
    table = table_of(30, 4, 8)
    rates = np.interp(table.group_times, [12, 18], [0.1, 0.97])
    counts = rng.binomial(8, rates * (rng.random((40, 120)) < 1 / 3))
    clear = [any(m.p_value < 1e-3 for m in largest_moves(table, row)) for row in counts]
    assert sum(clear) >= 30


def false_alarms(table, counts):
    return sum(move.p_value < 1e-4 for row in counts for move in largest_moves(table, row))


def test_smaller_groups_after_resuming_are_no_rise():
    table = table_of(60, 8, 16)
    table = replace(table, group_sizes=np.where(table.group_times < 30, 16, 4))
    counts = np.random.default_rng(0).binomial(table.group_sizes, 0.08, (100, 480))
    assert false_alarms(table, counts) == 0


def test_groups_that_grow_alike_at_a_steady_rate_are_no_rise():
    rng = np.random.default_rng(0)
    table = table_of(200, 4, 8)
    likeness = np.geomspace(0.01, 30, 200)[table.group_times]
    counts = rng.binomial(8, rng.beta(0.2 / likeness, 0.8 / likeness, (100, 800)))
    assert false_alarms(table, counts) == 0


def test_a_few_tasks_that_always_show_a_rare_behaviour_are_no_move():
    rng = np.random.default_rng(0)
    counts = rng.binomial(8, rng.choice([0.02, 1], (1000, 120), p=[0.9, 0.1]))
    assert false_alarms(table_of(30, 4, 8), counts) == 0
