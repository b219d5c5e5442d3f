"""Finding a reply's thinking and its text among its sampled ids, without tokenising them again."""

import bisect

from grpohub.chat.codec import Codec
from grpohub.chat.families.thinking import ThinkingFormat


def split_ids(
    codec: Codec, ids: list[int], thinking: ThinkingFormat, opened: bool
) -> tuple[list[int], list[int]]:
    """The ids inside a thinking block and those after it, without the tags."""
    start = 0 if opened else _tokens_through(codec, thinking.start, ids)
    end = _tokens_through(codec, thinking.end, ids)
    if end > len(ids):
        return _trimmed(codec, ids[start:]), []
    tag = next(n for n in reversed(range(end)) if thinking.end in codec.decode(ids[n:end]))
    # A token that both ends the tag and starts the reply stays with the reply.
    after = end - bool(codec.decode(ids[tag:end]).partition(thinking.end)[2].strip())
    return _trimmed(codec, ids[start:tag]), _trimmed(codec, ids[after:])


def after_last_header(codec: Codec, header: str, ids: list[int]) -> list[int]:
    """The ids after the last header, which starts with a control token. All, if there is none."""
    openers = {token for text, token in codec.controls.items() if header.startswith(text)}
    start = next((n for n in reversed(range(len(ids))) if ids[n] in openers), None)
    if start is None:
        return ids
    return ids[start + _tokens_through(codec, header, ids[start:]) :]


def _tokens_through(codec: Codec, tag: str, ids: list[int]) -> int:
    """The fewest leading tokens whose text has the tag, or one more than all if none has."""
    tag_id = codec.controls.get(tag)
    # The model may have spelled the tag out in pieces before it used the tag's own token.
    if tag_id in ids and tag not in codec.decode(ids[: ids.index(tag_id)]):
        return ids.index(tag_id) + 1
    counts = range(len(ids) + 1)
    return bisect.bisect_left(counts, True, key=lambda n: tag in codec.decode(ids[:n]))


def _trimmed(codec: Codec, ids: list[int]) -> list[int]:
    """The ids without the whitespace tokens at either end."""
    start = 0
    end = len(ids)
    while start < end and not codec.decode([ids[start]]).strip():
        start += 1
    while start < end and not codec.decode([ids[end - 1]]).strip():
        end -= 1
    return ids[start:end]
