"""Finding a chat template's tool format, by having it render tools, calls and results."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpohub.chat.families.dialects import DIALECTS, Dialect
from grpohub.chat.tool_formats import ToolFormat
from grpohub.errors import UsageError
from grpohub.types.messages import MessageDict
from grpohub.types.tool_calls import Call, call_id, read_calls

log = logging.getLogger(__name__)

Render = Callable[..., str]
"""A function with the parameters of `ChatTemplate.render`."""

_UNCLOSED_TAG = re.compile(r"<[^<>\s]*\Z")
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
_CHOICE = {"type": "integer", "enum": [1, 2], "default": 1, "description": "One or two."}
_CHOICE_TOOL = {
    "type": "function",
    "function": {
        "name": "choose",
        "description": "Tries the template.",
        "parameters": {"type": "object", "properties": {"number": _CHOICE}},
    },
}
_REFERRING_TOOL = {
    "type": "function",
    "function": {
        "name": "refer",
        "description": "Tries the template.",
        "parameters": {
            "type": "object",
            "properties": {"place": {"$ref": "#/$defs/Place", "description": "A place."}},
            "$defs": {"Place": {"type": "object", "properties": {"f1eld": {"type": "string"}}}},
        },
    },
}


def find_dialect(render: Render, stop_texts: Sequence[str]) -> Dialect | None:
    """Have the template write a call, and take the dialect that reads it back."""
    reply = written_reply(render, _probe_reply(1), stop_texts)
    return next((d for d in DIALECTS if read_calls(d(reply, [_PROBE_TOOL])) == [_PROBE_CALL]), None)


def written_reply(render: Render, message: MessageDict, stop_texts: Sequence[str]) -> str:
    """How the template writes this assistant message in the shortest conversation."""
    prompt = _attempt(render, _PROBE_USER)
    written = _attempt(render, _PROBE_USER, message, generate=False)
    shared = next(
        (n for n, (a, b) in enumerate(zip(prompt, written, strict=False)) if a != b), len(prompt)
    )
    # The texts may differ inside a tag, such as <think> in one and <tool_call> in the other.
    if shared < len(prompt) and (tag := _UNCLOSED_TAG.search(written, 0, shared)):
        shared = tag.start()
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
        plain_rounds = ({"role": "assistant", "content": "call"}, result) * 2
        takes_plain = _attempt(render, _PROBE_USER, *plain_rounds).count("r3sult") == 2
        call_rounds = _attempt(render, _PROBE_USER, *(_probe_reply(1), result) * 2)
        written = written_reply(render, _probe_reply(1), stop_texts)
        takes_calls = call_rounds.count("r3sult") == 2 and call_rounds.count(written) == 2
        if dialect and (takes_plain or takes_calls):
            two_calls = written_reply(render, _probe_reply(2), stop_texts)
            single = len(read_calls(dialect(two_calls, [_PROBE_TOOL]))) < 2
            return ToolFormat(
                dialect,
                native=True,
                one_call_a_turn=single,
                needs_call_messages=not takes_plain,
                needs_text_defaults=not _attempt(render, _PROBE_USER, tool=_CHOICE_TOOL),
                shows_whole_schemas="f1eld" in _attempt(render, _PROBE_USER, tool=_REFERRING_TOOL),
            )
        log.warning(
            "The model's own tool format is not one that grpohub reads, so tools are described in "
            "the prompt instead. A renderer may know it: see the setting chat.renderer."
        )
    system = {"role": "system", "content": "l1sting"}
    return ToolFormat(has_system="l1sting" in _attempt(render, system, _PROBE_USER))


def call_message(name: str, arguments: Mapping[str, Any], calls: int = 1) -> MessageDict:
    """An assistant message that only calls this tool, as templates take it."""
    function = {"name": name, "arguments": arguments}
    call = {"id": call_id(0, 0), "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * calls}


def _probe_reply(calls: int) -> MessageDict:
    return call_message(_PROBE_CALL.name, _PROBE_CALL.arguments, calls)


def _attempt(
    render: Render,
    *messages: MessageDict,
    generate: bool = True,
    tool: Mapping[str, Any] = _PROBE_TOOL,
) -> str:
    """The messages as rendered with the probe's tool, or nothing if the template refuses them."""
    try:
        return render(list(messages), generate, [tool])
    except UsageError:
        return ""
