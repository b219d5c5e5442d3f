"""Answers in tags, such as <answer>42</answer>."""

import grpohub as gh

THINK = "think"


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


def with_thinking(episode: gh.Episode) -> str:
    """The last reply with its thinking block, which `episode.reply` leaves out."""
    written = episode.raw_reply.strip()
    if not written:
        block = f"<{THINK}>{episode.reasoning}</{THINK}>" if episode.reasoning else ""
        return block + episode.reply
    # Some chat templates open the block themselves, in the prompt.
    was_opened = written != episode.reply.strip() and not written.startswith(f"<{THINK}>")
    return f"<{THINK}>{written}" if was_opened else written


def text_for(episode: gh.Episode, tag: str, sought: str = "") -> str | None:
    """The text to grade. It has the thinking block only if `tag` or `sought` asks about that."""
    asks_for_thinking = tag == THINK or f"{THINK}>" in sought
    return answer_in(with_thinking(episode) if asks_for_thinking else episode.reply, tag)


@gh.reward
def well_formed(episode: gh.Episode, tag: str = "answer", strict: bool = False) -> float:
    """1 if the reply has one pair of tags with text inside, else 0.

    With `strict`, nothing may stand outside them. A `think` block must open the reply.
    """
    reply = (with_thinking(episode) if tag == THINK else episode.reply).strip()
    opens_reply = reply.startswith(f"<{tag}>")
    if tag == THINK and not opens_reply:
        return 0.0
    is_alone = opens_reply and reply.endswith(f"</{tag}>")
    return float(bool(answer_in(reply, tag)) and (is_alone or not strict))
