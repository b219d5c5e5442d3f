"""Whether a behaviour's rate changed in the course of a run, and when."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from grpohub.tools.why.table import Flags, Floats, Integers, Table

EVEN_WINDOWS = 12
INNER_END_PENALTY = 10.0
"""A move may leave out the run's start or end only if that adds this much to its deviance."""
MIN_GROUPS = 8
"""A rate that is shown rests on at least this many groups, if the run has them."""
MAX_OPPOSITE_TREND = 1.5
"""The z-score up to which the share of groups that show a behaviour may go against its move."""
_GRID = 16


@dataclass(frozen=True)
class Move:
    """The rate in the times from `start` up to `cut` differs from that from there up to `end`."""

    start: int
    cut: int
    end: int
    change: float
    p_value: float
    """It allows for the choice among all such windows."""

    @property
    def sign(self) -> int:
        return -1 if self.change < 0 else 1


@dataclass(frozen=True)
class Level:
    first_step: int
    last_step: int
    rate: float


@dataclass(frozen=True)
class Course:
    """A move in detail: the rate held one level, began to move, and reached another."""

    before: Level
    first_step: int
    after: Level

    def adjoins(self, other: "Course") -> bool:
        """Whether each began before the other was half done, as the stages of one trend do."""
        shorter = min(each.after.first_step - each.before.last_step for each in (self, other))
        return abs(self.first_step - other.first_step) <= shorter / 2


def window_edges(times: int) -> Integers:
    """Even windows, with ever shorter ones at both ends, where a run changes quickly or last."""
    even = np.linspace(0, times, EVEN_WINDOWS + 1).round().astype(int)
    short = 2 ** np.arange((times // EVEN_WINDOWS).bit_length())
    return np.unique(np.concatenate([even, short, times - short]))


@functools.lru_cache(maxsize=16)
def _splits(times: int) -> tuple[Integers, Integers]:
    """The edges, and three rows of indices into them: each way to pick a start, cut and end."""
    edges = window_edges(times)
    return edges, np.array(list(itertools.combinations(range(len(edges)), 3))).T


def largest_moves(table: Table, by_group: Integers) -> list[Move]:
    """The clearest rise and the clearest fall, by a likelihood-ratio test on each split."""
    times = len(table.steps)
    if times < 2:
        return []
    edges, (starts, cuts, ends) = _splits(times)
    hits = _between(table.per_time(by_group), edges)
    sizes = _between(table.per_time(table.group_sizes), edges)
    rates = hits / np.maximum(sizes, 1)
    fits = _log_likelihood(hits, sizes)
    deviances = 2 * (fits[starts, cuts] + fits[cuts, ends] - fits[starts, ends])
    changes = rates[cuts, ends] - rates[starts, cuts]
    inner_ends = np.add(starts > 0, ends < len(edges) - 1, dtype=int)
    scores = deviances - INNER_END_PENALTY * inner_ends
    moves = []
    for sign in (1, -1):
        best = np.argmax(np.where(sign * changes > 0, scores, -np.inf))
        if sign * changes[best] > 0:
            start, cut, end = (int(edges[row[best]]) for row in (starts, cuts, ends))
            deviance = deviances[best] / _dispersion(table, by_group, (start, cut, end))
            # The splits with no, one and two inner ends share the chance of a false alarm equally.
            tests = 3 * np.count_nonzero(inner_ends == inner_ends[best])
            of_split = math.erfc(math.sqrt(max(deviance, 0) / 2)) * tests
            of_trend = math.erfc(max(_trend_where_shown(table, by_group, sign), 0) / math.sqrt(2))
            p_value = 2 * min(of_split, of_trend)
            moves.append(Move(start, cut, end, float(changes[best]), p_value))
    return moves


def _between(by_time: Floats, edges: Integers) -> Floats:
    """The sum from each edge up to each later one."""
    totals = np.concatenate([[0], np.cumsum(by_time)])[edges]
    return np.maximum(totals[None, :] - totals[:, None], 0)


def _log_likelihood(hits: Floats, sizes: Floats) -> Floats:
    """That of so many hits, at the rate that they have."""
    counts = np.stack([hits, sizes - hits])
    return (counts * np.log(np.maximum(counts, 1) / np.maximum(sizes, 1))).sum(axis=0)


def _dispersion(table: Table, by_group: Integers, split: tuple[int, int, int]) -> float:
    """How many episodes count as one observation, since those of a group share their task."""
    times = table.group_times
    sides = [(start <= times) & (times < end) for start, end in itertools.pairwise(split)]
    both = sides[0] | sides[1]
    usual = round(by_group[both].sum() / table.group_sizes[both].sum())
    dispersions = [1.0]
    for side in sides:
        hits, sizes = by_group[side], table.group_sizes[side]
        rate = hits.sum() / sizes.sum()
        if 0 < rate < 1:
            pearson = ((hits - rate * sizes) ** 2 / (sizes * rate * (1 - rate))).sum()
            # The group's size stands for one more group, in case there are only a few.
            dispersions.append((pearson + sizes.mean()) / len(sizes))
        elif rate != usual:
            dispersions.append(sizes.mean())
    return float(max(dispersions))


def _trend_where_shown(table: Table, by_group: Integers, sign: int) -> float:
    """The z-score of a trend in this direction, among the groups that show the behaviour at all.

    If only some tasks allow a behaviour, the luck of drawing them hides its move among all groups.
    """
    # A smaller group that shows it at all has a higher rate, so only one size is compared.
    has_usual_size = table.group_sizes == np.bincount(table.group_sizes).argmax()
    times, hits = table.group_times[has_usual_size], by_group[has_usual_size]
    # At a steady rate, groups whose episodes grow alike show it more fully, but fewer show it.
    if sign * _trend(times, hits > 0) < -MAX_OPPOSITE_TREND:
        return 0.0
    return sign * _trend(times[hits > 0], hits[hits > 0])


def _trend(times: Integers, values: Integers | Flags) -> float:
    """Their correlation, in standard deviations of the correlation with shuffled values."""
    if len(times) < 2 or times.std() == 0 or values.std() == 0:
        return 0.0
    return float(np.corrcoef(times, values)[0, 1] * math.sqrt(len(times) - 1))


def course_of(table: Table, by_group: Integers, move: Move, begun: int | None = None) -> Course:
    """Fit a level, a straight ramp and a level. The move began at the foot of the ramp.

    `begun` is a step at which the move is known to have been under way.
    """
    window = slice(move.start, move.end)
    steps = table.steps[window]
    hits = table.per_time(by_group)[window]
    sizes = table.per_time(table.group_sizes)[window]
    foot, top = _ramp(move.sign * hits, sizes)
    if begun is not None:
        foot = min(foot, max(int(np.searchsorted(steps, begun)) - 1, 0))
    cut = move.cut - move.start
    least = math.ceil(MIN_GROUPS * len(table.steps) / len(table.group_sizes))

    def level(start: int, end: int) -> Level:
        rate = hits[start:end].sum() / sizes[start:end].sum()
        return Level(int(steps[start]), int(steps[end - 1]), float(rate))

    before_end = max(foot + 1, min(least, cut, top))
    after_start = max(min(top, max(len(steps) - least, cut)), before_end)
    return Course(level(0, before_end), int(steps[foot + 1]), level(after_start, len(steps)))


def _ramp(hits: Floats, sizes: Floats) -> tuple[int, int]:
    """The last time at the lower level and the first at the upper, by weighted least squares."""
    last = len(sizes) - 1
    residuals = hits - sizes * hits.sum() / sizes.sum()
    foot = top = last // 2
    reach = last
    # Each round searches a finer grid around the best pair of the round before.
    while True:
        stride = math.ceil(reach / _GRID)
        offsets = np.arange(-_GRID, _GRID + 1) * stride
        feet, tops = np.meshgrid(*(np.unique(np.clip(t + offsets, 0, last)) for t in (foot, top)))
        feet, tops = feet[feet < tops], tops[feet < tops]
        ramps = np.clip((np.arange(last + 1) - feet[:, None]) / (tops - feet)[:, None], 0, 1)
        variances = ramps**2 @ sizes - (ramps @ sizes) ** 2 / sizes.sum()
        best = np.argmax(ramps @ residuals / np.sqrt(variances))
        foot, top = int(feet[best]), int(tops[best])
        if stride == 1:
            return foot, top
        reach = 2 * stride
