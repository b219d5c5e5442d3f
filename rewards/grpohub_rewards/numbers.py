"""The reward for the right number."""

import re
from fractions import Fraction

from pydantic import NonNegativeFloat

import grpohub as gh
from grpohub_rewards.answers import accepted_answers, final_answer, marked_answers
from grpohub_rewards.notation import plain_notation
from grpohub_rewards.tags import answer_in

MAX_CHARACTERS = 1000
MAX_EXPONENT = 1000
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
_EXPONENT = r"(?:\^|\*\*)[ ]?(?:\{[ ]?[-+]?\d+[ ]?\}|\([-+]?\d+\)|[-+]?\d+)"
_TOKEN = re.compile(
    rf"""
    # The digits of an index, of a unit's power, or of a name such as CO2 are no number.
    [\^_](?:\{{[^{{}}]*\}}|-?\d+)
    | (?!(?:Rs|RM|USD|EUR|GBP)\d)[A-Za-z]+\d[A-Za-z\d]*
    | [A-Za-z]+
    # After a word or a number, a hyphen is no minus sign.
    | (?P<minus>(?<![A-Za-z\d)}}])-)?[$€£¥₹]?
      (?:(?P<whole>\d+)[ ](?=\d+/\d))?
      (?P<above>{_DECIMAL})(?P<power>{_EXPONENT})?
      (?:[ ]?/[ ]?(?P<below>-?{_DECIMAL})(?P<below_power>{_EXPONENT})?)?
      (?:[ ]?(?:\\times|\\cdot|[\u00d7·x*])[ ]?10(?P<ten>{_EXPONENT}))?
      (?:[ ](?P<scale>{"|".join(SCALES)}))?
    """,
    re.VERBOSE,
)
_ARGUMENT = r" ?(\{ ?-?[\d.,]+ ?\}|\d)"
_LATEX_FRACTION = re.compile(rf"(\d ?)?\\[cdt]?frac{_ARGUMENT}{_ARGUMENT}")
_LATEX_TEXT = re.compile(r"\\(?:text\w*|math(?:rm|bf|it)|mbox|operatorname) ?\{([^{}]*)\}")
_DECORATION = re.compile(r"\^ ?\{?\\circ\}?|\\(?:left|right|displaystyle|quad|degree|[()\[\]%])")
_FUNCTION = r"\\?(?:sqrt|log|ln|sin|cos|tan|exp)"
_SYMBOLIC_BEFORE = re.compile(rf"(?:(?:(?<![a-z]){_FUNCTION}|√) ?[{{(]?|frac\{{|\}}\{{|(?:pi|π)/)$")
# A single letter after a number is a variable, unless it is a common unit.
_SYMBOLIC_AFTER = re.compile(
    rf" ?(?:/ ?)?(?:\\?pi\b|π|√|{_FUNCTION}\b|\^|_[\d{{])|[abijknpqrxyz]\b"
)
_UNIT_POWER = re.compile(r"(?<=[A-Za-z]) ?\^ ?\{?-?\d\}?")
_MATHEMATICS = re.compile(r"[\\^+<>±π√∞]|^ ?-|- ?$|^ ?[xyzi] ?$")


@gh.reward
def numeric(
    episode: gh.Episode,
    tolerance: NonNegativeFloat = 0.0,
    relative: NonNegativeFloat = 0.0,
    tag: str = "",
    any_of: bool = True,
) -> float:
    """1 if the reply's final number is the task's answer, else 0.

    That is the one in \\boxed{} or after ####, or else the last. It may be off by `tolerance`, or
    by the share `relative` of the answer. A comma never starts decimals.
    """
    expected = [
        value
        for answer in accepted_answers(episode, any_of)
        for value in _only_number(final_answer(answer), leading=True)[-1:]
    ]
    if not expected:
        answer = episode.task.answer
        raise ValueError(f"the answer of task {episode.task.id!r}, {answer!r:.60}, is no number")
    given = _final_number(answer_in(episode.reply, tag) or "", must_be_alone=bool(tag))
    absolute = Fraction(str(tolerance))
    share = Fraction(str(relative))
    return float(any(abs(g - e) <= max(absolute, share * abs(e)) for g in given for e in expected))


def _final_number(reply: str, must_be_alone: bool) -> list[Fraction]:
    """The readings of the reply's answer. There are none if it offers several numbers."""
    # A last line that starts with #### may also be a Markdown heading.
    marked = [
        text for text in marked_answers(reply) if "\\boxed" in reply or re.search(r"\d", text)
    ]
    if marked or must_be_alone:
        readings = [_only_number(text) for text in marked or [reply]]
        return readings[0] if all(reading == readings[0] for reading in readings) else []
    text = _simplified(reply)
    numbers = _numbers(text)
    return _readings(numbers[-1], text) if numbers else []


def _only_number(answer: str, leading: bool = False) -> list[Fraction]:
    """The readings of an answer that is one number, perhaps with words and a unit around it."""
    text = re.split(r"=|≈|\\approx", _simplified(answer))[-1].replace("**", "").strip("$+ ")
    text = _UNIT_POWER.sub("", text.replace("- ", "-", 1) if text[:1] == "-" else text)
    numbers = _numbers(text)
    if len(numbers) != 1:
        return []
    before = text[: numbers[0].start()]
    after = text[numbers[0].end() :]
    if _MATHEMATICS.search(before) or _MATHEMATICS.search(after) or (leading and before.strip()):
        return []
    return _readings(numbers[0], text)


def _simplified(text: str) -> str:
    """The text without LaTeX's ways to write a number."""
    text = _LATEX_TEXT.sub(r" \1 ", plain_notation(text)).replace("\\$", "$")
    text = re.sub(r"[ \t]+", " ", _DECORATION.sub(" ", text))

    def as_quotient(found: re.Match[str]) -> str:
        whole = f"{found[1].strip()} " if found[1] else ""
        return f"{whole}{found[2].strip('{ }')}/{found[3].strip('{ }')}"

    return _LATEX_FRACTION.sub(as_quotient, text)


def _numbers(text: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(text) if token["above"]]


def _readings(number: re.Match[str], text: str) -> list[Fraction]:
    """Its exact value. "5 million" is both 5 and 5,000,000, because a task may ask in millions.

    A number that is too large to hold, or is part of a formula such as 2\\pi, has no reading.
    """
    before = text[max(0, number.start() - 12) : number.start()]
    is_symbolic = _SYMBOLIC_BEFORE.search(before) or _SYMBOLIC_AFTER.match(text, number.end())
    if is_symbolic or len(number[0]) > MAX_CHARACTERS:
        return []
    try:
        value = _power(number["above"], number["power"])
        value /= _power(number["below"] or "1", number["below_power"])
        value += int(number["whole"] or 0)
        value *= _power("10", number["ten"]) if number["ten"] else 1
    except (ZeroDivisionError, OverflowError):
        return []
    value = -value if number["minus"] else value
    return [value, value * SCALES[number["scale"]]] if number["scale"] else [value]


def _power(decimal: str, exponent: str | None) -> Fraction:
    power = int(exponent.strip("^*{( )}")) if exponent else 1
    decimal_exponent = int(decimal.lower().partition("e")[2] or 0)
    if max(1, abs(decimal_exponent)) * abs(power) > MAX_EXPONENT:
        raise OverflowError
    return Fraction(decimal.replace(",", "")) ** power
