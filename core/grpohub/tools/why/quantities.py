"""Behaviours that are a quantity past a threshold: lengths, shares of the text, and metrics."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from grpohub.tools.why.behaviours import LONG, SHORT, Behaviour, Kind, at_end, commonest, quoted
from grpohub.tools.why.rollouts import Rollout
from grpohub.tools.why.table import Flags, Floats

END_CHARACTERS = 2_000
"""A share is that of a text's end, which is where a loop shows. A prompt is cut to this too."""
TEMPLATE_SHARE = 0.9
"""A word that this share of the prompts has is not one of a task's own words."""

_QUANTILES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
_SHARES = {"some": 1e-9, "a tenth": 0.1, "a quarter": 0.25, "half": 0.5, "most": 0.75, "all": 1.0}
_WORD = re.compile(r"\w+")

Measure = Callable[[Rollout], float | None]
Candidates = Iterator[tuple[Behaviour, Flags]]


def quantities(sample: Sequence[Rollout]) -> Candidates:
    """Each behaviour, with the episodes of the sample that show it."""
    lengths = {"word": _words, "token": _tokens, "character": _characters}
    for unit, measure in lengths.items():
        yield from _thresholds(sample, measure, "length", (LONG, SHORT), unit)
    counts: list[tuple[str, str, Measure]] = [
        ("thinks for", "word", _words_of_thinking),
        ("takes", "turn", lambda rollout: len(rollout.turn_tokens)),
        ("makes", "tool call", lambda rollout: len(rollout.tools)),
        ("writes", "line break", _line_breaks),
    ]
    for verb, unit, counter in counts:
        wordings = (f"{verb} at least {{}}", f"{verb} at most {{}}")
        yield from _thresholds(sample, counter, "length", wordings, unit)
    for metric in commonest([name for rollout in sample for name in rollout.metrics]):
        name = f"has the metric {quoted(metric)}"
        wordings = (f"{name} at {{}} or more", f"{name} at {{}} or less")
        yield from _thresholds(sample, partial(_metric, metric), "metric", wordings)
    template = _template(sample)
    shares: dict[str, Measure] = {
        "repeats itself in {} of its words": _repeated,
        "takes {} of its words from the prompt": _taken_from_prompt,
        "writes {} of its letters as capitals": _capitals,
        "writes {} of its characters outside ASCII": _outside_ascii,
        "writes {} of its characters as digits": _digits,
    }
    for wording, share in shares.items():
        yield from _shares(sample, share, wording, can_fall=True)
    for verb, is_written in (("echoes", True), ("leaves out", False)):
        share = partial(_share_of_task_words, template, is_written)
        yield from _shares(sample, share, f"{verb} {{}} of the task's words", can_fall=False)


def _thresholds(
    sample: Sequence[Rollout],
    measure: Measure,
    kind: Kind,
    wordings: tuple[str, str],
    unit: str = "",
) -> Candidates:
    """The wordings are for a value from a threshold up, and for one from there down."""
    values = _values(sample, measure)
    known = values[~np.isnan(values)]
    levels = np.quantile(known, _QUANTILES, method="nearest").tolist() if len(known) else []
    for level in sorted({n if n.is_integer() else float(f"{n:.2g}") for n in levels}):
        plural = "s" if unit and level != 1 else ""
        amount = f"{level:,g} {unit}{plural}".strip()
        for sign, wording in zip((1, -1), wordings, strict=True):
            name = amount.join(wording.rsplit("{}", 1))
            is_shown = partial(_is_beyond, measure, sign, level)
            behaviour = Behaviour(name, kind, is_shown, frozenset([wording]), can_fall=False)
            yield behaviour, sign * values >= sign * level


def _shares(
    sample: Sequence[Rollout], measure: Measure, wording: str, can_fall: bool
) -> Candidates:
    values = _values(sample, measure)
    for amount, level in _SHARES.items():
        name = wording.format(f"{amount} or more" if 0.1 <= level <= 0.5 else amount)
        is_shown = partial(_is_beyond, measure, 1, level)
        behaviour = Behaviour(name, "style", is_shown, frozenset([wording]), can_fall, at_end)
        yield behaviour, values >= level


def _values(sample: Sequence[Rollout], measure: Measure) -> Floats:
    return np.array([measure(rollout) for rollout in sample], dtype=float)


def _is_beyond(measure: Measure, sign: int, level: float, rollout: Rollout) -> bool:
    value = measure(rollout)
    return value is not None and sign * value >= sign * level


def _metric(name: str, rollout: Rollout) -> float | None:
    return rollout.metrics.get(name)


def _words(rollout: Rollout) -> int:
    return sum(len(text.split()) for text in rollout.texts)


def _words_of_thinking(rollout: Rollout) -> int:
    return sum(len(text.split()) for text in rollout.thinking)


def _tokens(rollout: Rollout) -> int | None:
    return sum(rollout.turn_tokens) if rollout.turn_tokens else None


def _characters(rollout: Rollout) -> int:
    return sum(map(len, rollout.texts))


def _line_breaks(rollout: Rollout) -> int:
    return rollout.text.count("\n")


def _end(rollout: Rollout) -> str:
    return " ".join(rollout.texts)[-END_CHARACTERS:]


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _word_set(text: str) -> set[str]:
    return set(_WORD.findall(text[-END_CHARACTERS:].lower()))


def _template(sample: Sequence[Rollout]) -> set[str]:
    prompts = {rollout.prompt for rollout in sample}
    counts = Counter(word for prompt in prompts for word in _word_set(prompt))
    return {word for word, count in counts.items() if count >= TEMPLATE_SHARE * len(prompts)}


def _share_of_task_words(template: set[str], is_written: bool, rollout: Rollout) -> float | None:
    given = _word_set(rollout.prompt) - template
    written = _word_set(_end(rollout))
    return _share(len(given & written if is_written else given - written), len(given))


def _taken_from_prompt(rollout: Rollout) -> float | None:
    written = _word_set(_end(rollout))
    return _share(len(written & _word_set(rollout.prompt)), len(written))


def _repeated(rollout: Rollout) -> float | None:
    """The share of words that end a pair of words which was written before."""
    words = _end(rollout).lower().split()
    pairs = list(itertools.pairwise(words))
    return _share(len(pairs) - len(set(pairs)), len(words))


def _capitals(rollout: Rollout) -> float | None:
    text = _end(rollout)
    return _share(sum(map(str.isupper, text)), sum(map(str.isalpha, text)))


def _outside_ascii(rollout: Rollout) -> float | None:
    text = _end(rollout)
    return _share(len(text) - len(text.encode("ascii", "ignore")), len(text))


def _digits(rollout: Rollout) -> float | None:
    text = _end(rollout)
    return _share(sum(map(text.count, "0123456789")), len(text))
