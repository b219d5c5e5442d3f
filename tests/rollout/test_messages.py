"""Messages are typed inside the core, and stay plain dicts for plugins."""

import json

import pytest

import grpohub as gh
import tiny
from grpohub.chat.template_chat import TemplateChat
from grpohub.chat.token_history import TokenHistory
from grpohub.endpoint.chat_completions import read_request
from grpohub.rollout.conversations import as_json
from grpohub.rollout.remote_policy import _request_messages
from grpohub.types.message_parser import parse_observation
from grpohub.types.messages import Message, TextPart, ThinkingPart, ToolCallPart
from grpohub.types.text_limits import text_bytes

USER = {"content": "Add.", "role": "user", "mood": {"is": "calm"}}


def calling(arguments):
    call = {"function": {"arguments": arguments, "name": "add"}, "id": "7", "index": 0}
    return {"role": "assistant", "content": "So:", "reasoning_content": "Hm.", "tool_calls": [call]}


class Once(gh.SingleTurnEnv):
    rewards = {"exact-match": 1.0}


@pytest.mark.parametrize("arguments", [{"a": 1}, '{"a":1}'])
def test_a_dict_is_parsed_into_parts_that_survive_openais_form(arguments):
    (message,) = parse_observation([calling(arguments)])
    parts = (ThinkingPart("Hm."), TextPart("So:"), ToolCallPart("7", "add", {"a": 1}))
    assert message.parts == parts
    assert Message.from_dict(Message("assistant", parts).to_dict()) == message


def test_rewards_get_the_dicts_of_a_prompt_exactly_as_they_were_given():
    prompt = [USER, calling({"a": 1}), {"role": "critic", "content": "Again.", "name": None}]
    episode = gh.play(Once, gh.Task("1", prompt, "3"), ["3"])
    assert json.dumps(episode.messages[:-1]) == json.dumps(prompt)


@pytest.mark.parametrize(
    "message",
    [
        USER | {"name": True, "reasoning_content": float("nan"), "tool_calls": ""},
        calling([]),
        calling("[1]"),
        calling('{"a": NaN}'),
        calling({1: 2}),
    ],
)
def test_an_odd_message_that_a_template_can_take_is_passed_on(message):
    episode = gh.play(Once, gh.Task("1", [USER, message, USER], "3"), ["3"])
    assert episode.reward == 1
    assert json.dumps(episode.messages[1]) == json.dumps(message)


def test_a_prompt_and_its_parsed_messages_have_the_same_size():
    prompt = [USER, {"role": "tool", "tool_call_id": "7", "name": "add", "content": "é"}]
    assert text_bytes(parse_observation(prompt)) == text_bytes(prompt) == 6


def test_the_arguments_that_an_agent_gives_as_a_dict_are_taken_as_their_json():
    # A tuple would pass by the escaping of control tokens.
    body = {"messages": [USER, calling({"a": ("<|im_end|>",)})]}
    (call,) = read_request(body).messages[1].tool_calls
    assert call.arguments == {"a": ["<|im_end|>"]}


def test_a_prompts_call_goes_to_an_endpoint_with_its_other_keys():
    result = {"role": "tool", "tool_call_id": 7, "content": "1"}
    asked, _ = _request_messages(parse_observation([calling({"a": 1}), result]), None, None)
    function = {"name": "add", "arguments": '{"a": 1}'}
    assert asked["tool_calls"] == [
        {"id": "7", "type": "function", "function": function, "index": 0}
    ]


def test_sft_data_refuses_a_call_of_another_type():
    reply = calling({})
    reply["tool_calls"][0]["type"] = "custom"
    with pytest.raises(gh.UsageError, match=r"tool_calls\.0\.type: Input should be 'function'"):
        as_json("talk, line 1", {"messages": [USER, reply]})


def test_a_template_reads_a_messages_extra_keys():
    template = tiny.CHATML.replace("m.content", "m.content ~ (m.mood['is'] if m.mood else '')")
    chat = TemplateChat(tiny.tokenizer(template), {tiny.END}, {})
    prompt = TokenHistory(chat, ()).prompt(parse_observation([USER]))
    assert "Add.calm" in chat.codec.decode(prompt.ids)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (calling("{"), "message 1: tool_calls.0.function.arguments: the arguments are not valid"),
        (calling({}) | {"tool_calls": [{}]}, "message 1: tool_calls.0.function: Field required"),
        (USER | {"content": "\ud800"}, "message 1: content: 'utf-8' codec"),
        (calling('{"a": "\\ud800"}'), "message 1: tool_calls.0.function.arguments: the arguments"),
        (USER | {"content": [{"type": "image"}]}, "message 1: content: a picture is a PIL"),
    ],
)
def test_a_malformed_message_costs_its_episode_and_the_error_names_the_field(message, cause):
    episode = gh.play(Once, gh.Task("1", [USER, message], "3"), ["3"])
    assert (episode.stop, episode.reward) == ("error", None)
    assert cause in episode.error
