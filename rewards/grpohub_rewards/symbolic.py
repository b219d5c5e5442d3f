"""The reward for mathematically equal answers."""

import importlib.util
import logging
import re
from collections.abc import Callable
from decimal import Decimal

from pydantic import PositiveFloat

import grpohub as gh
from grpohub_rewards.tags import answer_in, expected_of

MEMORY = 2**30


@gh.reward
class Math:
    """1 if math-verify finds the reply's answer equal to the task's, else 0.

    It runs isolated, and a reply that takes over `seconds` to check scores 0.
    """

    def __init__(self, tag: str = "", seconds: PositiveFloat = 5.0) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise gh.UsageError(
                "the reward `math` needs the package math-verify, which is in grpohub's extra "
                "`math`: pip install math-verify"
            )
        self._tag = tag
        self._equal: Callable[[str, str], bool] = gh.isolated(_Verifier(), seconds, MEMORY)
        self.concurrency = vars(self._equal)["concurrency"]

    def __call__(self, episode: gh.Episode) -> float:
        expected = expected_of(episode)
        given = answer_in(episode.reply, self._tag)
        if re.fullmatch(r"-?[\d.]+e[-+]?\d{1,3}", expected):  # in LaTeX, that e is Euler's number
            expected = f"{Decimal(expected):f}"
        try:
            # Inside a tag stands the answer alone, which need not be marked as mathematics.
            return float(
                given is not None and self._equal(expected, _marked(given) if self._tag else given)
            )
        except (TimeoutError, MemoryError, ChildProcessError):
            return 0.0


def _marked(answer: str) -> str:
    return answer if "$" in answer or "\\boxed" in answer else f"${answer}$"


class _Verifier:
    def __setstate__(self, state: object) -> None:
        """In the worker: the slow imports come before any call's time limit."""
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        self("1/2", r"$\frac{1}{2}$")

    def __getstate__(self) -> bool:
        return True

    def __call__(self, expected: str, given: str) -> bool:
        import math_verify

        # Its own time limits are signals, which a long native call would ignore.
        gold = math_verify.parse(_marked(expected), parsing_timeout=None)
        if not gold:
            raise ValueError(f"math-verify cannot read the task's answer {expected!r:.60}")
        found = math_verify.parse(given, parsing_timeout=None)
        return math_verify.verify(gold, found, timeout_seconds=None)
