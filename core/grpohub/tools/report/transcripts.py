"""Episodes in the form that the page reads, with each distinct text and picture stored once."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpohub.runs.reading import stored_file
from grpohub.secrets.redaction import redact_data, redact_message
from grpohub.tools.report.attachments import read_picture, read_text
from grpohub.types.content import text_of
from grpohub.types.image_parts import is_image_part, with_placeholders
from grpohub.types.messages import MessageDict
from grpohub.types.tool_calls import as_text

MAX_CHARACTERS = 20_000
"""The limit on the characters of one message."""
MAX_BYTES_WITH_PICTURES = 11_000_000
"""A group is converted whole, and may hold any number of pictures. No more are added past this."""
MISSING_PICTURE = "[a picture that is not shown]"

_FIELDS = ("env", "task_id", "group", "reward", "rewards", "stop", "metrics")
# These are left out where they are empty, as most are on most lines.
_OPTIONAL_FIELDS = ("cut_off", "error", "role_rewards", "role_advantages", "turn_advantages")

Row = Mapping[str, Any]
Piece = int | list[int] | str
"""A text's number, a list with a picture's number, or a remark that a search must not find."""


class Transcripts:
    def __init__(self) -> None:
        self.strings: dict[str, int] = {}
        """Each text and picture, with the number by which episodes refer to it."""
        self.size = 0
        """The bytes that all converted episodes take in the page."""
        self._shortened = 0
        self._unshown = 0
        self._pictures: dict[Path, int | None] = {}
        """The number of each file that was read as a picture, or None if it is none."""
        self._unreadable_pictures: set[str] = set()
        self._pictures_past_limit: set[Path] = set()

    def convert(self, row: Row, folder: Path, step: int) -> dict[str, Any]:
        """One line of an episode file as the page reads it. `folder` is the run's folder."""
        row = redact_data(row)
        if row.get("error"):
            row = {**row, "error": redact_message(str(row["error"]))}
        episode = {
            "step": step,
            **{field: row.get(field) for field in _FIELDS},
            **{field: row[field] for field in _OPTIONAL_FIELDS if row.get(field)},
            "advantage": row.get("advantage"),
            "tokens": sum(row.get("turn_tokens", ())),
            "prompt": _prompt_parts(row),
            "branches": [[role, self._messages(each, folder)] for role, each in _branches(row)],
            "attachments": [
                self._attachment(folder, name, about)
                for name, about in row.get("attachments", {}).items()
            ],
        }
        self.size += len(embedded(episode)) + 1
        return episode

    def left_out(self) -> Iterator[str]:
        if self._shortened:
            limit = f"{MAX_CHARACTERS:,} characters"
            yield f"{self._shortened:,} messages over {limit} lack their middle."
        if self._unshown:
            what = "are missing, or neither pixels nor plain text, and are only named"
            yield f"{self._unshown:,} attachments {what}."
        if count := len(self._unreadable_pictures):
            yield f"{count:,} pictures of conversations are missing or damaged."
        if count := len(self._pictures_past_limit):
            yield f"{count:,} pictures did not fit. The run's folder has them all."

    def _attachment(self, folder: Path, name: str, about: Row) -> list[Any]:
        """Its name, its kind, and a picture's number or else its pieces."""
        file = stored_file(folder, about["path"])
        if about["media_type"] == "text/plain":
            if file and (start := read_text(file)) is not None:
                text, has_more = start
                remarks = ["\n(the rest is left out)"] if has_more else []
                return [name, "text", self._intern(redact_message(text)), *remarks]
        elif (number := self._picture(file)) is not None:
            return [name, "picture", number]
        if file not in self._pictures_past_limit:
            self._unshown += 1
        return [name, "other", f"{about['media_type']} (not shown)"]

    def _picture(self, file: Path | None) -> int | None:
        if file is None:
            return None
        if file not in self._pictures:
            if self.size >= MAX_BYTES_WITH_PICTURES:
                self._pictures_past_limit.add(file)
                return None
            uri = read_picture(file)
            self._pictures[file] = None if uri is None else self._intern(uri)
        return self._pictures[file]

    def _messages(self, messages: Sequence[MessageDict], folder: Path) -> list[list[Any]]:
        """Each is a label and its pieces."""
        parts = []
        has_replied = False
        for message in messages:
            is_reply = message["role"] == "assistant"
            has_replied |= is_reply
            # What a tool or an environment answers may quote a secret that is not known here.
            is_answer = has_replied and not is_reply
            for role, contents in _parts(message):
                pieces = [p for each in contents for p in self._pieces(each, folder, is_answer)]
                parts.append([role, *pieces])
        return parts

    def _pieces(self, content: str | Row, folder: Path, is_answer: bool) -> list[Piece]:
        if isinstance(content, str):
            return self._shortened_text(redact_message(content) if is_answer else content)
        file = stored_file(folder, content.get("path"))
        if (number := self._picture(file)) is not None:
            return [[number]]
        if file not in self._pictures_past_limit:
            self._unreadable_pictures.add(f"{folder}/{content.get('path')}")
        return [MISSING_PICTURE]

    def _shortened_text(self, text: str) -> list[Piece]:
        if (extra := len(text) - MAX_CHARACTERS) <= 0:
            return [self._intern(text)]
        self._shortened += 1
        half = MAX_CHARACTERS // 2
        remark = f"({extra:,} characters are left out)"
        return [self._intern(text[:half]), remark, self._intern(text[-half:])]

    def _intern(self, text: str) -> int:
        if text not in self.strings:
            self.size += len(embedded(text)) + 1
        return self.strings.setdefault(text, len(self.strings))


def embedded(value: Any) -> str:
    """JSON that cannot end the script element that holds it. NaN becomes null."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda name: None)
    return json.dumps(plain, separators=(",", ":")).replace("<", "\\u003c")


def _branches(row: Row) -> list[tuple[str, list[MessageDict]]]:
    """Each branch's role and messages. Only an agent's episode can have several."""
    messages = row["messages"]
    if not row.get("conversations"):
        return [("", messages)]
    *earlier, (last_role, _) = zip(row["roles"], row["conversations"], strict=True)
    if not messages or row["reply"] != as_text(with_placeholders(messages[-1])):
        messages = [*messages, {"role": "result", "content": row["reply"]}]
    return [*earlier, (last_role, messages)]


def _prompt_parts(row: Row) -> int:
    """The number of parts before the first reply, or 0 if the line does not say."""
    length = 0 if row.get("conversations") else row.get("prompt_length", 0)
    return sum(len(list(_parts(message))) for message in row["messages"][:length])


def _parts(message: MessageDict) -> Iterator[tuple[str, Sequence[str | Row]]]:
    """A message's thinking, content and tool calls, each with the label that the page gives it."""
    calls = message.get("tool_calls") or ()
    if thinking := message.get("reasoning_content"):
        yield "thinking", [str(thinking)]
    content = message.get("content") or ""
    if isinstance(content, list):
        yield str(message["role"]), [p if is_image_part(p) else text_of([p]) for p in content]
    elif content or not calls:
        yield str(message["role"]), [str(content)]
    for call in calls:
        arguments = call["function"].get("arguments", "")
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        yield "tool call", [f"{call['function']['name']}({arguments})"]
