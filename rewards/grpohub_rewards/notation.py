"""One way to write the numbers that Unicode and LaTeX can write in several."""

import re
import unicodedata

from grpohub_rewards.spelling import canonical

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SUPERSCRIPT_RUN = re.compile("[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_LATEX_SPACE = re.compile(r"(\\\\)|\\[,;: ]|~")
_GROUPS = re.compile(
    r"(?<![\d.,^_])(?:[1-9]\d{0,2}(?: \d{3})+(?![\d/])|[1-9]\d?(?:,\d\d)+,\d{3}(?!\d))"
)


def plain_notation(text: str) -> str:
    """With ASCII digits and signs, `^{2}` and `\\frac{1}{2}`, and no separators in numbers."""
    text = re.sub(r"\\! *", "", text).replace("{,}", ",")
    # A row break in a matrix is two backslashes, which may well be followed by a space.
    text = _LATEX_SPACE.sub(lambda found: found[1] or " ", text)
    text = _SUPERSCRIPT_RUN.sub(lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = _VULGAR_FRACTION.sub(_as_latex_fraction, text)
    text = canonical(text, digit_groups=False)
    return _GROUPS.sub(lambda found: re.sub("[ ,]", "", found[0]), text)


def _as_latex_fraction(found: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKD", found[0]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{above}}}{{{below}}}"
