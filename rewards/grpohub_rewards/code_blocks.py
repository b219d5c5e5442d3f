"""Finding the Python code in a reply."""

import re

_FENCE = re.compile(r"( *)(`{3,}|~{3,}) *([\w+#-]*)")
_PYTHON = ("python", "python3", "py")


def code_in(text: str, names: list[str]) -> str:
    """The last block of Python that defines one of `names`, or else the last block of Python.

    Blocks without a language count only if none is marked as Python. Without blocks, all is code.
    """
    blocks = _blocks(text)
    marked = [code for language, code in blocks if language in _PYTHON]
    python = marked or [code for language, code in blocks if not language]
    # A solution is often followed by an example of its use.
    defining = [code for code in python if any(defines(code, name) for name in names)]
    return (defining or python or [text])[-1]


def defines(code: str, name: str) -> bool:
    """Whether the code has a function or class of this name at its top level."""
    return bool(re.search(rf"^(def|class) +{re.escape(name)}\b", code, re.MULTILINE))


def _blocks(text: str) -> list[tuple[str, str]]:
    """Each fenced block's language and code. The last one need not be closed."""
    blocks = []
    opening = None
    lines: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        fence = _FENCE.fullmatch(line.rstrip())
        if opening is None and fence:
            opening = fence
            before = lines
            lines = []
        elif opening and fence and not fence[3] and fence[2].startswith(opening[2]):
            blocks.append((opening[3].lower(), "\n".join(lines)))
            opening = None
        else:
            lines.append(line.removeprefix(opening[1]) if opening else line)
    if opening and (opening[3] or blocks):
        blocks.append((opening[3].lower(), "\n".join(lines)))
    elif opening:
        # A lone fence with nothing after it closes a block that the prompt opened.
        blocks.append(("", "\n".join(lines if "".join(lines).strip() else before)))
    return blocks
