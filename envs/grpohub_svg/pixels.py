"""Checking a picture against its figures by pixels alone, with no judge."""

import functools
import io
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from grpohub_svg.figures import COLOURS, PLACES, SHAPES, Figure, drawn
from grpohub_svg.markup import Allowed, checked
from grpohub_svg.rendering import rasterise

MIN_AREA = 0.01
MIN_OVERLAP = 0.75
MAX_STRETCH = 1.5
STENCIL = 32

Mask = NDArray[np.bool_]

_NAMES = (*COLOURS, "white")
_HUES = {
    15: "red",
    45: "orange",
    70: "yellow",
    170: "green",
    260: "blue",
    315: "purple",
    345: "pink",
}
"""Each colour under the angle where it ends. Red comes round again."""


def share_right(png: bytes, figures: Sequence[Figure]) -> float:
    """The share of figures with the right colour, shape and place, at any size that shows."""
    colours = _colours(png)
    masks = [colours == _NAMES.index(figure.colour) for figure in figures]
    right = sum(_shows(mask, figure) for mask, figure in zip(masks, figures, strict=True))
    # Otherwise one picture with a shape in every colour would answer every task.
    asked_for = sum(mask.sum() for mask in masks) > 0.5 * (colours != _NAMES.index("white")).sum()
    return right / len(figures) if asked_for else 0.0


def _colours(png: bytes) -> NDArray[np.intp]:
    """Each pixel's colour by name, over a range of shades. A shape's soft edge counts as white."""
    hsv = np.asarray(Image.open(io.BytesIO(png)).convert("RGB").convert("HSV")) / 255
    angle = 360 * hsv[..., 0]
    saturation = hsv[..., 1]
    value = hsv[..., 2]
    rules = [
        ("black", value < 0.25),
        ("white", (saturation < 0.15) & (value > 0.9)),
        ("gray", saturation < 0.15),
        ("brown", ((angle < 45) | (angle >= 345)) & (value < 0.68)),
        ("pink", ((angle < 15) | (angle >= 345)) & (saturation < 0.5)),
        *((name, angle < end) for end, name in _HUES.items()),
    ]
    names, conditions = zip(*rules, strict=True)
    nearest = np.select(conditions, list(map(_NAMES.index, names)), _NAMES.index("red"))
    flat = np.all([np.roll(nearest, n, axis) == nearest for n in (-1, 1) for axis in (0, 1)], 0)
    return np.where(flat, nearest, _NAMES.index("white"))


def _shows(mask: Mask, figure: Figure) -> bool:
    if mask.mean() < MIN_AREA:
        return False
    rows, columns = np.nonzero(mask)
    if not 1 / MAX_STRETCH <= (np.ptp(rows) + 1) / (np.ptp(columns) + 1) <= MAX_STRETCH:
        return False
    centre = (100 * columns.mean() / len(mask), 100 * rows.mean() / len(mask))
    if figure.place and math.dist(centre, PLACES[figure.place]) > 20:
        return False
    stencil = _stencil(mask)
    overlaps = {
        s: (stencil & _reference(s)).sum() / (stencil | _reference(s)).sum() for s in SHAPES
    }
    return bool(overlaps[figure.shape] >= max(MIN_OVERLAP, *overlaps.values()))


def _stencil(mask: Mask) -> Mask:
    image = Image.fromarray(mask)
    return np.asarray(image.crop(image.getbbox()).resize((STENCIL, STENCIL)))


@functools.cache
def _reference(shape: str) -> Mask:
    png = rasterise(checked(drawn([Figure("black", shape)]), 224, Allowed()))
    return _stencil(_colours(png) == _NAMES.index("black"))
