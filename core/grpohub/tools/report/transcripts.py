"""Episodes in the form that the page reads, with each distinct text and picture stored once."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpohub.secrets.redaction import redact_data, redact_message
from grpohub.tools.report.attachments import read_attachment
from grpohub.types.messages import Message, MessageDict
from grpohub.types.tool_calls import as_text

MAX_CHARACTERS = 20_000
"""The limit on the characters of one message."""

_FIELDS = ("env", "task_id", "group", "reward", "rewards", "stop", "metrics")
# These are left out where they are empty, as most are on most lines.
_OPTIONAL_FIELDS = ("cut_off", "error", "role_rewards", "role_advantages", "turn_advantages")

Row = Mapping[str, Any]


class Transcripts:
    def __init__(self) -> None:
        self.strings: dict[str, int] = {}
        """Each text and picture, with the number by which episodes refer to it."""
        self.size = 0
        """The bytes that all converted episodes take in the page."""
        self._shortened = 0
        self._unshown = 0
        self._read_attachment = functools.cache(read_attachment)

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
            "branches": [[role, self._messages(branch)] for role, branch in _branches(row)],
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

    def _attachment(self, folder: Path, name: str, about: Row) -> list[Any]:
        kind, content = self._read_attachment(folder, about["path"], about["media_type"])
        if kind == "other":
            self._unshown += 1
        return [name, kind, self._intern(redact_message(content) if kind == "text" else content)]

    def _messages(self, messages: Sequence[MessageDict]) -> list[list[Any]]:
        parts = []
        has_replied = False
        for message in messages:
            is_reply = message["role"] == "assistant"
            has_replied |= is_reply
            for role, text in _parts(message):
                # What a tool or an environment answers may quote a secret that is not known here.
                shown = redact_message(text) if has_replied and not is_reply else text
                parts.append([role, self._intern(self._short(shown))])
        return parts

    def _short(self, text: str) -> str:
        if (extra := len(text) - MAX_CHARACTERS) <= 0:
            return text
        self._shortened += 1
        half = MAX_CHARACTERS // 2
        return f"{text[:half]}\n({extra:,} characters are left out)\n{text[-half:]}"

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
    if not messages or row["reply"] != as_text(Message.from_dict(messages[-1])):
        messages = [*messages, {"role": "result", "content": row["reply"]}]
    return [*earlier, (last_role, messages)]


def _prompt_parts(row: Row) -> int:
    """The number of parts before the first reply, or 0 if the line does not say."""
    length = 0 if row.get("conversations") else row.get("prompt_length", 0)
    return sum(len(list(_parts(message))) for message in row["messages"][:length])


def _parts(message: MessageDict) -> Iterator[tuple[str, str]]:
    """A message's thinking, text and tool calls, each with the label that the page gives it."""
    calls = message.get("tool_calls") or ()
    if thinking := message.get("reasoning_content"):
        yield "thinking", str(thinking)
    if message.get("content") or not calls:
        yield str(message["role"]), str(message.get("content") or "")
    for call in calls:
        arguments = call["function"].get("arguments", "")
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        yield "tool call", f"{call['function']['name']}({arguments})"
