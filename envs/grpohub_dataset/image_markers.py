"""Giving a row's pictures their places: at its `<image>` markers, or else before its text."""

import re
from collections.abc import Iterable, Sequence

import grpohub as gh
from grpohub_dataset import messages
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.fields import folded
from grpohub_dataset.image_store import EMPTY_MARK, has_marks
from grpohub_dataset.media import NO_AUDIO_OR_VIDEO
from grpohub_dataset.messages import Prompt
from grpohub_dataset.templates import IMAGE_MARKER

_PLACE = re.compile(f"{IMAGE_MARKER}|{EMPTY_MARK}")
_MARKER = re.compile(r"<(image|video|audio)>")


class ImageMarkers:
    """Places the pictures of one table's rows. Call `finish` after the last.

    A question about Docker, SVG or HTML may have `<image>` or `<video>` as plain text. So a marker
    without media is a mistake only if it stands apart from the sentences, or if the table has
    pictures or a column for such media.
    """

    def __init__(self, wanted: ColumnNames) -> None:
        self._wanted = wanted
        self._has_images = False
        self._unfilled: dict[tuple[str, bool], str] = {}
        """The first place of each kind of marker that has no media, by whether it has a column."""

    def place(
        self, place: str, prompt: Prompt, marks: Sequence[str], names: Iterable[str]
    ) -> Prompt:
        """The prompt with these marks in it. `names` are the row's columns."""
        whole = messages.prompt_text(prompt)
        if not (marks or EMPTY_MARK[0] in whole or _MARKER.search(whole)):
            return prompt
        conversation = messages.as_conversation(prompt)
        replies = " ".join(m["content"] for m in conversation if m["role"] == "assistant")
        if has_marks(replies) or EMPTY_MARK in replies:
            raise ValueError("an assistant message cannot have a picture")
        text = "\n".join(m["content"] for m in conversation if m["role"] != "assistant")
        self._has_images |= bool(marks) or has_marks(text)
        for kind in sorted(set(_MARKER.findall(text)) - {"image" if marks else ""}):
            self._note_unfilled(place, kind, text, names)
        if not marks and EMPTY_MARK not in text:
            return prompt
        if count := len(_PLACE.findall(text)):
            return _at_markers(conversation, marks, count)
        # Some datasets list the pictures of their image parts in a column too.
        if all(mark in text for mark in marks):
            return prompt
        first = next((n for n, m in enumerate(conversation) if m["role"] == "user"), 0)
        message = conversation[first]
        conversation[first] = {**message, "content": "".join(marks) + message["content"]}
        return conversation

    def finish(self, column_has_text: bool) -> None:
        """`column_has_text` says that `image` holds something else, such as a container's name."""
        for (kind, has_column), place in self._unfilled.items():
            if self._has_images or (has_column and not (kind == "image" and column_has_text)):
                raise gh.UsageError(f"{place}: {_without_media(kind)}.")

    def _note_unfilled(self, place: str, kind: str, text: str, names: Iterable[str]) -> None:
        wanted = self._wanted
        is_left_out = any(map(wanted.leaves_out, (kind, f"{kind}s"))) or wanted.images == ()
        if is_left_out or wanted.version == 1 or f"</{kind}>" in text:
            return
        if re.search(rf"^<{kind}>|[.?!] ?<{kind}>$", text, re.MULTILINE):
            raise ValueError(_without_media(kind))
        has_column = any(folded(name).removesuffix("s") == kind for name in names)
        self._unfilled.setdefault((kind, has_column), place)


def _without_media(kind: str) -> str:
    problem = f"the prompt has <{kind}>, and {NO_AUDIO_OR_VIDEO}"
    if kind == "image":
        problem = f"the prompt has an {IMAGE_MARKER} marker, but the row has no picture for it"
    return f"{problem}. If that is plain text: --set env.ignore={kind}s"


def _at_markers(conversation: list[messages.Message], marks: Sequence[str], count: int) -> Prompt:
    if count != len(marks):
        raise ValueError(
            f"the prompt has {count} {IMAGE_MARKER} marker(s) or empty image part(s), but the row "
            f"has {len(marks)} picture(s); give one for each"
        )
    waiting = iter(marks)
    return [
        message
        if message["role"] == "assistant"
        else {**message, "content": _PLACE.sub(lambda _: next(waiting), message["content"])}
        for message in conversation
    ]
