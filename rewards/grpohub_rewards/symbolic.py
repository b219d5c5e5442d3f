"""The reward for mathematically equal answers."""

import importlib.util
import logging
import math
from collections.abc import Callable
from typing import Any

from pydantic import PositiveFloat

import grpohub as gh
from grpohub_rewards.answers import accepted_answers, final_answer
from grpohub_rewards.formulas import as_latex, as_words, reply_as_latex, reply_as_words
from grpohub_rewards.tags import answer_in

MEMORY = 2**30
DECIMALS = 6
"""math-verify rounds decimals to this many places. Below 0.01 that is too coarse."""
SIGNIFICANT_DIGITS = 5


@gh.reward
class Math:
    """1 if math-verify finds the reply's answer equal to the task's, else 0.

    It runs isolated, and a reply that takes over `seconds` to check scores 0.
    """

    def __init__(
        self, tag: str = "", seconds: PositiveFloat = 5.0, any_of: bool | None = None
    ) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise gh.UsageError(
                "the reward `math` needs the package math-verify, which is in grpohub's extra "
                "`math`: pip install math-verify"
            )
        self._tag = tag
        self._any_of = any_of
        self._equal: Callable[[list[str], str], bool] = gh.isolated(_Verifier(), seconds, MEMORY)
        self.concurrency = vars(self._equal)["concurrency"]

    def __call__(self, episode: gh.Episode) -> float:
        answers = [final_answer(answer) for answer in accepted_answers(episode, self._any_of)]
        given = answer_in(episode.reply, self._tag)
        try:
            return float(given is not None and self._equal(answers, given))
        except (TimeoutError, MemoryError, ChildProcessError):
            return 0.0


class _Verifier:
    def __setstate__(self, state: object) -> None:
        """Runs in the worker, so that the slow imports come before any call's time limit."""
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        self(["1/2"], r"$\frac{1}{2}$")

    def __getstate__(self) -> bool:
        return True

    def __call__(self, answers: list[str], reply: str) -> bool:
        return any(_is_equal(answer, reply) for answer in answers)


def _is_equal(answer: str, reply: str) -> bool:
    import math_verify

    if (words := as_words(answer)) is not None:
        return words == reply_as_words(reply)
    # Its own time limits are signals, which a long native call would ignore.
    gold = math_verify.parse(as_latex(answer), parsing_timeout=None)
    if not gold:
        raise ValueError(f"math-verify cannot read the task's answer {answer!r:.60}")
    found = math_verify.parse(reply_as_latex(reply), parsing_timeout=None)
    if not found:
        return False
    decimals = max(_decimals_needed(gold[0]), _decimals_needed(found[0]))
    is_equal = math_verify.verify(gold, found, float_rounding=decimals, timeout_seconds=None)
    return is_equal and not _are_different_tiny_numbers(gold[0], found[0])


def _decimals_needed(expression: Any) -> int:
    """Enough places to keep the significant digits of the expression's smallest decimal."""
    import sympy

    decimals = () if isinstance(expression, str) else expression.atoms(sympy.Float)
    smallest = min((abs(decimal) for decimal in decimals if not decimal.is_zero), default=1)
    return max(DECIMALS, SIGNIFICANT_DIGITS - 1 - math.floor(sympy.log(smallest, 10).evalf()))


def _are_different_tiny_numbers(first: Any, second: Any) -> bool:
    """math-verify takes any difference under about 1e-15 for zero."""
    if not all(getattr(value, "is_number", False) for value in (first, second)):
        return False
    first = first.doit().evalf()
    second = second.doit().evalf()
    if not (first.is_finite and second.is_finite):
        return False
    size = max(abs(first), abs(second))
    return bool(
        size < 10**-DECIMALS and abs(first - second) > size * 10 ** (1 - SIGNIFICANT_DIGITS)
    )
