"""The Responses API, through the real openai client."""

import base64
import functools
import gc
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import wire
from grpohub.endpoint.stored_responses import StoredResponses
from vision import picture, png
from wire import CALL, USER, roles
from wire import RESPONSES_TOOLS as TOOLS

play = functools.partial(wire.play, wire.openai_client)


def ask(client, **fields):
    return client.responses.create(**{"model": "any", "input": "Add.", **fields})


def results(response, output="3"):
    calls = (item for item in response.output if item.type == "function_call")
    return [{"type": "function_call_output", "call_id": c.call_id, "output": output} for c in calls]


def without_reasoning_text(item):
    return {"type": "reasoning", "id": item.id, "summary": []} if item.type == "reasoning" else item


ECHOES = {
    "as-given": lambda response: response.output,
    "references": lambda response: [
        {"type": "item_reference", "id": i.id} for i in response.output
    ],
    "bare-ids": lambda response: [{"id": item.id} for item in response.output],
    "empty-reasoning": lambda response: list(map(without_reasoning_text, response.output)),
    "only-calls": lambda response: response.output[2:],
    "text-last": lambda response: [
        *response.output[2:],
        {"role": "assistant", "content": response.output_text},
    ],
    "previous-response": None,
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
def test_a_tool_loop_is_one_branch_however_the_client_continues_it(echo, stream):
    def respond(client, **fields):
        fields |= {"model": "any", "instructions": "Be brief.", "tools": TOOLS}
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as events:
            return events.get_final_response()

    def program(client, policy):
        items = [USER]
        responses = [respond(client, input="Add.")]
        for _ in range(2):
            last = responses[-1]
            if echo:
                items += [*echo(last), *results(last)]
                responses.append(respond(client, input=items))
            else:
                responses.append(respond(client, input=results(last), previous_response_id=last.id))
        return responses

    thoughtful = f"<think>Hm.</think>So.{CALL}"
    episode, (first, _, last) = play(program, thoughtful + CALL, thoughtful, "It is 3 \u2713")
    reasoning, _, call, _ = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm.", "So.")
    assert (call.name, json.loads(call.arguments)) == ("add", {"numbers": [1, 2]})
    assert (last.status, last.output_text) == ("completed", "It is 3 \u2713")
    (branch,) = episode.conversations
    assert " ".join(roles(branch)) == "system user assistant tool tool assistant tool assistant"
    assert (branch[2]["reasoning_content"], branch[3]["name"]) == ("Hm.", "add")


def test_instructions_are_not_inherited_and_join_a_developers_message():
    def program(client, policy):
        developer = {"role": "developer", "content": "Be kind."}
        first = ask(client, input=[developer, USER], instructions="Be brief.", store=False)
        ask(client, input="More.", previous_response_id=first.id)

    episode, _ = play(program, "A", "B")
    assert [[message["content"] for message in branch] for branch in episode.conversations] == [
        ["Be brief.\n\nBe kind.", "Add.", "A"],
        ["Be kind.", "Add.", "A", "More.", "B"],
    ]


def test_reasoning_in_an_agents_own_history_reaches_the_model():
    reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    history = [USER, reasoning, {"role": "assistant", "content": "3"}, USER]
    episode, _ = play(lambda client, policy: ask(client, input=history), "3")
    assert episode.messages[1] == {"role": "assistant", "content": "3", "reasoning_content": "Hm."}


def test_a_response_is_stored_for_its_own_key_and_freed_with_it():
    def stores():
        gc.collect()
        return [found for found in gc.get_objects() if type(found) is StoredResponses]

    def program(client, policy):
        first = ask(client)
        ask(client, input=[USER, *first.output, USER])
        other = client.with_options(api_key=policy.as_role("other").api_key)
        with pytest.raises(openai.BadRequestError, match="there is no response"):
            ask(other, previous_response_id=first.id)
        (store,) = (store for store in stores() if first.id in store._conversations)
        short, long = (conversation.messages for conversation in store._conversations.values())
        assert long[0] is short[0] and long[1] is short[1]
        return first.id

    _, response_id = play(program, "A", "B")
    assert not any(response_id in store._conversations for store in stores())


def test_pictures_reach_the_model_from_a_user_and_from_a_function():
    files = [png(picture(seed)) for seed in range(2)]
    uris = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files]
    shown, found = ([{"type": "input_image", "image_url": uri, "detail": "auto"}] for uri in uris)

    def program(client, policy):
        first = ask(client, input=[{"role": "user", "content": shown}], tools=TOOLS)
        ask(client, input=results(first, found), tools=TOOLS, previous_response_id=first.id)

    episode, _ = play(program, CALL, "3")
    (branch,) = episode.conversations
    assert [branch[0]["content"], branch[2]["content"]] == [
        [{"type": "image", "image": file}] for file in files
    ]


def validated_stream(client, **fields):
    events = wire.raw_events(ask(client.with_streaming_response, stream=True, **fields))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [adapter.validate_python(event, strict=True) for event in events]


@pytest.mark.parametrize("choice", ["auto", {"type": "function", "name": "add"}])
def test_a_response_and_every_event_are_valid_by_the_sdks_types(choice):
    def program(client, policy):
        fields = {"tools": TOOLS, "tool_choice": choice, "instructions": "Be brief."}
        whole = ask(client.with_raw_response, **fields).http_response.json()
        return Response.model_validate(whole, strict=True), validated_stream(client, **fields)

    _, (whole, events) = play(program, *[f"<think>Hm.</think>So.{CALL}"] * 2)
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    assert {event.type: event.delta for event in events if event.type.endswith("delta")} == {
        "response.reasoning_text.delta": "Hm.",
        "response.output_text.delta": "So.",
        "response.function_call_arguments.delta": '{"numbers": [1, 2]}',
    }
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_a_reply_at_the_token_limit_is_incomplete_and_its_input_can_be_counted(llama):
    def program(client, policy):
        count = client.responses.input_tokens.count(model="any", input="Add.").input_tokens
        return count, validated_stream(client, max_output_tokens=2)[-1]

    _, (count, last) = play(program, model=llama)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert (last.response.usage.input_tokens, last.response.usage.output_tokens) == (count, 2)


def test_a_full_context_has_the_code_that_clients_look_for(llama):
    with pytest.raises(openai.BadRequestError) as refusal:
        overflow = lambda client, policy: ask(client, input="a " * 99, truncation="auto")  # noqa: E731
        play(overflow, model=llama, settings={"rollout.max_context": 60})
    assert refusal.value.code == "context_length_exceeded"


def test_what_coding_agents_send_by_default_is_accepted():
    fields = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "background": False,
        "prompt_cache_key": "session",
        "metadata": {"run": "1"},
        "extra_body": {"client_metadata": {"installation": "1"}, "previous_response_id": None},
    }
    episode, _ = play(lambda client, policy: ask(client, **fields), "3")
    assert episode.messages == [USER, {"role": "assistant", "content": "3"}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: .*web_search.*hosted"),
        ({"tool_choice": {"type": "file_search"}}, "file_search.*hosted"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "sub"}}, "not among `tools`"),
        ({"input": [{"type": "web_search_call", "id": "1"}]}, "input.0: .*web_search_call"),
        ({"input": [{"id": "msg_1"}]}, "there is no item .*msg_1"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}, USER]}, "encrypted"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": []}, "no messages"),
        ({"conversation": "conv_1"}, "send `previous_response_id`"),
        ({"background": True}, "`background`"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_says_so(fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        play(lambda client, policy: ask(client, **fields), "3")
