"""The grid as an environment for a language model."""

import re
from collections.abc import Sequence
from typing import Any, Literal, Self

import pydantic

import grpohub as gh
from grpohub_gridworld.grid import Grid
from grpohub_gridworld.layouts import GOAL, HAZARD, MOVES, START, Layout, generate, moved
from grpohub_gridworld.picture import draw_path
from grpohub_gridworld.views import LEGENDS, Observation, observe

TASKS = {"train": 100_000, "eval": 256}
UNREADABLE_REWARD = -0.1
ASK = "Answer with one word: up, down, left or right."

_MOVE = re.compile(rf"\b({'|'.join(MOVES)})\b", re.IGNORECASE | re.ASCII)


class GridWorld(gh.Env):
    """Walk to the goal on a grid with walls and hazards, one move a turn.

    The first move that a reply names counts. A reply that names none costs 0.1 and the turn.
    Every grid can be solved, and evaluation uses only grids that training never sees.
    """

    class Config(gh.EnvConfig):
        size: int = pydantic.Field(4, ge=3, le=32)
        """Cells along a side. An episode has one and a half times as many turns."""
        walls: float = pydantic.Field(0.06, ge=0, le=0.5)
        """The share of cells that are walls."""
        hazards: float = pydantic.Field(0.06, ge=0, le=0.5)
        """The share of cells that end the episode with reward -1."""
        reward: Literal["dense", "sparse"] = "dense"
        """`sparse` pays 1 at the goal; `dense` pays for each move's progress too."""
        view: Literal["offset", "map", "image"] = "offset"
        """`offset` tells where the goal is and what is next to you; `map` shows the whole grid in
        characters, and `image` as a picture, which needs a vision-language model."""

        @pydantic.model_validator(mode="after")
        def _leaves_room(self) -> Self:
            if round(self.walls + self.hazards, 9) > 0.6:
                raise ValueError("walls and hazards together must not exceed 0.6")
            return self

    config: Config
    defaults = {
        "steps": 50,
        "optimizer.lr": 3e-4,
        "optimizer.schedule": "constant",
        "sampling.max_tokens": 3,
        "batch.group_size": 6,
        "learner.token_budget": 1024,
    }

    def __init__(self, config: Config | None = None) -> None:
        super().__init__(config)
        self.max_turns = self.config.size * 3 // 2

    def tasks(self, split: str) -> Sequence[gh.Task]:
        return gh.LazyTasks(TASKS[split], lambda number: self._task(f"{split}-{number}", split))

    def _task(self, name: str, split: str) -> gh.Task:
        size = self.config.size
        view = self.config.view
        walls, hazards = (
            round(share * size**2) for share in (self.config.walls, self.config.hazards)
        )
        layout = generate(name, split, size, walls, hazards, longest=self.max_turns - 1)
        prompt = observe(view, layout, layout.find(START), f"{LEGENDS[view]} {ASK}")
        return gh.Task(name, prompt, data={"rows": list(layout.rows)})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        start = super().reset(seed=seed, options=options)
        self.grid = Grid(Layout(tuple(self.task.data["rows"])), self.config.reward == "dense")
        self.grid.reset(seed=seed)
        self.metrics = {"success": 0, "hazard": 0, "unreadable": 0}
        self._turns = 0
        return start

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._turns += 1
        if not (move := _MOVE.search(action)):
            self.metrics["unreadable"] += 1
            return self._view(ASK), UNREADABLE_REWARD, False, False, {}
        _, reward, ended, _, info = self.grid.step(list(MOVES).index(move[1].lower()))
        if not ended:
            return self._view(), reward, False, False, info
        self.metrics |= {"success": info["met"] == GOAL, "hazard": info["met"] == HAZARD}
        if info["met"] == GOAL:
            self.metrics["steps_over_optimum"] = self._turns - self.grid.optimum
        self._attach_path()
        return (
            "You reached the goal." if info["met"] == GOAL else "A hazard!",
            reward,
            True,
            False,
            info,
        )

    def on_end(self, stop: str) -> None:
        self._attach_path()

    def solve(self) -> str:
        position = self.grid.path[-1]
        distances = self.grid.layout.distances
        # Sideways first, the order in which the offset view names the way.
        ways = ("left", "right", "up", "down")
        return next(
            way for way in ways if distances.get(moved(position, way)) == distances[position] - 1
        )

    def _view(self, preface: str = "") -> Observation:
        return observe(self.config.view, self.grid.layout, self.grid.path[-1], preface)

    def _attach_path(self) -> None:
        self.attach("path", draw_path(self.grid.layout, self.grid.path), "image/png")
