"""Pictures of the grid: what the model sees, and the walk that it took."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw

from grpohub_gridworld.layouts import GOAL, HAZARD, WALL, Cell, Layout

CELL = 32
FILLS = {WALL: "#3f4650", HAZARD: "#e5534b", GOAL: "#46b361"}
INK = "#1f6feb"


def draw_position(layout: Layout, position: Cell) -> bytes:
    """A PNG with the walker as a disc."""
    image = _board(layout)
    ImageDraw.Draw(image).circle(_centre(position), CELL // 3, fill=INK)
    return _png(image)


def draw_path(layout: Layout, path: Sequence[Cell]) -> bytes:
    """A PNG with the path as a line, from a ring at its start to a dot at its end."""
    image = _board(layout)
    pen = ImageDraw.Draw(image)
    points = list(map(_centre, path))
    pen.line(points, fill=INK, width=3, joint="curve")
    pen.circle(points[0], 8, fill="white", outline=INK, width=3)
    pen.circle(points[-1], 5, fill=INK)
    return _png(image)


def _board(layout: Layout) -> Image.Image:
    side = CELL * len(layout.rows) + 1
    image = Image.new("RGB", (side, side))
    pen = ImageDraw.Draw(image)
    for row, marks in enumerate(layout.rows):
        for column, mark in enumerate(marks):
            box = (column * CELL, row * CELL, (column + 1) * CELL, (row + 1) * CELL)
            pen.rectangle(box, fill=FILLS.get(mark, "white"), outline="#d0d7de")
    return image


def _centre(cell: Cell) -> tuple[float, float]:
    row, column = cell
    return (column + 0.5) * CELL, (row + 0.5) * CELL


def _png(image: Image.Image) -> bytes:
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()
