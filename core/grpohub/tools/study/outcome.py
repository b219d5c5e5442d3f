"""What a study's runs say: the table, the gates and the verdict."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from grpohub.evaluation.intervals import Observations, interval, spread
from grpohub.tools.study.conditions import Values
from grpohub.tools.study.design import Design
from grpohub.tools.study.reducing import take

Rows = Sequence[Mapping[str, Any]]
Verdict = Literal["supported", "refuted", "inconclusive", "void"]

COLUMNS = ("measure", "arm", "mean", "spread", "difference", "95% interval", "")


@dataclass(frozen=True)
class Difference:
    """An arm's difference from the first arm, paired by seed."""

    mean: float
    low: float
    high: float
    finding: Literal["higher", "lower", "no difference"] | None
    """Whether the interval leaves out 0. None without one."""


@dataclass(frozen=True)
class Cell:
    """One summary metric of one arm. The mean is NaN if any seed lacks a value."""

    seeds: list[float]
    mean: float
    spread: float
    difference: Difference | None


@dataclass(frozen=True)
class ConditionResult:
    condition: str
    holds: bool | None
    terms: dict[str, float]


class History(NamedTuple):
    stopped: dict[str, str]
    resumed: dict[str, str]
    stated_beforehand: bool


@dataclass(frozen=True)
class Outcome:
    question: str
    seeds: list[int]
    measures: dict[str, dict[str, Cell]]
    """By measure and then by arm."""
    gates: dict[str, ConditionResult]
    claims: dict[str, ConditionResult]
    """`supported` and `refuted`, if the study states them."""
    verdict: Verdict | None
    stopped: dict[str, str]
    """Why each run that did not finish stopped."""
    resumed: dict[str, str]
    """Why each run that finished after being resumed had stopped."""
    stated_beforehand: bool

    def as_json(self) -> dict[str, Any]:
        return _without_nan(asdict(self))

    def table(self) -> Iterator[tuple[str, ...]]:
        """The rows of the results table, whose headings are `COLUMNS`."""
        for measure, cells in self.measures.items():
            for n, (arm, cell) in enumerate(cells.items()):
                numbers = _text(cell.mean), _text(cell.spread), *_difference_text(cell.difference)
                yield "" if n else measure, arm, *numbers

    def notes(self) -> Iterator[str]:
        first = next(iter(next(iter(self.measures.values()))))
        count = len(self.seeds)
        seeds = "seeds" if count > 1 else "seed"
        yield f"Differences are from {first}, paired over {count} {seeds}."
        yield from (f"{run} stopped: {cause}" for run, cause in self.stopped.items())
        yield from (f"{run} was resumed after a stop: {why}" for run, why in self.resumed.items())
        words = {True: "holds", False: "does not hold", None: "cannot be decided"}
        tests = {f"The gate {name}": test for name, test in self.gates.items()}
        tests |= {f"The condition for {name!r}": test for name, test in self.claims.items()}
        for name, test in tests.items():
            yield f"{name} {words[test.holds]}: {test.condition}"
            yield from (f"    {term} = {_text(value)}" for term, value in test.terms.items())
        if self.claims and all(test.holds for test in self.claims.values()):
            yield "Both conditions hold, so they contradict each other."
        if not self.stated_beforehand:
            yield "The question, arms, seeds or rules were changed after a run had ended."


def judge(design: Design, runs: Mapping[str, Sequence[Rows]], history: History) -> Outcome:
    """`runs` has each arm's metrics, by seed; none for a run that stopped."""
    values = {
        arm: {
            name: np.array([take(measure, rows) for rows in arm_runs])
            for name, measure in design.measures.items()
        }
        for arm, arm_runs in runs.items()
    }
    first = next(iter(values))
    measures = {
        name: {
            arm: _cell(arm_values[name], None if arm == first else values[first][name])
            for arm, arm_values in values.items()
        }
        for name in design.measures
    }
    gates = {name: _evaluate(design, text, values) for name, text in design.gates.items()}
    claims = {name: _evaluate(design, text, values) for name, text in design.verdict or ()}
    void = bool(history.stopped) or not all(gate.holds for gate in gates.values())
    verdict = "void" if void else _verdict(claims)
    return Outcome(design.question, design.seeds, measures, gates, claims, verdict, *history)


def _verdict(claims: Mapping[str, ConditionResult]) -> Verdict | None:
    if not claims:
        return None
    supported, refuted = (bool(claims[name].holds) for name in ("supported", "refuted"))
    if supported == refuted:
        return "inconclusive"
    return "supported" if supported else "refuted"


def _cell(arm_values: Observations, first: Observations | None) -> Cell:
    difference = None if first is None else _difference(arm_values - first)
    return Cell(arm_values.tolist(), float(arm_values.mean()), spread(arm_values), difference)


def _difference(pairs: Observations) -> Difference:
    low, high = interval(pairs)
    finding: Any = "higher" if low > 0 else "lower" if high < 0 else "no difference"
    return Difference(float(pairs.mean()), low, high, None if math.isnan(low) else finding)


def _evaluate(design: Design, text: str, values: Values) -> ConditionResult:
    condition = design.condition(text)
    return ConditionResult(condition.text, condition.holds(values), dict(condition.terms(values)))


def _difference_text(difference: Difference | None) -> tuple[str, str, str]:
    if difference is None:
        return "", "", ""
    span = f"{_text(difference.low, '+')} to {_text(difference.high, '+')}"
    return _text(difference.mean, "+"), span if difference.finding else "", difference.finding or ""


def _text(value: float, sign: str = "") -> str:
    if not math.isfinite(value):
        return "none"
    return format(value, sign + (".1e" if 0 < abs(value) < 0.001 else ".3f"))


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
