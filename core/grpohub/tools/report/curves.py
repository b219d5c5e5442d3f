"""The report's charts, as series of points."""

import fnmatch
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from grpohub.tools.report.loading import Family, Run

MIN_CURVE_POINTS = 20
MAX_CURVE_POINTS = 500
MAX_REPORT_POINTS = 100_000
"""The limit on the points of all curves together."""

TIMES = ("time/generate", "time/score", "time/learn", "time/other")
# Each section's charts: a title and the metrics in it, or a pattern that gives a chart for each.
SECTIONS: dict[str, list[tuple[str, Sequence[str]] | str]] = {
    "Reward": [
        ("Training reward", ["reward/mean"]),
        ("Held-out reward", ["eval/reward"]),
        "*eval/win_rate/*",
        ("Reward standard deviation", ["reward/std"]),
        "rewards/*",
        "metrics/*",
    ],
    "Evaluation": ["eval/*"],
    "Policy": [
        ("Entropy, nats per token", ["entropy"]),
        ("Tokens per episode", ["episodes/tokens"]),
        ("Fraction of episodes cut off", ["episodes/cut_off"]),
        ("KL between sampler and trainer", ["staleness/kl"]),
        ("KL to the reference policy", ["loss/kl"]),
        ("KL to the teacher", ["teacher/kl"]),
        ("Clip fraction", ["loss/clipped"]),
        ("Gradient norm before clipping", ["grad_norm"]),
        ("Loss", ["loss"]),
        ("Seconds per step", ["time/step"]),
        ("Step time by phase, seconds", TIMES),
    ],
    "Environments": ["env/*/reward/mean", "env/*/eval/reward"],
    "Everything else": ["*"],
}


def sections(families: Sequence[Family]) -> tuple[list[dict[str, Any]], list[str]]:
    """The sections with their charts, and notes on what was left out."""
    columns = {run: _columns(run) for family in families for run in family.runs}
    uncharted = list(dict.fromkeys(key for run_columns in columns.values() for key in run_columns))
    curve_count = max(len(uncharted) * len(families), 1)
    max_points = max(MIN_CURVE_POINTS, min(MAX_CURVE_POINTS, MAX_REPORT_POINTS // curve_count))
    found = []
    widest = 1
    for title, entries in SECTIONS.items():
        charts = []
        for name, keys in _charts(entries, uncharted):
            series = []
            for (number, family), key in itertools.product(enumerate(families), keys):
                if curves := [columns[run][key] for run in family.runs if key in columns[run]]:
                    points, width = _points(curves, max_points)
                    series.append({"family": number, "key": key, **points})
                    widest = max(widest, width)
            charts.append({"title": name, "keys": keys, "stacked": len(keys) > 1, "series": series})
        if charts:
            found.append({"title": title, "charts": charts})
    notes = [f"A point of a curve is the mean of up to {widest} steps."] if widest > 1 else []
    return found, notes


def _charts(entries: Sequence[Any], uncharted: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each chart's title and metrics, and remove those metrics from `uncharted`."""
    for entry in entries:
        if isinstance(entry, str):
            wanted = [(key, [key]) for key in uncharted if fnmatch.fnmatchcase(key, entry)]
        else:
            wanted = [entry]
        for title, keys in wanted:
            present = [key for key in keys if key in uncharted]
            for key in present:
                uncharted.remove(key)
            if present:
                yield title, present


def _columns(run: Run) -> dict[str, dict[int, float]]:
    """Each metric's finite values by step, with a step's time split into its phases."""
    columns: dict[str, dict[int, float]] = {}
    for row in run.rows:
        numbers = {k: v for k, v in row.items() if isinstance(v, int | float) and math.isfinite(v)}
        if numbers.keys() >= {"time/step", "time/rollout", "time/score", "time/learn"}:
            rollout = numbers.pop("time/rollout")
            numbers["time/generate"] = rollout - numbers["time/score"]
            numbers["time/other"] = numbers["time/step"] - rollout - numbers["time/learn"]
        for key in numbers.keys() - {"step"}:
            columns.setdefault(key, {})[row["step"]] = numbers[key]
    return dict(sorted(columns.items()))


def _points(runs: Sequence[dict[int, float]], max_points: int) -> tuple[dict[str, Any], int]:
    """A curve of the seeds' mean and range, and the number of steps that each point averages."""
    steps = sorted(set[int]().union(*runs))
    width = math.ceil(len(steps) / max_points)
    points: dict[str, list[float]] = {"x": [], "y": [], "low": [], "high": []}
    for start in range(0, len(steps), width):
        span = steps[start : start + width]
        run_means = [
            statistics.fmean(window)
            for run in runs
            if (window := [run[s] for s in span if s in run])
        ]
        points["x"].append(span[-1])
        for name, summary in (("y", statistics.fmean), ("low", min), ("high", max)):
            points[name].append(float(f"{summary(run_means):.5g}"))
    if len(runs) == 1:
        del points["low"], points["high"]
    return points, width
