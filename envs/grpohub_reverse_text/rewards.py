"""The reward that keeps a model from dropping a word."""

import grpohub as gh
from grpohub_rewards.tags import answer_in


@gh.reward
def same_length(episode: gh.Episode, unit: str = "word", tag: str = "") -> float:
    """1 if the reply starts with the answer's first unit and has as many units, else 0.

    Length alone would pay a copy of the text, which a model learns first and then keeps to.
    """
    split = list if unit == "char" else str.split
    given = split(answer_in(episode.reply, tag) or "")
    expected = split(episode.task.answer)
    return float(len(given) == len(expected) and given[0] == expected[0])
