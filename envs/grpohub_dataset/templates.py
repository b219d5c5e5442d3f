"""A prompt built from several columns, as in "{instruction}\\n\\n{input}"."""

import re
from collections.abc import Mapping

IMAGE_MARKER = "<image>"

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
# A shell passes \n on as two characters. Before a small letter it may be LaTeX, such as \neq.
_TYPED_NEWLINE = re.compile(r"\\n(?![a-z])")


def placeholders(template: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(template) if name]


def fill(template: str, texts: Mapping[str, str]) -> str:
    """The template with each {name} replaced. A doubled brace is one brace, and {} stays."""

    def replacement(match: re.Match[str]) -> str:
        return match[0][0] if match[1] is None else texts.get(match[1], "")

    return _PLACEHOLDER.sub(replacement, _TYPED_NEWLINE.sub("\n", template))
