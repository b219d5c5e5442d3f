"""Grids that can always be solved, divided between training and evaluation."""

import random
import zlib
from collections import deque
from dataclasses import dataclass
from functools import cached_property

import grpohub as gh

Cell = tuple[int, int]
"""Row and column, from the top left."""

MOVES: dict[str, Cell] = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
START, GOAL, WALL, HAZARD, FLOOR = "@G#X."
ATTEMPTS = 2000


@dataclass(frozen=True)
class Layout:
    """A square map, as rows of the characters above."""

    rows: tuple[str, ...]

    def at(self, cell: Cell) -> str:
        """What stands on a cell. Beyond the edge, that is wall."""
        inside = all(0 <= index < len(self.rows) for index in cell)
        return self.rows[cell[0]][cell[1]] if inside else WALL

    def find(self, mark: str) -> Cell:
        return divmod("".join(self.rows).index(mark), len(self.rows))

    @cached_property
    def distances(self) -> dict[Cell, int]:
        """The moves to the goal on a safe path, from every cell that has one."""
        found = {self.find(GOAL): 0}
        queue = deque([self.find(GOAL)])
        while queue:
            cell = queue.popleft()
            for neighbour in (moved(cell, move) for move in MOVES):
                if neighbour not in found and self.at(neighbour) not in (WALL, HAZARD):
                    found[neighbour] = found[cell] + 1
                    queue.append(neighbour)
        return found

    @property
    def split(self) -> str:
        """Decided by the map alone, so that no map can be in both."""
        return "train" if zlib.crc32("".join(self.rows).encode()) % 5 else "eval"


def moved(cell: Cell, move: str) -> Cell:
    return cell[0] + MOVES[move][0], cell[1] + MOVES[move][1]


def generate(name: str, split: str, size: int, walls: int, hazards: int, longest: int) -> Layout:
    """The layout with this name, whose shortest safe path has at most `longest` moves."""
    rng = random.Random(name)
    cells = list((START + GOAL + WALL * walls + HAZARD * hazards).ljust(size * size, FLOOR))
    for _ in range(ATTEMPTS):
        rng.shuffle(cells)
        layout = Layout(tuple("".join(cells[n : n + size]) for n in range(0, len(cells), size)))
        if (
            layout.split == split
            and layout.distances.get(layout.find(START), longest + 1) <= longest
        ):
            return layout
    raise gh.UsageError("almost no grid this full can be solved; lower env.walls or env.hazards.")
