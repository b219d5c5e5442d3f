"""One spelling for texts that look the same."""

import unicodedata

import regex

# Normalising sorts each run of combining marks, in quadratic time. No script needs 30.
_MANY_MARKS = regex.compile(r"(\p{M}{30})\p{M}+")


def composed(text: str) -> str:
    """Unicode's NFC."""
    return unicodedata.normalize("NFC", _MANY_MARKS.sub(r"\1", text))
