"""One spelling for texts that look the same."""

import string
import unicodedata

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts that put no spaces between words, for a character class."""

# Normalising sorts each run of combining marks, in quadratic time. No script needs 30.
_MANY_MARKS = regex.compile(r"(\p{M}{30})\p{M}+")
_FULL_WIDTH_OFFSET = 0xFEE0
_TYPOGRAPHY = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-"),
        **dict.fromkeys("\u2018\u2019\u02bc", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u200a\u202f\u3000", " "),
        **{
            chr(ord(character) + _FULL_WIDTH_OFFSET): character
            for character in f"{string.ascii_letters}{string.digits}-+./%$"
        },
    }
)
_THOUSANDS = regex.compile(r"(?<![\d.]|\d,)[1-9]\d{0,2}(?:,\d{3})++(?!,?\d)")


def composed(text: str) -> str:
    """Unicode's NFC."""
    return unicodedata.normalize("NFC", _MANY_MARKS.sub(r"\1", text))


def canonical(text: str, digit_groups: bool = True) -> str:
    """NFC, with ASCII in place of typeset signs, quotes and spaces, and 1000 in place of 1,000."""
    text = composed(text).translate(_TYPOGRAPHY)
    if not digit_groups:
        return text
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def normalised(text: str, ignore_case: bool) -> str:
    """The form in which a reply and an answer are compared."""
    return canonical(text.casefold() if ignore_case else text)
