"""What the model is told of the grid. No view names a move to make."""

from typing import Any

from grpohub_gridworld.layouts import FLOOR, GOAL, HAZARD, MOVES, START, WALL, Cell, Layout, moved
from grpohub_gridworld.picture import draw_position

Observation = str | list[dict[str, Any]]

LEGENDS = {
    "offset": "Walk to the goal. A wall blocks a move and a hazard ends the game.",
    "map": (
        f"Walk from {START} to the goal {GOAL}. A wall {WALL} blocks a move and a hazard {HAZARD} "
        "ends the game."
    ),
    "image": (
        "You are the blue disc. Walk to the green goal. A dark wall blocks a move and a red hazard "
        "ends the game."
    ),
}


def offset(layout: Layout, position: Cell) -> str:
    """Where the goal is, and which neighbouring cells inside the grid are walls or hazards."""
    down, right = (
        goal - current for goal, current in zip(layout.find(GOAL), position, strict=True)
    )
    spans = [(right, "right" if right > 0 else "left"), (down, "down" if down > 0 else "up")]
    text = f"Goal: {', '.join(f'{abs(count)} {way}' for count, way in spans if count)}."
    inside = [
        move for move in MOVES if all(0 <= n < len(layout.rows) for n in moved(position, move))
    ]
    for name, mark in (("Wall", WALL), ("Hazard", HAZARD)):
        if ways := [move for move in inside if layout.at(moved(position, move)) == mark]:
            text += f" {name}: {', '.join(ways)}."
    return text


def whole_map(layout: Layout, position: Cell) -> str:
    """Spaced, so that each cell is a token."""
    rows = [list(row.replace(START, FLOOR)) for row in layout.rows]
    rows[position[0]][position[1]] = START
    return "\n".join(" ".join(row) for row in rows)


TEXT_VIEWS = {"offset": offset, "map": whole_map}


def observe(view: str, layout: Layout, position: Cell, preface: str = "") -> Observation:
    """The grid in this view, after the preface if there is one."""
    if view in TEXT_VIEWS:
        text = TEXT_VIEWS[view](layout, position)
        return f"{preface}\n{text}" if preface else text
    words = [{"type": "text", "text": preface}] if preface else []
    image = {"type": "image", "image": draw_position(layout, position)}
    return [{"role": "user", "content": [*words, image]}]
