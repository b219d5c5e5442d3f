"""Preparing replies and answers for math-verify, which reads only LaTeX between delimiters."""

import string

import regex

from grpohub_rewards.answers import marked_answers
from grpohub_rewards.notation import plain_notation
from grpohub_rewards.spelling import UNSPACED

# A dollar sign before a digit opens a formula only if a later one closes it as Pandoc requires.
_DELIMITED = regex.compile(
    r"(\$\$.+?\$\$|\\\(.+?\\\)|\\\[.+?\\\]|\$(?!\d)[^$]+\$(?!\d)|\$[^$\n]*[^$\s]\$(?!\d))",
    regex.DOTALL,
)
_SCIENTIFIC = regex.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})(?![\w.]\d|\w)")
_UNIT_WITH_POWER = regex.compile(r"(?<=\d) +(?:[ckm]?m|ft|in|inches|feet|units)\^\{?[23]\}?")
_TEXT_COMMAND = regex.compile(r"\\(?:text\w*|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
_PROSE_WORD = regex.compile(r"(?<![\\\p{L}])(?:\p{L}{3,}|(?:is|so|it|we|or|of|to|in)\b)", regex.I)
_ANSWER_PHRASE = regex.compile(r"answer(?: is:?|:)[ \t]*(.+)", regex.I)
_TERM = r"(?:\\[a-zA-Z]+|\\[{}]|[\d^_{}()\[\]+*/=-]|\.(?=\d)|(?<!\p{L})[a-zA-Z](?!\p{L}))++"
_FORMULA = regex.compile(rf"{_TERM}(?:(?: ?[-+=*/] | (?=\\)|(?<=\\[a-z]+) +){_TERM})*+")
_SIGNS = str.maketrans({"π": "\\pi ", "\u00d7": "\\times ", "·": "\\cdot ", "÷": "/"})
_SYMBOLIC = regex.compile(r"[\\^]|[a-z] ?[-+] ?\w|\w ?[-+] ?\d*[a-z]")


def as_latex(answer: str) -> str:
    """An answer that stands alone, as one boxed formula."""
    formula = _cleaned(answer).strip().removesuffix(".").replace("$", "")
    formula = regex.sub(r"(?<!\\)\\[()\[\]]", "", formula)
    return f"\\boxed{{{formula.strip()}}}"


def reply_as_latex(reply: str) -> str:
    """The reply's marked answer if it has one, or else its text with every formula delimited."""
    marked = [text for text in marked_answers(reply) if "\\boxed" in reply or not _is_prose(text)]
    if marked:
        return as_latex(", ".join(dict.fromkeys(marked)))
    for candidate in (reply.strip(), *_ANSWER_PHRASE.findall(reply)[-1:]):
        # Alternatives become a set, so that offering several answers does not earn the last one's.
        listed = regex.sub(r",? (?:or|and) ", ", ", candidate)
        if listed and not _is_prose(listed):
            return as_latex(listed)
    # The odd pieces are between delimiters already.
    pieces = _DELIMITED.split(_UNIT_WITH_POWER.sub("", _cleaned(reply)))
    pieces[::2] = [_FORMULA.sub(_delimited, piece.replace("$", "")) for piece in pieces[::2]]
    return "".join(pieces)


def as_words(answer: str) -> str | None:
    """The answer in lower case if it is words, which math-verify would read as a product."""
    text = _without_markup(answer)
    if not regex.fullmatch(r"\p{L}+(?:[ '-]\p{L}{2,})*", text):
        return None
    is_marked_as_text = bool(_TEXT_COMMAND.search(answer)) or answer.startswith("(")
    is_short_product = len(text) <= 2 and not set(text) & set("eiou")
    is_alphabet_run = len(text) != 2 and text in string.ascii_lowercase
    is_product = text.isascii() and (is_short_product or is_alphabet_run)
    return text if is_marked_as_text or not is_product else None


def reply_as_words(reply: str) -> str:
    marked = marked_answers(reply) or _ANSWER_PHRASE.findall(reply)[-1:] or [reply]
    return " ".join(dict.fromkeys(map(_without_markup, marked)))


def _without_markup(text: str) -> str:
    text = regex.sub(r"\\[()\[\]]", "", _TEXT_COMMAND.sub(r"\1", plain_notation(text)))
    return text.strip("$*(). \n").casefold()


def _is_prose(text: str) -> bool:
    text = regex.sub(r"\\(?:begin|end)\{\w+\}", "", _TEXT_COMMAND.sub("", text))
    has_several_formulas = len(_DELIMITED.findall(text)) > 1
    has_several_lines = "\n" in text.strip() and "\\\\" not in text
    return bool(_PROSE_WORD.search(text)) or has_several_formulas or has_several_lines


def _cleaned(text: str) -> str:
    text = regex.sub(r"\\\$|[€£¥₹]|(?<!\w)\*\*|\*\*(?!\w)", "", plain_notation(text))
    text = regex.sub(r"√(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", text)
    text = text.translate(_SIGNS)
    text = regex.sub(rf"[{UNSPACED}\p{{Hangul}}。]+", " ", text)
    # In LaTeX, the e of 1e-3 is Euler's number.
    return _SCIENTIFIC.sub(lambda found: f"{found[1]}\\times10^{{{int(found[2])}}}", text)


def _delimited(found: regex.Match[str]) -> str:
    """math-verify finds plain numbers by itself."""
    return f"${found[0]}$" if _SYMBOLIC.search(found[0]) else found[0]
