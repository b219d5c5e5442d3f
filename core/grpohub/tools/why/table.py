"""One player's episodes as columns of numbers."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpohub.tools.why.rollouts import RewardKey, Rollout

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Table:
    steps: Integers
    """The numbers of the steps that have episodes, in order. A time is an index into this."""
    group_times: Integers
    group_sizes: Integers
    groups: Integers
    """Each episode's group, as an index into the two above."""
    positions: Integers
    """Each episode's place in its step's file."""
    lengths: Integers
    """The number of characters that the policy wrote in each episode."""
    rewards: dict[RewardKey, Floats]
    """Each episode's value, or NaN."""

    def per_group(self, shown: Flags) -> Integers:
        """How many of each group's episodes show a behaviour."""
        return np.bincount(self.groups[shown], minlength=len(self.group_sizes))

    def centred(self, shown: Flags) -> Floats:
        """Whether each episode shows a behaviour, less the rate in its group."""
        return shown - (self.per_group(shown) / self.group_sizes)[self.groups]

    def per_time(self, by_group: Integers) -> Floats:
        return np.bincount(self.group_times, by_group, len(self.steps)).astype(float)

    def mean(self, values: Flags | Integers, start: int, end: int) -> float:
        """The mean of the episodes' values in the times from `start` up to `end`."""
        times = self.group_times[self.groups]
        return float(values[(start <= times) & (times < end)].mean())


class TableBuilder:
    """Takes episodes one at a time, and keeps none of their text."""

    def __init__(self, rollouts: Iterable[Rollout] = ()) -> None:
        self._group_numbers: dict[tuple[int, int], int] = {}
        self._groups = array("q")
        self._positions = array("q")
        self._lengths = array("q")
        self._rewards: dict[RewardKey, array[float]] = {}
        for rollout in rollouts:
            self.add(rollout)

    def add(self, rollout: Rollout) -> None:
        for key in rollout.rewards.keys() - self._rewards.keys():
            self._rewards[key] = array("d", [math.nan]) * len(self._groups)
        for key, column in self._rewards.items():
            column.append(rollout.rewards.get(key, math.nan))
        numbers = self._group_numbers
        self._groups.append(numbers.setdefault((rollout.step, rollout.group), len(numbers)))
        self._positions.append(rollout.position)
        self._lengths.append(sum(map(len, rollout.texts)))

    def build(self) -> Table:
        steps, times = np.unique([step for step, _ in self._group_numbers], return_inverse=True)
        groups = np.array(self._groups)
        rewards = {key: np.array(self._rewards[key]) for key in sorted(self._rewards)}
        positions, lengths = np.array(self._positions), np.array(self._lengths)
        return Table(steps, times, np.bincount(groups), groups, positions, lengths, rewards)
