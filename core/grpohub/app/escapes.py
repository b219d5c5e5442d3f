"""Keeping a terminal's escape codes out of what is logged."""

import logging
import re
import sys

# Control characters move the cursor or retitle the window; the others reorder what is shown.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLE = re.compile(r"\x1b\[[0-9;]*m")


def escape_controls(text: object) -> str:
    """The text with every character that a terminal would act on spelled out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def unstyle_library_logs() -> None:
    """Outside a terminal, drop the styles from transformers' report on a loaded model."""
    logging.getLogger("transformers.modeling_utils").addFilter(_drop_styles)


def _drop_styles(record: logging.LogRecord) -> bool:
    if isinstance(record.msg, str) and not sys.stderr.isatty():
        record.msg = _STYLE.sub("", record.msg)
    return True
