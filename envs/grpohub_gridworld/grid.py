"""The grid itself: an ordinary Gymnasium environment with four discrete actions."""

from typing import Any

import gymnasium

from grpohub_gridworld.layouts import GOAL, HAZARD, MOVES, START, WALL, Layout, moved

GOAL_REWARD = 1.0
HAZARD_REWARD = -1.0
BUMP_REWARD = -0.1
MOVE_REWARD = -0.02


class Grid(gymnasium.Env[Any, Any]):
    """The observation is the number of the agent's cell. Actions are in the order of `MOVES`.

    With `dense`, a move also earns the share of the shortest path that it gains or loses.
    """

    def __init__(self, layout: Layout, dense: bool) -> None:
        self.layout = layout
        self._dense = dense
        self.observation_space = gymnasium.spaces.Discrete(len(layout.rows) ** 2)
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))
        self.path = [layout.find(START)]
        self.optimum = layout.distances[self.path[0]]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.path = self.path[:1]
        return self._observation(), {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        position = self.path[-1]
        target = moved(position, list(MOVES)[action])
        met = self.layout.at(target)
        if met != WALL:
            self.path.append(target)
        reward = {GOAL: GOAL_REWARD, HAZARD: HAZARD_REWARD}.get(met, 0.0)
        if self._dense and met == WALL:
            reward += BUMP_REWARD
        elif self._dense and met != HAZARD:
            gain = self.layout.distances[position] - self.layout.distances[target]
            reward += gain / self.optimum + MOVE_REWARD
        return self._observation(), reward, met in (GOAL, HAZARD), False, {"met": met}

    def _observation(self) -> int:
        row, column = self.path[-1]
        return row * len(self.layout.rows) + column
