"""An episode's conversations as a list of steps, which leaves out the policy's thinking."""

import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import grpohub as gh
from grpohub_rewards.judges.pictures import is_image_part, picture_of
from grpohub_rewards.judges.verdicts import Prompt

Message = dict[str, Any]


class Step(NamedTuple):
    """A message, a tool call, a tool's result, or a mark such as the start of a branch."""

    tag: str
    attributes: tuple[tuple[str, str], ...] = ()
    parts: Prompt = ()
    is_result: bool = False
    """Whether a tool or the environment gave it. Only such a step is ever shortened."""


REPEATED_TASK = Step("repeated", (("from", "task"),))
NO_CALLS = Step("note", parts=("The assistant had tools, and called none.",))


class Trajectory(NamedTuple):
    start: tuple[Step, ...] = ()
    """What came before the policy's first turn, beyond the task. It has no text of the policy's."""
    steps: tuple[Step, ...] = ()
    """All that followed. It is empty if the reply was all."""
    notes: tuple[Step, ...] = ()
    """What the steps cannot show. Without it, a bare claim of work would pass for an answer."""


def trajectory_of(episode: gh.Episode, task: Sequence[Message]) -> Trajectory:
    """`task` has the messages that the judge is shown as the task, which are not shown again."""
    known = {step for step in _steps(task) if step.tag != "call"}
    if len(episode.conversations) == 1:
        trajectory = _only_branch(episode, known)
    else:
        trajectory = Trajectory(steps=tuple(_branches(episode, known)))
    # Every episode with tools has this metric. It does not count calls of the tool `python`.
    has_calls = any(step.tag == "call" for step in trajectory.steps)
    if episode.metrics.get("tool_calls") == 0 and not has_calls:
        return trajectory._replace(notes=(NO_CALLS,))
    return trajectory


def _only_branch(episode: gh.Episode, task: Collection[Step]) -> Trajectory:
    (messages,) = episode.conversations
    length = opening_length(episode)
    start = [REPEATED_TASK if step in task else step for step in _steps(messages[:length])]
    # A long system prompt is no result, and is never shortened.
    start = [step._replace(is_result=False) for step in start]
    if set(start) == {REPEATED_TASK}:
        start = []
    steps = _steps(messages[length:])
    if steps and _is_reply(steps[-1], episode):
        steps.pop()
    if steps and any(episode.roles):
        steps.insert(0, Step("branch", _attributes(role=episode.roles[0])))
    return Trajectory(tuple(start), tuple(steps))


def opening_length(episode: gh.Episode) -> int:
    """The number of messages before the policy's first turn, in an episode of one branch."""
    (messages,) = episode.conversations
    turns = [n for n, message in enumerate(messages) if message.get("role") == "assistant"]
    if turns and not episode.roles and len(episode.turn_tokens) == 1:
        return turns[-1]
    # An agent need not send the task's worked examples, so they are known by their content.
    prompt = [] if isinstance(episode.task.prompt, str) else episode.task.prompt[:-1]
    examples = _steps([message for message in prompt if message.get("role") == "assistant"])
    for turn in turns:
        steps = _steps([messages[turn]])
        if turn == turns[-1] or not all(step in examples for step in steps):
            return turn
        examples = examples[examples.index(steps[-1]) + 1 :]
    return len(messages)


def parts_of(message: Message) -> Prompt:
    content = message.get("content") or ""
    if isinstance(content, str):
        return (content,)
    return tuple(picture_of(p) if is_image_part(p) else p.get("text", "") for p in content)


def _is_reply(step: Step, episode: gh.Episode) -> bool:
    is_assistants = step.attributes == (("role", "assistant"),)
    return is_assistants and "".join(map(str, step.parts)).strip() == episode.reply.strip()


def _branches(episode: gh.Episode, task: Collection[Step]) -> Iterator[Step]:
    """Each branch in turn. Steps are numbered, so that a later branch can refer to them."""
    numbers: dict[Step, int] = {}
    counter = itertools.count(1)
    branches = zip(episode.conversations, episode.roles, strict=True)
    for branch, (messages, role) in enumerate(branches, 1):
        yield Step("branch", _attributes(number=branch, role=role))
        steps = _steps(messages)
        # The last message was sampled in this branch, even if it says what another one said.
        last = len(steps) - len(_steps(messages[-1:]))
        earlier = dict(numbers)
        repeated: list[int] = []
        for index, step in enumerate(steps):
            if index < last and step in earlier:
                repeated.append(earlier[step])
                continue
            yield from _reference(repeated)
            repeated = []
            if index < last and step in task:
                yield REPEATED_TASK
                continue
            number = next(counter)
            numbers.setdefault(step, number)
            yield step._replace(attributes=(*step.attributes, ("step", str(number))))


def _reference(numbers: Sequence[int]) -> Iterator[Step]:
    """A step that stands for earlier ones, such as "1-4, 7", if there are any."""
    spans = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    if spans:
        yield Step("repeated", (("steps", ", ".join(spans)),))


def _steps(messages: Sequence[Message]) -> list[Step]:
    steps = []
    tools: dict[Any, str] = {}
    for message in messages:
        role = message.get("role")
        calls = message.get("tool_calls") or ()
        parts = parts_of(message)
        if role == "tool":
            tool = tools.get(message.get("tool_call_id")) or message.get("name")
            steps.append(Step("result", _attributes(tool=tool), parts, is_result=True))
        elif any(parts) or not calls:
            is_result = role not in ("assistant", "system", "developer")
            steps.append(Step("message", _attributes(role=role), parts, is_result))
        for call in calls:
            function = call["function"]
            tools[call.get("id")] = function["name"]
            arguments = _readable(function.get("arguments") or {})
            steps.append(Step("call", _attributes(tool=function["name"]), (arguments,)))
    return steps


def _readable(arguments: Any) -> str:
    """The arguments' JSON, with letters in place of their escape codes."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return str(arguments)
    return json.dumps(value, ensure_ascii=False, default=str)


def _attributes(**values: object) -> tuple[tuple[str, str], ...]:
    return tuple((name, str(value)) for name, value in values.items() if value)
