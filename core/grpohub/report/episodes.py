"""The episodes that fit in a report, spread over each run."""

import base64
import functools
import io
import itertools
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from grpohub.api.errors import UsageError
from grpohub.api.tool_calls import as_text
from grpohub.report.loading import Run
from grpohub.runs.reading import episode_files, read_rows

BYTES = 10_000_000
MAX_CHARACTERS = 20_000
"""The limit on the characters of one message."""
PICTURE_SIDE = 256
MAX_PIXELS = 25_000_000
MIN_STEPS = 8
"""A step gives up some of its groups before a run shows fewer steps than this."""

_FIELDS = ("env", "task_id", "group", "reward", "rewards", "advantage", "stop", "metrics", "error")


class EpisodeSample:
    """The chosen episodes, with each distinct text and picture stored once."""

    def __init__(self) -> None:
        self.episodes: list[dict[str, Any]] = []
        self.strings: dict[str, int] = {}
        self.left_out: list[str] = []
        self._size = self._shortened = self._unshown = 0

    def add(self, runs: Sequence[Run]) -> None:
        for number, run in enumerate(runs):
            self._add_run(number, run, self._size + (BYTES - self._size) // (len(runs) - number))
        if self._shortened:
            limit = f"{MAX_CHARACTERS:,} characters"
            self.left_out.append(f"{self._shortened:,} messages over {limit} lack their middle.")
        if self._unshown:
            what = "are missing, or neither pixels nor plain text, and are only named"
            self.left_out.append(f"{self._unshown:,} attachments {what}.")
        self.episodes.sort(key=lambda episode: (episode["run"], episode["step"]))

    def _add_run(self, number: int, run: Run, limit: int) -> None:
        files = episode_files(run.path)
        whole = 0
        partly = 0
        share = (limit - self._size) // max(min(len(files), MIN_STEPS), 1)
        picture = functools.cache(functools.partial(_attachment, run.path))
        for step in _spread(list(files)):
            if self._size >= limit:
                break
            stop = min(limit, self._size + share)
            fits = True
            rows = read_rows(files[step], "group")
            for _, group in itertools.groupby(rows, lambda row: row["group"]):
                if not (fits := self._size < stop):
                    break
                try:
                    shown = [self._episode(row, picture) for row in group]
                except (LookupError, TypeError, AttributeError, ValueError) as error:
                    raise UsageError(f"{files[step]} is damaged: {error!r}.") from error
                self.episodes += [{"run": number, "step": step, **episode} for episode in shown]
            whole = whole + fits
            partly = partly + (not fits)
        if whole < len(files):
            some = f", {partly:,} of them with only their first groups" if partly else ""
            self.left_out.append(
                f"{run.name}: episodes of {whole + partly:,} of its {len(files):,} steps are here, "
                f"spread over the run{some}. The run's folder has them all."
            )

    def _episode(self, row: Mapping[str, Any], read: Any) -> dict[str, Any]:
        episode: dict[str, Any] = {field: row.get(field) for field in _FIELDS}
        episode["messages"] = self._messages(row["messages"])
        if conversations := row.get("conversations"):
            roles = row["roles"]
            # The last branch is `messages`.
            earlier = zip(roles[:-1], conversations[:-1], strict=True)
            episode["branches"] = [[role, self._messages(branch)] for role, branch in earlier]
            episode["role"] = roles[-1]
            episode["role_advantages"] = row.get("role_advantages", {})
            if row["reply"] != as_text(row["messages"][-1]):
                episode["messages"] += self._messages([{"role": "result", "content": row["reply"]}])
        episode["attachments"] = []
        for name, about in row.get("attachments", {}).items():
            kind, content = read(about["path"], about["media_type"])
            self._unshown += kind == "other"
            episode["attachments"].append([name, kind, self._intern(content)])
        self._size += len(embedded(episode)) + 24
        return episode

    def _messages(self, messages: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
        parts = (part for message in messages for part in _parts(message))
        return [[role, self._intern(self._short(text))] for role, text in parts]

    def _short(self, text: str) -> str:
        if (extra := len(text) - MAX_CHARACTERS) <= 0:
            return text
        self._shortened += 1
        half = MAX_CHARACTERS // 2
        return f"{text[:half]}\n({extra:,} characters are left out)\n{text[-half:]}"

    def _intern(self, text: str) -> int:
        if text not in self.strings:
            self._size += len(embedded(text)) + 1
        return self.strings.setdefault(text, len(self.strings))


def embedded(value: Any) -> str:
    """JSON that cannot end the script element that holds it. NaN becomes null."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda name: None)
    return json.dumps(plain, separators=(",", ":")).replace("<", "\\u003c")


def _spread(steps: Sequence[int]) -> Iterator[int]:
    """The last, the first, and then always the middle of the widest gap."""
    yield from dict.fromkeys([*steps[-1:], *steps[:1]])
    intervals = deque([(0, len(steps) - 1)])
    while intervals:
        low, high = intervals.popleft()
        if high - low > 1:
            yield steps[middle := (low + high) // 2]
            intervals += [(low, middle), (middle, high)]


def _parts(message: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    calls = message.get("tool_calls") or ()
    if thinking := message.get("reasoning_content"):
        yield "thinking", str(thinking)
    if message.get("content") or not calls:
        yield str(message["role"]), str(message.get("content") or "")
    for call in calls:
        yield "tool call", f"{call['function']['name']}({call['function'].get('arguments', '')})"


def _attachment(run: Path, name: str, media_type: str) -> tuple[str, str]:
    """A picture is decoded and written anew, so that only its pixels reach the page."""
    path = (run / name).resolve()
    try:
        if path.parent != (run / "attachments").resolve():
            return "other", media_type
        if media_type == "text/plain":
            with path.open(encoding="utf-8", errors="replace") as file:
                text = file.read(MAX_CHARACTERS)
                if file.read(1):
                    text += "\n(the rest is left out)"
                return "text", text
        with Image.open(path, formats=("PNG", "JPEG", "GIF", "WEBP")) as image:
            if image.width * image.height > MAX_PIXELS:
                return "other", media_type
            small = image.convert("RGBA")
            png = io.BytesIO()
        small.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        small.save(png, "PNG")
        return "picture", base64.b64encode(png.getvalue()).decode()
    except (OSError, ValueError, Image.DecompressionBombError):
        return "other", media_type
