"""What a judge is shown of a task: text, with pictures in their places."""

import html
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grpohub as gh
from grpohub_rewards.judges.pictures import is_image_part, picture_in
from grpohub_rewards.judges.trajectories import Message, opening_length, parts_of
from grpohub_rewards.judges.verdicts import Picture, Prompt

# What follows a backslash command, a brace, ^ or _ is an argument in LaTeX, and no field.
_FIELD = re.compile(r"\\[a-zA-Z]+\{\w+\}|\{(\{\w+\})\}|(?<![}^_])\{([^\W\d]\w*)\}")


@dataclass(frozen=True)
class ShownTask:
    """A task as its episode began. An environment may add pictures to the task's own prompt."""

    task: gh.Task
    opening: Sequence[Message] = ()
    """The episode's messages before its first reply."""

    @classmethod
    def of(cls, episode: gh.Episode) -> "ShownTask":
        prompt = episode.task.prompt
        messages = next(iter(episode.conversations), episode.messages)
        examples = 0 if isinstance(prompt, str) else len(_reply_indices(prompt[:-1]))
        end = next(iter(_reply_indices(messages)[examples:]), len(messages))
        return cls(episode.task, messages[:end])

    @classmethod
    def shared_by(cls, episodes: Sequence[gh.Episode]) -> "ShownTask":
        """It has an opening only if all have the same, and no policy can have written it."""
        task = episodes[0].task
        if any(len(episode.conversations) != 1 for episode in episodes):
            return cls(task)
        first, *others = (each.conversations[0][: opening_length(each)] for each in episodes)
        return cls(task, first if all(other == first for other in others) else ())

    def prompt(self) -> Prompt:
        given = self._given()
        return (given,) if isinstance(given, str) else _transcript(given)

    def messages(self) -> Sequence[Message]:
        given = self._given()
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def _given(self) -> str | Sequence[Message]:
        return self.opening if any(map(_has_picture, self.opening)) else self.task.prompt

    def observations(self, episode: gh.Episode) -> Prompt:
        """The episode's further messages with pictures. Those that branches share come once."""
        earlier = [self.opening]
        further: list[Message] = []
        for branch in episode.conversations:
            start = max(_shared_length(branch, other) for other in earlier)
            further += filter(_has_picture, branch[start:])
            earlier.append(branch)
        return _transcript(further)

    def filled(self, template: str) -> Prompt:
        """{prompt}, {answer} and {KEY} of `task.data`, escaped and filled in.

        The answer is put in tags, as the reply is. {{KEY}} gives the braces.
        """
        parts: list[str | Picture] = []
        end = 0
        for match in _FIELD.finditer(template):
            parts.append(template[end : match.start()])
            parts += self._value(match[2]) if match[2] else [match[1] or match[0]]
            end = match.end()
        return joined(*parts, template[end:])

    def _value(self, name: str) -> Prompt:
        if name == "prompt":
            return _escaped(self.prompt())
        task = self.task
        values = {**task.data, "prompt": task.prompt, "answer": task.answer}
        if (value := values.get(name)) is None:
            known = ", ".join(str(key) for key, value in values.items() if value is not None)
            raise ValueError(
                f"task {task.id!r} has no {{{name}}} for the judge; it has {known}. For the braces "
                "themselves, double them"
            )
        if name != "answer":
            return _escaped(_as_parts(value))
        is_several = isinstance(value, tuple | set | frozenset) and all(
            isinstance(answer, str) for answer in value
        )
        answers = sorted(value) if is_several else [value]
        shown = [("or", "\n", *delimited("answer", *_as_parts(answer))) for answer in answers]
        return tuple(itertools.chain(*shown))[1:]


def joined(*parts: str | Picture) -> Prompt:
    """The parts, with neighbouring texts as one."""
    result: list[str | Picture] = []
    for part in filter(None, parts):
        if result and isinstance(part, str) and isinstance(result[-1], str):
            result[-1] += part
        else:
            result.append(part)
    return tuple(result)


def delimited(tag: str, *parts: str | Picture) -> Prompt:
    """The parts in tags, escaped so that they can neither close them nor spell a control token."""
    return f"<{tag}>\n", *_escaped(parts), f"\n</{tag}>\n"


def escaped(text: str) -> str:
    """A lone surrogate is spelt out, because no request could carry it."""
    return html.escape(text, quote=False).encode(errors="backslashreplace").decode()


def _escaped(parts: Prompt) -> Prompt:
    return tuple(escaped(part) if isinstance(part, str) else part for part in parts)


def _as_parts(value: Any) -> Prompt:
    """A value of a task as text, unless it is a picture or a list that holds some."""
    items = value if isinstance(value, list | tuple) else [value]
    parts = tuple(picture_in(item) or f"{item} " for item in items)
    return parts if any(isinstance(part, Picture) for part in parts) else (str(value),)


def _transcript(messages: Sequence[Message]) -> Prompt:
    def parts() -> Iterator[str | Picture]:
        for index, message in enumerate(messages):
            yield f"\n{message['role']}: " if index else f"{message['role']}: "
            yield from parts_of(message)

    return joined(*parts())


def _has_picture(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(map(is_image_part, content))


def _reply_indices(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.get("role") == "assistant"]


def _shared_length(first: Sequence[Message], second: Sequence[Message]) -> int:
    pairs = zip(first, second, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
