"""A picture of a walk."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw

from grpohub_gridworld.layouts import GOAL, HAZARD, WALL, Cell, Layout

CELL = 32
FILLS = {WALL: "#3f4650", HAZARD: "#e5534b", GOAL: "#46b361"}
INK = "#1f6feb"


def draw_path(layout: Layout, path: Sequence[Cell]) -> bytes:
    """A PNG with the path as a line, from a ring at its start to a dot at its end."""
    side = CELL * len(layout.rows) + 1
    image = Image.new("RGB", (side, side))
    pen = ImageDraw.Draw(image)
    for row, marks in enumerate(layout.rows):
        for column, mark in enumerate(marks):
            box = (column * CELL, row * CELL, (column + 1) * CELL, (row + 1) * CELL)
            pen.rectangle(box, fill=FILLS.get(mark, "white"), outline="#d0d7de")
    points = [((column + 0.5) * CELL, (row + 0.5) * CELL) for row, column in path]
    pen.line(points, fill=INK, width=3, joint="curve")
    pen.circle(points[0], 8, fill="white", outline=INK, width=3)
    pen.circle(points[-1], 5, fill=INK)
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()
