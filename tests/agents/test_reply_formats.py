"""What each wire API demands of a reply's form, and the tools that it shows the model."""

import pytest

import wire
from grpohub.rollout.policies import ScriptedPolicy
from grpohub.types.reply_format import ReplyFormat
from wire import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, USER

SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}}
NAMED = {"name": "Sum", "schema": SCHEMA, "description": "The result."}
CHAT_ADD = {"type": "function", "function": {"name": "add"}}
ADD = {"type": "function", "name": "add"}


def chat(client, fields):
    client.chat.completions.create(model="any", messages=[USER], **{"tools": CHAT_TOOLS} | fields)


def responses(client, fields):
    client.responses.create(model="any", input=[USER], **{"tools": RESPONSES_TOOLS} | fields)


def messages(client, fields):
    fields = {"tools": ANTHROPIC_TOOLS} | fields
    client.messages.create(model="any", messages=[USER], max_tokens=9, **fields)


@pytest.fixture
def turn_of(monkeypatch):
    """The turn that the policy gets for a request."""
    turns = []
    reply = ScriptedPolicy.reply

    async def spy(self, turn):
        turns.append(turn)
        return await reply(self, turn)

    def send(api, fields):
        connect = wire.anthropic_client if api is messages else wire.openai_client
        wire.play(connect, lambda client, policy: api(client, fields), "3")
        return turns.pop()

    monkeypatch.setattr(ScriptedPolicy, "reply", spy)
    return send


def in_all(expected, *requests):
    """The cases for requests of chat completions, Responses and Messages that mean the same."""
    apis = zip((chat, responses, messages), requests, strict=False)
    return [(api, fields, expected) for api, fields in apis]


def choices(*given):
    return [{"tool_choice": choice} for choice in given]


CASES = [
    *in_all(ReplyFormat(), {}, {}, {}),
    *in_all(ReplyFormat(), *choices("auto", "auto", {"type": "auto"})),
    *in_all(ReplyFormat(allowed_tools=()), *choices("none", "none", {"type": "none"})),
    *in_all(ReplyFormat(requires_call=True), *choices("required", "required", {"type": "any"})),
    *in_all(
        ReplyFormat(requires_call=True, allowed_tools=("add",)),
        *choices(CHAT_ADD, ADD, {"type": "tool", "name": "add"}),
    ),
    *in_all(
        ReplyFormat(allowed_tools=("add",)),
        *choices(
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CHAT_ADD]}},
            {"type": "allowed_tools", "mode": "auto", "tools": [ADD]},
        ),
    ),
    *in_all(
        ReplyFormat(parallel_tool_calls=False),
        {"parallel_tool_calls": False},
        {"parallel_tool_calls": False},
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
    ),
    *in_all(
        ReplyFormat(strict_tools=frozenset({"add"})),
        {"tools": [{"function": CHAT_TOOLS[0]["function"] | {"strict": True}}, *CHAT_TOOLS[1:]]},
        {"tools": [RESPONSES_TOOLS[0] | {"strict": True}, *RESPONSES_TOOLS[1:]]},
        {"tools": [ANTHROPIC_TOOLS[0] | {"strict": True}, *ANTHROPIC_TOOLS[1:]]},
    ),
    *in_all(
        ReplyFormat(json_schema=SCHEMA | {"description": "The result."}),
        {"response_format": {"type": "json_schema", "json_schema": NAMED}},
        {"text": {"format": {"type": "json_schema", **NAMED}}},
    ),
    (
        messages,
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ReplyFormat(json_schema=SCHEMA),
    ),
    *in_all(
        ReplyFormat(json_schema={"type": "object"}),
        {"response_format": {"type": "json_object"}},
        {"text": {"format": {"type": "json_object"}}},
    ),
    *in_all(
        ReplyFormat(), {"response_format": {"type": "text"}}, {"text": {"format": {"type": "text"}}}
    ),
]


@pytest.mark.parametrize(("api", "fields", "expected"), CASES)
def test_the_policy_gets_the_format_and_is_shown_all_tools(api, fields, expected, turn_of):
    turn = turn_of(api, fields)
    assert (turn.reply_format, turn.tools) == (expected, CHAT_TOOLS)
    assert [message.to_dict() for message in turn.messages] == [USER]


@pytest.mark.parametrize(
    ("api", "tool"),
    [
        (messages, ANTHROPIC_TOOLS[0] | {"input_examples": [{"numbers": [41]}]}),
        (responses, RESPONSES_TOOLS[0] | {"output_schema": {"maximum": 41}}),
    ],
)
def test_a_tools_examples_and_output_schema_reach_the_model(api, tool, turn_of):
    (shown,) = turn_of(api, {"tools": [tool]}).tools
    assert "41" in shown["function"]["description"].removeprefix(tool["description"])
