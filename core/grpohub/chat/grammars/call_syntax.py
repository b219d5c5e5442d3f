"""Finding the markup around a tool call's name and arguments, by having the chat write calls."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from grpohub.chat.families import harmony
from grpohub.chat.grammars.lark import ControlTokens
from grpohub.chat.protocol import Chat, without_stop
from grpohub.types.messages import Message, ToolCallPart
from grpohub.types.tool_calls import call_id
from grpohub.types.tool_descriptions import ToolSchemas

_NAME = "probe_tool"
_TEXT = "t3xt"
_NUMBER = 1234567
# The keys are out of alphabetical order, so that a template that sorts them shows it.
_PROPERTIES = {"k3y_c": "string", "k3y_b": "integer", "k3y_a": "string"}
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Tries the template.",
        "parameters": {
            "type": "object",
            "properties": {k: {"type": t, "description": "A key."} for k, t in _PROPERTIES.items()},
            "required": [],
        },
    },
}
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"k3y_c"\s*:\s*"{_TEXT}"\s*\}}')
_MARKS = re.compile(rf"{_NAME}|k3y_[abc]|{_TEXT}|{_NUMBER}")

_Write = Callable[[Mapping[str, Any], int], str]


@dataclass(frozen=True)
class PairSyntax:
    """Arguments as keys and values, of which strings are not written as JSON."""

    around_text: tuple[str, str]
    """What stands between a key and its string, and behind the string."""
    around_json: tuple[str, str]
    between: str
    """What stands between one pair and the next key."""
    after_bare_name: str
    """What ends a call that has no arguments."""
    sorts_keys: bool
    nests: bool
    """Whether the keys and strings within a list or an object are not written as JSON either."""
    constants: str
    """A call that shows how true, false and null are spelled."""


@dataclass(frozen=True)
class CallSyntax:
    """The calls of a reply are: `start` NAME `after_name` ARGUMENTS `after_arguments` `end`."""

    start: str
    after_name: str
    after_arguments: str
    end: str = ""
    between: str | None = None
    """What leads from one call to the next name. None if a reply cannot have two."""
    pairs: PairSyntax | None = None
    """None if the arguments are a JSON object."""
    follows_text: bool = True
    """Whether the calls stand where a reply's text does, behind its header and any text."""

    @property
    def opening_tag(self) -> str:
        """What tells a call from text. It is empty if a call is nothing but JSON."""
        if self.start.startswith("{"):
            return ""
        tag = re.match(r"<[^>]*>|\[\w+\]", self.start)
        return tag[0] if tag else self.start


# gpt-oss mostly samples the recipient behind the channel, and its template writes it in front.
_HARMONY = [
    CallSyntax(start, after_name + harmony.BODY, "", follows_text=False)
    for start, after_name in [
        (f"{harmony.CHANNEL}commentary to=functions.", " <|constrain|>json"),
        (" to=functions.", f"{harmony.CHANNEL}commentary json"),
    ]
]


def find_text_header(chat: Chat) -> str:
    """The markup that a model writes before a reply's text. Most write none."""
    return _written(chat, Message.of("assistant", _TEXT), []).partition(_TEXT)[0]


def find_call_syntaxes(chat: Chat, controls: ControlTokens) -> list[CallSyntax]:
    """Raises `ValueError` for a format that has more to it than fixed markup."""
    return _HARMONY if chat.thinking.is_harmony else [_probed_syntax(chat, controls)]


def _probed_syntax(chat: Chat, controls: ControlTokens) -> CallSyntax:
    header = find_text_header(chat)

    def write(arguments: Mapping[str, Any], calls: int) -> str:
        call = ToolCallPart(call_id(0, 0), _NAME, dict(arguments))
        message = Message.of("assistant", "", tool_calls=[call] * calls)
        return _written(chat, message, [_TOOL]).removeprefix(header)

    def markup(calls: int) -> list[str]:
        return _between_marks(_JSON_ARGUMENTS.sub(_TEXT, write({"k3y_c": _TEXT}, calls)))

    start, after_name, *_, last = markup(1)
    end = ""
    between = None
    if not chat.one_call_a_turn:
        twice = markup(2)
        middle = twice[len(twice) // 2]
        shared = controls.common_prefix(last, middle)
        end = last.removeprefix(shared)
        between = middle.removeprefix(shared)
    last = last.removesuffix(end)
    if _JSON_ARGUMENTS.search(write({"k3y_c": _TEXT}, 1)):
        return CallSyntax(start, after_name, last, end, between)
    pairs = _find_pair_syntax(write, controls, last, end)
    after_arguments = last.removeprefix(pairs.around_text[1])
    return CallSyntax(start, after_name, after_arguments, end, between, pairs)


def _find_pair_syntax(write: _Write, controls: ControlTokens, last: str, end: str) -> PairSyntax:
    """`last` is what follows a call's last string, and `end` what follows the last call."""
    written = write({"k3y_c": _TEXT, "k3y_b": _NUMBER, "k3y_a": _TEXT}, 1)
    _, _, before_text, text_to_key, before_json, json_to_key, _, _ = _between_marks(written)
    after_text = controls.common_prefix(text_to_key, last)
    between = text_to_key.removeprefix(after_text)
    return PairSyntax(
        around_text=(before_text, after_text),
        around_json=(before_json, json_to_key.removesuffix(between)),
        between=between,
        after_bare_name=_between_marks(write({}, 1))[1].removesuffix(end),
        sorts_keys=written.index("k3y_a") < written.index("k3y_c"),
        nests=_TEXT + after_text in write({"k3y_c": [_TEXT]}, 1),
        constants=write({"k3y_c": True, "k3y_b": False, "k3y_a": None}, 1),
    )


def _between_marks(written: str) -> list[str]:
    marks = _MARKS.findall(written)
    if not marks or marks[0] != _NAME or marks[1:2] == [_NAME]:
        raise ValueError("its chat format does not write a call as a name and its arguments")
    return _MARKS.split(written)


def _written(chat: Chat, reply: Message, tools: ToolSchemas) -> str:
    """The reply as the model writes it, without its thinking and without the end of the turn."""
    transcript = chat.open(tools)
    transcript.prompt([Message.of("user", "?")])
    ids = transcript.tokenize_reply(reply)
    text = chat.codec.decode(without_stop(ids, chat.stop_ids)).removesuffix(chat.end_text)
    return text.rpartition(chat.thinking.end)[2].lstrip()
