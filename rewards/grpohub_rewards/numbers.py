"""The reward for the right number."""

import re
from fractions import Fraction

from pydantic import NonNegativeFloat

import grpohub as gh
from grpohub_rewards.tags import answer_in, expected_of

MAX_CHARACTERS = 1000
LARGEST_EXPONENT = 1000

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
# After a word or a number, a hyphen is no minus sign.
_NUMBER = re.compile(rf"((?<![\w)])-)?[$€£]?({_DECIMAL})(?:/({_DECIMAL}))?")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")


@gh.reward
def numeric(
    episode: gh.Episode,
    tolerance: NonNegativeFloat = 0.0,
    relative: NonNegativeFloat = 0.0,
    tag: str = "",
) -> float:
    """1 if the reply's last number is the task's answer, else 0.

    It may be off by `tolerance`, or by the share `relative` of the answer. 1,234.5, 3/4 and 1e-3
    are numbers, and a comma never starts decimals.
    """
    answer = expected_of(episode)
    expected = _value(_NUMBER.fullmatch(_plain(answer).removeprefix("+").removesuffix("%")))
    if expected is None:
        raise ValueError(f"the answer of task {episode.task.id!r}, {answer!r:.60}, is no number")
    found = list(_NUMBER.finditer(_plain(answer_in(episode.reply, tag) or "")))
    given = _value(found[-1]) if found else None
    allowed = max(Fraction(str(tolerance)), Fraction(str(relative)) * abs(expected))
    return float(given is not None and abs(given - expected) <= allowed)


def _plain(text: str) -> str:
    """Without typeset minus signs, and LaTeX's ways to write a number."""
    text = re.sub(r"[\u2212\u2013]", "-", text).replace("{,}", ",").replace("\\$", "$")
    return _FRACTION.sub(lambda match: f"{match[1]}/{match[2]}", text)


def _value(match: re.Match[str] | None) -> Fraction | None:
    """Exact, so that long integers differ in their last digit. None if it is too large to hold."""
    if match is None or len(match[0]) > MAX_CHARACTERS:
        return None
    if any(int(power) > LARGEST_EXPONENT for power in re.findall(r"[eE][-+]?(\d+)", match[0])):
        return None
    numerator, denominator = (
        Fraction(part.replace(",", "")) for part in (match[2], match[3] or "1")
    )
    return (-numerator if match[1] else numerator) / denominator if denominator else None
