"""The conditions of gates and verdicts, such as `low(b.score - a.score) > 0.05`.

They are parsed as Python but never run as it. A value that is missing or divided by zero is NaN,
and a comparison with NaN is neither true nor false, but None.
"""

import ast
import functools
import keyword
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from grpohub.errors import UsageError, did_you_mean
from grpohub.evaluation.intervals import Observations, interval, spread

MAX_CHARACTERS = 1000
MAX_DEPTH = 50

Values = Mapping[str, Mapping[str, Observations]]
"""Per-seed values, by arm and then by the metric's name under `measures`."""

_ARITHMETIC: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: lambda a, b: np.divide(a, np.where(b == 0, np.nan, b)),
}
_COMPARISONS = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_EXTREMES = {"min": np.minimum, "max": np.maximum}
_OVER_SEEDS: dict[str, Callable[[Observations], float]] = {
    "low": lambda values: interval(values)[0],
    "high": lambda values: interval(values)[1],
    "spread": spread,
}
_GRAMMAR = (
    "A condition compares with < <= > >=, and joins with and, or, not. Its numbers are made of "
    "ARM.MEASURE, + - * /, abs, min, max, low, high and spread."
)


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name) or keyword.iskeyword(name):
        raise UsageError(
            f"{name[:50]!r} cannot stand in a condition; name arms and measures with up to 40 "
            "letters, digits and _, as in dr_grpo."
        )


class Condition:
    """A parsed condition. The constructor raises `UsageError` for any mistake in the text."""

    def __init__(self, text: str, arms: Collection[str], measures: Collection[str]) -> None:
        self.text = " ".join(re.sub("#.*", "", text).split())
        if len(self.text) > MAX_CHARACTERS:
            raise UsageError(f"a condition has at most {MAX_CHARACTERS:,} characters.")
        try:
            self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise UsageError(f"{self.text!r} cannot be read. {_GRAMMAR}") from error
        level: list[ast.AST] = [self._tree]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise UsageError(f"a condition nests at most {MAX_DEPTH} levels deep.")
        self.holds({arm: {measure: np.ones(2) for measure in measures} for arm in arms})

    def holds(self, values: Values) -> bool | None:
        return _truth(self._tree, values)

    def terms(self, values: Values) -> Iterator[tuple[str, float]]:
        """The expressions that the condition compares, each with its value."""
        for node in ast.walk(self._tree):
            if not isinstance(node, ast.Compare):
                continue
            for side in (node.left, *node.comparators):
                if any(isinstance(part, ast.Attribute) for part in ast.walk(side)):
                    yield ast.unparse(side), float(_number(side, values))


def _truth(node: ast.expr, values: Values) -> bool | None:
    match node:
        case ast.BoolOp(op, parts):
            return _joined([_truth(part, values) for part in parts], isinstance(op, ast.Or))
        case ast.UnaryOp(ast.Not(), part):
            return None if (truth := _truth(part, values)) is None else not truth
        case ast.Compare(first, ops, rest) if all(type(op) in _COMPARISONS for op in ops):
            sides = [float(_number(side, values)) for side in (first, *rest)]
            truths = [
                None if math.isnan(a) or math.isnan(b) else _COMPARISONS[type(op)](a, b)
                for a, op, b in zip(sides, ops, sides[1:], strict=False)
            ]
            return _joined(truths, decisive=False)
    raise UsageError(f"{ast.unparse(node)!r} is not a condition. {_GRAMMAR}")


def _joined(truths: list[bool | None], decisive: bool) -> bool | None:
    """One `decisive` part decides the whole: True does for `or`, and False for `and`."""
    if decisive in truths:
        return decisive
    return None if None in truths else not decisive


def _number(node: ast.expr, values: Values, by_seed: bool = False) -> Any:
    """A measure stands for its mean, or with `by_seed` for each seed's value."""
    inner = functools.partial(_number, values=values, by_seed=by_seed)
    match node:
        case ast.Constant(int() | float() as number) if abs(number) < 1e100:
            return float(number)
        case ast.Attribute(ast.Name(arm), measure):
            seed_values = _look_up(_look_up(values, arm, "arm"), measure, "measure")
            return seed_values if by_seed else seed_values.mean()
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, part):
            return -inner(part) if isinstance(sign, ast.USub) else inner(part)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](inner(left), inner(right))
        case ast.Call(ast.Name("abs"), [part], []):
            return abs(inner(part))
        case ast.Call(ast.Name(name), [_, _, *_] as parts, []) if name in _EXTREMES:
            return functools.reduce(_EXTREMES[name], map(inner, parts))
        case ast.Call(ast.Name(name), [part], []) if name in _OVER_SEEDS:
            return _OVER_SEEDS[name](np.atleast_1d(_number(part, values, by_seed=True)))
    raise UsageError(f"{ast.unparse(node)!r} is not a number. {_GRAMMAR}")


def _look_up(known: Mapping[str, Any], name: str, kind: str) -> Any:
    if name not in known:
        raise UsageError(f"there is no {kind} {name!r}{did_you_mean(name, known)}")
    return known[name]
