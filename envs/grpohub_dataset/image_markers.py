"""Giving a row's pictures their places: at its `<image>` markers, or else before its text."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import grpohub as gh
from grpohub_dataset import messages
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.fields import folded
from grpohub_dataset.image_store import EMPTY_MARK, has_marks
from grpohub_dataset.media import NO_AUDIO_OR_VIDEO
from grpohub_dataset.messages import Prompt
from grpohub_dataset.templates import IMAGE_MARKER
from grpohub_dataset.values import located

_PLACE = re.compile(f"{IMAGE_MARKER}|{EMPTY_MARK}")
_MARKER = re.compile(r"<(image|video|audio)>")
_AT_EDGE = r"\A<{kind}>(?! [a-z])|[.?!]\s*<{kind}>\s*\Z"
"""Datasets put a marker before or behind the question, and in no sentence."""


class ImageMarkers:
    """Places the pictures of one table's rows. Call `finish` after the last.

    A question about Docker, SVG or HTML may have `<image>` or `<video>` as plain text. So it takes
    the whole table to tell whether a marker without media is a mistake.
    """

    def __init__(self, wanted: ColumnNames) -> None:
        self._wanted = wanted
        self._rows = 0
        self._has_images = False
        self._has_column = False
        self._unfilled: dict[str, str] = {}
        """The first place of each kind of marker that has no media."""
        self._at_edge = Counter[str]()
        """How many rows have such a marker outside their sentences."""

    def place(
        self, place: str, prompt: Prompt, marks: Sequence[str], names: Iterable[str]
    ) -> Prompt:
        """The prompt with these marks in it. `names` are the row's columns."""
        self._rows += 1
        whole = messages.prompt_text(prompt)
        if not (marks or EMPTY_MARK[0] in whole or _MARKER.search(whole)):
            return prompt
        with located(place):
            return self._with_marks(place, prompt, marks, names)

    def _with_marks(
        self, place: str, prompt: Prompt, marks: Sequence[str], names: Iterable[str]
    ) -> Prompt:
        conversation = messages.as_conversation(prompt)
        replies = " ".join(m["content"] for m in conversation if m["role"] == "assistant")
        if has_marks(replies) or EMPTY_MARK in replies:
            raise ValueError("an assistant message cannot have a picture")
        texts = [m["content"] for m in conversation if m["role"] != "assistant"]
        text = "\n".join(texts)
        self._has_images |= bool(marks) or has_marks(text)
        for kind in sorted(set(_MARKER.findall(text)) - {"image" if marks else ""}):
            self._note_unfilled(place, kind, texts, names)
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
        for kind, place in self._unfilled.items():
            problem = f"the prompt has <{kind}>, and {NO_AUDIO_OR_VIDEO}"
            is_mistake = self._at_edge[kind] >= (1 if self._has_images else self._rows)
            if kind == "image":
                problem = f"the prompt has an <{kind}> marker, but the row has no picture for it"
                is_mistake |= self._has_images or (self._has_column and not column_has_text)
            # Leaving out `images` is no advice where it would hide the other rows' pictures.
            if not (kind == "image" and self._has_images):
                problem += f". If that is plain text: --set env.ignore={kind}s"
            if is_mistake:
                raise gh.UsageError(f"{place}: {problem}.")

    def _note_unfilled(self, place: str, kind: str, texts: list[str], names: Iterable[str]) -> None:
        wanted = self._wanted
        is_left_out = any(map(wanted.leaves_out, (kind, f"{kind}s"))) or wanted.images == ()
        if is_left_out or any(f"</{kind}>" in text for text in texts):
            return
        self._unfilled.setdefault(kind, place)
        self._at_edge[kind] += any(re.search(_AT_EDGE.format(kind=kind), text) for text in texts)
        self._has_column |= any(folded(name) in ("image", "images") for name in names)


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
