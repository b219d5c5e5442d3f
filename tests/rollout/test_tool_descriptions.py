"""A model is shown all of a tool's schema, whatever its template leaves out."""

import pytest

from grpohub.chat.token_history import TokenHistory
from grpohub.types.messages import Message
from grpohub.types.tool_descriptions import describe_tools
from templates import chat_of

SEAT = {"type": "object", "properties": {"aisle": {"type": "boolean"}}}


def tool(parameters):
    function = {"name": "book", "description": "Book a trip.", "parameters": parameters}
    return {"type": "function", "function": function}


@pytest.mark.parametrize("template", ["gemma3", "gemma4", "gptoss", "qwen3"])
def test_nested_fields_and_constants_are_in_the_prompt(template):
    properties = {
        "guest": {"type": "object", "properties": {"surname": {"type": "string"}}},
        "seat": {"anyOf": [{"$ref": "#/$defs/Seat"}, {"type": "null"}]},
        "nights": {"type": "array", "items": {"type": "integer", "const": 731}},
    }
    chat = chat_of(template)
    tools = [tool({"type": "object", "properties": properties, "$defs": {"Seat": SEAT}})]
    ids = TokenHistory(chat, tools).prompt([Message.of("user", "Go.")]).ids
    prompt = chat.codec.decode(ids)
    assert (prompt.count("surname"), prompt.count("aisle"), "731" in prompt) == (1, 1, True)


def test_a_plain_argument_takes_no_more_than_its_place_in_the_signature():
    properties = {
        "to": {"type": "array", "items": {"type": "string"}, "default": [], "maxItems": 3}
    }
    text = describe_tools([tool({"type": "object", "properties": properties})])
    assert text.endswith("Tools:\n- book(to: list of string = []): Book a trip.")
