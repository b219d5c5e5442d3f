"""Answers in tags, such as <answer>42</answer>."""

import grpohub as gh


def answer_in(reply: str, tag: str) -> str | None:
    """The text inside the tag, or the whole reply if `tag` is empty.

    None unless there is exactly one pair of tags, so that listing many answers earns nothing.
    """
    if not tag:
        return reply.strip()
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    inside, closed, _ = reply.partition(opening)[2].partition(closing)
    once = reply.count(opening) == reply.count(closing) == 1
    return inside.strip() if closed and once else None


def expected_of(episode: gh.Episode) -> str:
    """The task's answer as text. A task without one is no fault of the reply, so this raises."""
    if episode.task.answer is None:
        raise ValueError(f"task {episode.task.id!r} has no answer to compare the reply with")
    return str(episode.task.answer).strip()


@gh.reward
def well_formed(episode: gh.Episode, tag: str = "answer", strict: bool = False) -> float:
    """1 if the reply has one pair of tags with text inside, else 0.

    With `strict`, nothing may stand outside them.
    """
    reply = episode.reply.strip()
    alone = reply.startswith(f"<{tag}>") and reply.endswith(f"</{tag}>")
    return float(bool(answer_in(reply, tag)) and (alone or not strict))
