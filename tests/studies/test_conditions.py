import math

import numpy as np
import pytest

import grpohub as gh
from grpohub.evaluation.intervals import interval
from grpohub.tools.study.conditions import Condition
from grpohub.tools.study.design import Measure
from grpohub.tools.study.reducing import take

VALUES = {
    "a": {"x": np.array([1.0, 5.0, 9.0]), "gap": np.array([1.0, math.nan, 1.0])},
    "b": {"x": np.array([2.0, 6.1, 9.9]), "gap": np.zeros(3)},
}


def condition(text):
    return Condition(text, VALUES, VALUES["a"])


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("b.x >= 1.1 * a.x", True),
        ("0.9 < b.x - a.x < 1.1", True),
        ("0.9 < b.x - a.x < 1", False),
        ("low(b.x - a.x) > 0.7", True),  # pairing finds what the spread across seeds hides
        ("low(b.x) > high(a.x)", False),
        ("3.9 < spread(a.x) < 4.1 and\n not abs(-a.x) < min(b.x, 2)", True),
        ("a.x > 1  # so far\nand b.x < 1", False),
        ("a.gap > 0", None),
        ("not a.gap > 0", None),
        ("a.x / b.gap > 3", None),
        ("a.gap > 0 or max(a.x, 1) > 4", True),
        ("a.gap > 0 and a.x > 6", False),
    ],
)
def test_a_condition_holds_or_not_or_cannot_be_decided(text, holds):
    assert condition(text).holds(VALUES) is holds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot be read"),
        ("a.x", "is not a condition"),
        ("a.x == b.x", "is not a condition"),
        ("c.x > 0", "no arm 'c'"),
        ("1 > 2 and a.gaps > 0", "no measure 'gaps'.*gap"),
        ("open('made', 'w') > 0", "is not a number"),
        ("a.x ** 2 > 0", "is not a number"),
        ("-" * 60 + "a.x > 0", "at most 50 levels"),
        ("a.x + " * 200 + "1 > 0", "at most 1,000 characters"),
    ],
)
def test_a_mistake_is_found_before_any_value_is_known(text, cause):
    with pytest.raises(gh.UsageError, match=cause):
        condition(text)


@pytest.mark.parametrize(("seeds", "tabled"), [(2, 12.706), (3, 4.303), (10, 2.262), (50, 2.010)])
def test_the_interval_is_students(seeds, tabled):
    values = np.arange(float(seeds))
    half = tabled * values.std(ddof=1) / math.sqrt(seeds)
    assert np.array(interval(values)) - values.mean() == pytest.approx([-half, half], rel=3e-4)


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        ({}, math.nan),
        ({"last_step": 1}, 0.9),
        ({"last_step": 2}, math.nan),
        ({"take": "mean", "last_step": 8}, math.nan),
        ({"take": "mean", "first_step": 3, "last_step": 4}, 0.3),
        ({"take": "min", "first_step": 1}, 0.2),
        ({"take": "max", "first_step": 7}, math.nan),
        ({"take": "falls", "by": 0.3}, 2),
        ({"take": "falls", "by": 0.6}, 1),
    ],
)
def test_a_measure_takes_one_number(measure, expected):
    values = [0.1, 0.9, None, 0.4, 0.2, 0.8, 0.3, None]
    rows = [{"step": step, "m": value} for step, value in enumerate(values)]
    assert take(Measure(metric="m", **measure), rows) == pytest.approx(expected, nan_ok=True)
