"""Coloured shapes in named places: the scenes whose right drawing is known."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

COLOURS = ("red", "green", "blue", "yellow", "orange", "purple", "pink", "brown", "black", "gray")
FILLS = {"brown": "saddlebrown"}
"""Where the keyword misleads: SVG's own brown is a dark red."""
SHAPES = ("circle", "square", "triangle", "star")
PLACES = {
    "top left": (25, 25),
    "top right": (75, 25),
    "bottom left": (25, 75),
    "bottom right": (75, 75),
}


class Figure(NamedTuple):
    colour: str
    shape: str
    place: str = ""
    """Anywhere, if empty."""

    def __str__(self) -> str:
        article = "an" if self.colour[0] in "aeiou" else "a"
        location = f" at the {self.place}" if self.place else ""
        return f"{article} {self.colour} {self.shape}{location}"

    @property
    def held_out(self) -> bool:
        """One shape of each colour, so training sees every colour and every shape."""
        return COLOURS.index(self.colour) % len(SHAPES) == SHAPES.index(self.shape)


def single_figures(split: str) -> list[Figure]:
    every = (Figure(colour, shape) for colour in COLOURS for shape in SHAPES)
    return [figure for figure in every if figure.held_out == (split == "eval")]


def layout(name: str, split: str, count: int) -> list[Figure]:
    """Figures of this split, in different colours and places."""
    rng = random.Random(name)
    pool = single_figures(split)
    places = sorted(rng.sample(list(PLACES), count), key=list(PLACES).index)
    return [
        rng.choice([figure for figure in pool if figure.colour == colour])._replace(place=place)
        for colour, place in zip(rng.sample(COLOURS, count), places, strict=True)
    ]


def described(figures: Sequence[Figure]) -> str:
    *others, last = map(str, figures)
    return f"{', '.join(others)} and {last}" if others else last


def drawn(figures: Sequence[Figure]) -> str:
    return f'<svg viewBox="0 0 100 100">{"".join(map(_element, figures))}</svg>'


def _element(figure: Figure) -> str:
    (x, y) = PLACES.get(figure.place, (50, 50))
    r = 20 if figure.place else 40
    if figure.shape == "circle":
        outline = f'circle cx="{x}" cy="{y}" r="{r}"'
    elif figure.shape == "square":
        outline = f'rect x="{x - r}" y="{y - r}" width="{2 * r}" height="{2 * r}"'
    else:
        corners = [(x, y - r), (x + r, y + r), (x - r, y + r)]
        if figure.shape == "star":  # a pentagram: five corners, where its outline has ten
            turns = (0.8 * math.pi * n for n in range(5))
            corners = [(round(x + r * math.sin(t)), round(y - r * math.cos(t))) for t in turns]
        outline = f'polygon points="{" ".join(f"{a},{b}" for a, b in corners)}"'
    return f'<{outline} fill="{FILLS.get(figure.colour, figure.colour)}"/>'
