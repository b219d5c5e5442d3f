"""Showing tools and their results to a model: in its template's own format, or by a prompt."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpohub.chat.families.dialects import Dialect, tagged_json
from grpohub.types.messages import Message, MessageDict
from grpohub.types.tool_calls import as_text
from grpohub.types.tool_descriptions import ToolSchemas, describe_tools, with_details_in_description


@dataclass(frozen=True)
class ToolFormat:
    """How a chat template takes tools. Without a native format, the prompt describes them."""

    dialect: Dialect = tagged_json
    native: bool = False
    has_system: bool = True
    one_call_a_turn: bool = False
    needs_call_messages: bool = False
    """Whether the template shows results only behind a message that has `tool_calls`.

    Gemma 4's and gpt-oss's do. Mistral's let only such turns break the alternation of roles.
    """
    needs_text_defaults: bool = False
    """Whether the template fails on a choice whose default is not a string, as gpt-oss's does."""
    shows_whole_schemas: bool = True
    """Whether the template writes a tool as JSON. Gemma 4's and gpt-oss's leave keywords out."""

    def adapt_tools(self, tools: ToolSchemas) -> ToolSchemas:
        """The tools as the template must see them. It sees none if the prompt describes them."""
        if not self.native:
            return []
        if not self.shows_whole_schemas:
            tools = list(map(with_details_in_description, tools))
        return list(map(_with_text_defaults, tools) if self.needs_text_defaults else tools)

    def adapt(
        self, messages: Sequence[Message], tools: ToolSchemas, is_start: bool
    ) -> list[MessageDict]:
        """The messages as the template must see them.

        `is_start` says that they open the conversation, where a prompt lists the tools.
        """
        if self.native:
            return [for_template(message) for message in messages]
        adapted: list[MessageDict] = []
        for are_results, run in itertools.groupby(messages, lambda m: m.role == "tool"):
            if are_results:
                results = (
                    f"<tool_response>\n{_escape_result(m.text)}\n</tool_response>" for m in run
                )
                adapted.append({"role": "user", "content": "\n".join(results)})
            else:
                adapted += map(_calls_as_content, run)
        if not (is_start and tools):
            return adapted
        head = adapted[0]
        listing = describe_tools(tools)
        if head["role"] == "system":
            return [{**head, "content": f"{head['content']}\n\n{listing}"}, *adapted[1:]]
        if self.has_system:
            return [{"role": "system", "content": listing}, *adapted]
        return [{**head, "content": f"{listing}\n\n{head['content']}"}, *adapted[1:]]


def for_template(message: Message) -> MessageDict:
    """Templates take a call's arguments as a dict, where OpenAI's form has its JSON."""
    fields = message.to_dict()
    if message.role == "tool":
        fields["content"] = _escape_result(message.text)
    elif message.tool_calls:
        fields["tool_calls"] = [
            {**written, "function": {"name": call.name, "arguments": call.arguments}}
            for written, call in zip(fields["tool_calls"], message.tool_calls, strict=True)
        ]
    return fields


def _with_text_defaults(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    adapted = {key: _with_text_defaults(value) for key, value in schema.items()}
    is_choice = "enum" in schema or "oneOf" in schema
    if is_choice and not isinstance(schema.get("default", ""), str):
        adapted["default"] = json.dumps(schema["default"])
    return adapted


def _calls_as_content(message: Message) -> MessageDict:
    others = {key: value for key, value in message.to_dict().items() if key != "tool_calls"}
    return {**others, "content": as_text(message)}


def _escape_result(result: str) -> str:
    """Escape a tool result, so that it cannot close the tags around it."""
    return re.sub("<(?=/?tool_response>)", "&lt;", result)
