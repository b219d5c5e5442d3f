"""What each wire API demands of a reply's form, and the tools that it shows the model."""

from typing import Literal

import anthropic
import openai
import pydantic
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


class Review(pydantic.BaseModel):
    mood: Literal["good", "bad"]


def test_a_random_models_reply_is_parsed_by_each_sdk_and_its_prompt_is_counted(llama):
    def program(client, policy):
        request = {"model": "any", "messages": [USER]}
        completion = client.chat.completions.parse(**request, response_format=Review)
        response = client.responses.parse(model="any", input=[USER], text_format=Review)
        claude = wire.anthropic_client(policy).messages
        message = claude.parse(**request, max_tokens=99, output_format=Review)
        count = claude.count_tokens(**request, output_format=Review)
        assert count.input_tokens == message.usage.input_tokens
        return completion.choices[0].message.parsed, response.output_parsed, message.parsed_output

    settings = {"sampling.max_tokens": 40}
    _, reviews = wire.play(wire.openai_client, program, model=llama, settings=settings)
    assert [type(review) for review in reviews] == [Review] * 3


def test_a_changed_tool_choice_is_enforced_within_one_branch(llama):
    tools = [{"type": "function", "name": name, "strict": True} for name in ("left", "right")]
    for tool in tools:
        tool["parameters"] = Review.model_json_schema() | {"additionalProperties": False}

    def program(client, policy):
        request = {"model": "any", "tools": tools, "parallel_tool_calls": False}
        right = {"type": "function", "name": "right"}
        first = client.responses.create(**request, input="Go.", tool_choice=right)
        (call,) = first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
        request |= {"previous_response_id": first.id, "tool_choice": "none"}
        return call, client.responses.create(**request, input=[result])

    settings = {"sampling.max_tokens": 100}
    episode, (call, last) = wire.play(wire.openai_client, program, model=llama, settings=settings)
    assert call.name == "right" and Review.model_validate_json(call.arguments)
    assert [item.type for item in last.output] == ["message"]
    assert len(episode.conversations) == 1


def test_a_schema_that_cannot_be_enforced_gets_a_400_in_each_api(llama):
    output_format = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}

    def program(client, policy):
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            responses(client, {"text": {"format": output_format}, "tools": []})
        with pytest.raises(anthropic.BadRequestError, match="uniqueItems"):
            fields = {"output_config": {"format": output_format}, "tools": []}
            messages(wire.anthropic_client(policy), fields)

    wire.play(wire.openai_client, program, model=llama)
