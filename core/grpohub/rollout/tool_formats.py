"""Showing tools and their results to a model: in its template's own format, or by a prompt."""

import itertools
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpohub.api.errors import UsageError
from grpohub.api.tool_calls import EXAMPLE, Call, as_text, call_id, calls_of, read_calls
from grpohub.api.values import Message
from grpohub.rollout.dialects import DIALECTS, Dialect, Schemas, tagged_json

log = logging.getLogger(__name__)

Render = Callable[..., str]

_PROBE_USER = {"role": "user", "content": "?"}
_PROBE_CALL = Call("probe_tool", {"text": "7", "numbers": [7]})
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_CALL.name,
        "description": "Tries the template.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "Text."},
                "numbers": {"type": "array", "items": {"type": "integer"}, "description": "List."},
            },
            "required": ["text"],
        },
    },
}


@dataclass(frozen=True)
class ToolFormat:
    """How a chat template takes tools. Without a native format, the prompt describes them."""

    dialect: Dialect = tagged_json
    native: bool = False
    has_system: bool = True
    one_call_a_turn: bool = False
    call_text: str | None = None
    """How the template writes a stand-in call, if it refuses sampled calls as plain content.

    Mistral's templates demand that user and assistant alternate, apart from turns with calls.
    """

    def stand_in_call(self, name: str) -> tuple[Message, str]:
        """An assistant message that calls a tool of this name, and the text that it becomes."""
        assert self.call_text is not None
        return _probe_reply(1, name), self.call_text.replace(_PROBE_CALL.name, name)

    def adapt(self, messages: Sequence[Message], tools: Schemas, first: bool) -> list[Message]:
        """The messages as the template must see them. `first`: they open the conversation."""
        if self.native:
            return [for_template(message) for message in messages]
        adapted: list[Message] = []
        for are_results, run in itertools.groupby(messages, lambda m: m["role"] == "tool"):
            if are_results:
                results = (
                    f"<tool_response>\n{_escape_result(m['content'])}\n</tool_response>"
                    for m in run
                )
                adapted.append({"role": "user", "content": "\n".join(results)})
            else:
                adapted += map(_calls_as_content, run)
        if not (first and tools):
            return adapted
        head = adapted[0]
        listing = describe_tools(tools)
        if head["role"] == "system":
            return [{**head, "content": f"{head['content']}\n\n{listing}"}, *adapted[1:]]
        if self.has_system:
            return [{"role": "system", "content": listing}, *adapted]
        return [{**head, "content": f"{listing}\n\n{head['content']}"}, *adapted[1:]]


def for_template(message: Message) -> Message:
    """Templates take a call's arguments as a dict, where OpenAI's form has its JSON."""
    if message["role"] == "tool":
        return {**message, "content": _escape_result(message["content"])}
    if not message.get("tool_calls"):
        return message
    calls = [
        {**given, "function": {"name": call.name, "arguments": call.arguments}}
        for given, call in zip(message["tool_calls"], calls_of(message), strict=True)
    ]
    return {**message, "tool_calls": calls}


def _calls_as_content(message: Message) -> Message:
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**others, "content": as_text(message)}


def _escape_result(result: str) -> str:
    """Escape a tool result, so that it cannot close the tags around it."""
    return re.sub("<(?=/?tool_response>)", "&lt;", result)


def find_dialect(render: Render, stop_texts: Sequence[str]) -> Dialect | None:
    """Have the template write a call, and take the dialect that reads it back."""
    reply = written_reply(render, _probe_reply(1), stop_texts)
    return next((d for d in DIALECTS if read_calls(d(reply, [_PROBE_TOOL])) == [_PROBE_CALL]), None)


def written_reply(render: Render, message: Message, stop_texts: Sequence[str]) -> str:
    """How the template writes this assistant message in the shortest conversation."""
    prompt = _attempt(render, _PROBE_USER)
    written = _attempt(render, _PROBE_USER, message, generate=False)
    shared = next(
        (n for n, (a, b) in enumerate(zip(prompt, written, strict=False)) if a != b), len(prompt)
    )
    # Both texts may go on with "<" where they differ: <think> in one, <tool_call> in the other.
    if written[:shared].endswith("<"):
        shared -= 1
    reply = written[shared:]
    for stop in stop_texts:
        reply = reply.partition(stop)[0]
    return reply


def find_format(render: Render, stop_texts: Sequence[str]) -> ToolFormat:
    """The template's own format if it shows tools, calls and results; else the prompted one."""
    result = {
        "role": "tool",
        "tool_call_id": call_id(0, 0),
        "name": _PROBE_CALL.name,
        "content": "r3sult",
    }
    if _PROBE_CALL.name in _attempt(render, _PROBE_USER):
        dialect = find_dialect(render, stop_texts)
        # A sampled call reaches the template as plain content, and its result must still show.
        plain_round = ({"role": "assistant", "content": "call"}, result)
        answered = _attempt(render, _PROBE_USER, *plain_round)
        if dialect and "r3sult" in answered:
            single = not _attempt(render, _PROBE_USER, _probe_reply(2), generate=False)
            call_text = None
            if not _attempt(render, _PROBE_USER, *plain_round * 2):
                written = written_reply(render, _probe_reply(1), stop_texts)
                two_rounds = _attempt(render, _PROBE_USER, *(_probe_reply(1), result) * 2)
                call_text = written if two_rounds.count(written) == 2 else None
            return ToolFormat(dialect, native=True, one_call_a_turn=single, call_text=call_text)
        log.warning(
            "The model's own tool format is not one that grpohub reads, so tools are described in "
            "the prompt instead. A renderer may know it: see the setting chat.renderer."
        )
    system = {"role": "system", "content": "l1sting"}
    return ToolFormat(has_system="l1sting" in _attempt(render, system, _PROBE_USER))


def _probe_reply(calls: int, name: str = _PROBE_CALL.name) -> Message:
    function = {"name": name, "arguments": _PROBE_CALL.arguments}
    call = {"id": call_id(0, 0), "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * calls}


def _attempt(render: Render, *messages: Message, generate: bool = True) -> str:
    """The messages as rendered with the probe's tool, or nothing if the template refuses them."""
    try:
        return render(list(messages), generate, [_PROBE_TOOL])
    except UsageError:
        return ""


def describe_tools(tools: Schemas) -> str:
    """The prompted format: a line for each tool, in far fewer tokens than its JSON schema."""
    lines = [f"To call a tool, write {EXAMPLE}", "Tools:"]
    for tool in tools:
        function = tool["function"]
        parameters = tool["function"].get("parameters", {})
        properties = parameters.get("properties", {})
        lines.append(f"- {signature(function)}: {function.get('description', '')}")
        lines += [f"  {k}: {p['description']}" for k, p in properties.items() if "description" in p]
        lines += [f"  {k} = {json.dumps(v)}" for k, v in parameters.get("$defs", {}).items()]
    return "\n".join(lines)


def signature(function: Mapping[str, Any]) -> str:
    properties = function.get("parameters", {}).get("properties", {})
    arguments = (
        f"{name}: {_type(schema)}"
        + (f" = {json.dumps(schema['default'])}" if "default" in schema else "")
        for name, schema in properties.items()
    )
    return f"{function['name']}({', '.join(arguments)})"


def _type(schema: Mapping[str, Any]) -> str:
    if "enum" in schema:
        return " | ".join(map(json.dumps, schema["enum"]))
    if "anyOf" in schema:
        return " | ".join(map(_type, schema["anyOf"]))
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if schema.get("type") == "array":
        return f"list of {_type(schema.get('items', {}))}"
    return str(schema.get("type", "any"))
