"""The Messages API, through the real anthropic client."""

import base64
import functools
import itertools

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from anthropic.types.beta import BetaRawMessageStreamEvent

import grpohub as gh
import wire
from grpohub.endpoint import server
from vision import picture, png
from wire import ANTHROPIC_TOOLS as TOOLS
from wire import CALL, USER, roles

play = functools.partial(wire.play, wire.anthropic_client)

REQUEST = {"model": "any", "max_tokens": 100, "messages": [USER]}
THINKING = {"type": "adaptive"}


def ask(client, **fields):
    return client.messages.create(**REQUEST | fields)


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


def image(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def with_results(reply, *after, **fields):
    uses = (block for block in reply.content if block.type == "tool_use")
    results = [{"type": "tool_result", "tool_use_id": use.id, **fields} for use in uses]
    return [reply.to_param(), {"role": "user", "content": [*results, *after]}]


def texts(episode):
    return [[message["content"] for message in branch] for branch in episode.conversations]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_beta", [False, True])
def test_a_tool_loop_is_one_branch_streamed_or_not(is_beta, stream):
    def reply_to(client, messages):
        api = client.beta.messages if is_beta else client.messages
        fields = REQUEST | {"messages": messages, "tools": TOOLS, "thinking": THINKING}
        if not stream:
            return api.create(**fields, system="Be brief.")
        with api.stream(**fields, system="Be brief.") as events:
            return events.get_final_message()

    def program(client, policy):
        first = reply_to(client, [USER])
        return first, reply_to(client, [USER, *with_results(first, text("Go on."), content="3")])

    episode, (first, second) = play(program, f"<think>Hm.</think>So.{CALL}{CALL}", "3 \u2713")
    thinking, said, use, _ = first.content
    assert (thinking.thinking, said.text, first.stop_reason) == ("Hm.", "So.", "tool_use")
    assert (use.name, use.input) == ("add", {"numbers": [1, 2]})
    assert (second.content[0].text, second.stop_reason) == ("3 \u2713", "end_turn")
    (branch,) = episode.conversations
    assert " ".join(roles(branch)) == "system user assistant tool tool user assistant"
    assert (branch[3]["name"], branch[3]["content"], branch[5]["content"]) == ("add", "3", "Go on.")


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runners_thread_keeps_its_system_prompt_and_tools(stream):
    @anthropic.beta_tool
    def add(numbers: list[int]) -> str:
        """Add numbers."""
        return str(sum(numbers))

    def program(client, policy):
        fields = REQUEST | {"system": "Be brief.", "tools": [add], "stream": stream}
        return client.beta.messages.tool_runner(**fields).until_done()

    episode, _ = play(program, CALL, CALL, "Done.")
    assert texts(episode) == [["Be brief.", "Add.", "", "3", "", "3", "Done."]]


def test_thinking_that_was_not_asked_for_stays_in_the_branch_but_not_in_the_content():
    def program(client, policy):
        first = ask(client)
        ask(client, messages=[USER, first.to_param(), USER])
        return first

    episode, first = play(program, "<think>Hm.</think>A", "B")
    assert [block.text for block in first.content] == ["A"]
    (branch,) = episode.conversations
    assert branch[1]["reasoning_content"] == "Hm."


def test_requests_like_claude_codes_are_one_branch():
    cached = {"cache_control": {"type": "ephemeral"}}
    nonces = itertools.count()

    def reply_to(client, messages):
        header = text(f"x-anthropic-billing-header: cc_entrypoint=cli; cch={next(nonces)};")
        return ask(
            client.beta,
            messages=messages,
            system=[header, text("Be brief.", **cached), text("Be kind.")],
            tools=[tool | cached for tool in TOOLS],
            thinking={"type": "enabled", "budget_tokens": 31_999},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "1"},
            betas=["context-management-2025-06-27"],
            extra_body={"temperature": 1, **cached},
        )

    def program(client, policy):
        first = reply_to(client, [{"role": "user", "content": [text("Add.", **cached)]}])
        reply_to(client, [USER, *with_results(first, content=[text("3")], **cached)])

    assert texts(play(program, CALL, "3")[0]) == [["Be brief.\nBe kind.", "Add.", "", "3", "3"]]


@pytest.mark.parametrize(
    "echo",
    [["It is 3."], [[text("It is"), text(" 3.")]], ["It is", " 3."]],
    ids=["whole", "two-blocks", "two-messages"],
)
def test_a_prefilled_reply_continues_its_branch_however_it_is_sent_back(echo):
    def program(client, policy):
        first = ask(client, messages=[USER, {"role": "assistant", "content": "It is"}])
        messages = [USER, *({"role": "assistant", "content": part} for part in echo), USER]
        second = ask(client, messages=messages)
        ask(client, messages=[*messages, second.to_param(), USER])
        return first.content[0].text

    episode, continuation = play(program, "It is 3.", "B", "C")
    assert (continuation, texts(episode)) == (
        " 3.",
        [["Add.", "It is 3.", "Add.", "B", "Add.", "C"]],
    )


@pytest.mark.parametrize(
    ("content", "shown"),
    [("no file", "Error: no file"), ("Error: no file", "Error: no file"), ([], "Error:")],
)
def test_the_model_is_told_that_a_result_is_an_error(content, shown):
    def program(client, policy):
        answered = with_results(ask(client, tools=TOOLS), content=content, is_error=True)
        ask(client, messages=[USER, *answered], tools=TOOLS)

    assert play(program, CALL, "3")[0].messages[2]["content"] == shown


def test_pictures_reach_the_model_and_have_their_own_share_of_a_requests_size(monkeypatch):
    monkeypatch.setattr(server, "MAX_BODY_TEXT_BYTES", 2000)
    files = [png(picture(seed)) for seed in range(2)]
    assert min(map(len, files)) > 2000

    def program(client, policy):
        shown = {"role": "user", "content": [image(files[0])]}
        first = ask(client, messages=[shown], tools=TOOLS)
        ask(client, messages=[shown, *with_results(first, content=[image(files[1])])], tools=TOOLS)
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*2,000 bytes"):
            ask(client, messages=[shown], system="a" * 2000)

    (branch,) = texts(play(program, CALL, "3")[0])
    assert branch[::2] == [[{"type": "image", "image": file}] for file in files]


@pytest.mark.parametrize("event_type", [RawMessageStreamEvent, BetaRawMessageStreamEvent])
def test_a_message_and_every_event_are_valid_by_the_sdks_types(event_type):
    def program(client, policy):
        fields = {"tools": TOOLS, "thinking": THINKING}
        with ask(client.with_streaming_response, **fields) as response:
            Message.model_validate(response.json(), strict=True)
        return wire.raw_events(ask(client.with_streaming_response, stream=True, **fields))

    _, events = play(program, *[f"<think>Hm.</think>So.{CALL}"] * 2)
    adapter = pydantic.TypeAdapter(event_type)
    events = [adapter.validate_python(event, strict=True) for event in events]
    deltas = [event.delta.type for event in events if event.type == "content_block_delta"]
    assert deltas == ["thinking_delta", "signature_delta", "text_delta", "input_json_delta"]


def test_a_sampled_reply_names_the_stop_sequence_or_the_limit_that_ended_it(llama):
    def first_reply(**fields):
        greedy = {"eval.temperature": 0, "sampling.max_tokens": 20}
        return play(lambda client, policy: ask(client, **fields), model=llama, settings=greedy)[1]

    whole = first_reply()
    assert (whole.stop_reason, whole.usage.output_tokens) == ("max_tokens", 20)
    stop = [c for c in whole.content[0].text if c.isascii()][-1]
    cut = first_reply(stop_sequences=["never", stop])
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", stop)
    assert cut.content[0].text == whole.content[0].text.partition(stop)[0]


def test_count_tokens_gives_the_prompts_length_and_costs_no_turn_and_no_branch(llama):
    def program(client, policy):
        messages = [USER]
        pairs = []
        for _ in range(3):
            fields = {"model": "any", "messages": messages, "system": "Be brief.", "tools": TOOLS}
            count = client.messages.count_tokens(**fields).input_tokens
            reply = ask(client, **fields)
            pairs.append((count, reply.usage.input_tokens))
            messages += [reply.to_param(), USER]
        return pairs

    settings = {"chat.system": "Hello.", "eval.temperature": 1}
    episode, pairs = play(program, model=llama, settings=settings, max_turns=3)
    assert all(count == used > 0 for count, used in pairs)
    assert (episode.stop, len(episode.conversations)) == ("terminated", 1)


def test_without_a_tokenizer_the_count_is_an_estimate():
    long = {"role": "user", "content": "a" * 396}

    def program(client, policy):
        count = client.messages.count_tokens(model="any", messages=[long])
        return count.input_tokens, ask(client, messages=[long]).usage.input_tokens

    assert play(program, "3")[1] == (100, 100)


def test_a_full_context_is_worded_as_clients_expect_and_can_still_be_counted(llama):
    def program(client, policy):
        long = [{"role": "user", "content": "a " * 99}]
        assert client.messages.count_tokens(model="any", messages=long).input_tokens > 60
        ask(client, messages=long)

    with pytest.raises(anthropic.BadRequestError) as refusal:
        play(program, model=llama, settings={"rollout.max_context": 60})
    error = ErrorResponse.model_validate(refusal.value.body, strict=True).error
    assert error.type == "invalid_request_error"
    assert error.message.startswith("prompt is too long")


def test_models_keys_and_unknown_paths_are_answered_in_anthropics_shape():
    def error_type(kind, call):
        with pytest.raises(kind) as refusal:
            call()
        return ErrorResponse.model_validate(refusal.value.body, strict=True).error.type

    def program(client, policy):
        assert [model.id for model in client.models.list()] == [policy.model]
        with client.models.with_streaming_response.retrieve("any") as response:
            assert ModelInfo.model_validate_json(response.read(), strict=True).id == policy.model
        wrong = client.with_options(api_key="wrong")
        ask(wrong.with_options(auth_token=policy.api_key))
        ask(client.with_options(base_url=policy.base_url))
        return (
            error_type(anthropic.AuthenticationError, wrong.models.list),
            error_type(anthropic.NotFoundError, client.messages.batches.list),
        )

    assert play(program, "A", "B")[1] == ("authentication_error", "not_found_error")


def asking(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "web_search_2025.*hosted"),
        ({"mcp_servers": [{"type": "url", "name": "a", "url": "a"}]}, "`mcp_servers`.*hosted"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "sub"}}, "not among `tools`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "shorten its own"),
        ({"thread": {"type": "continue", "previous_message_id": "1"}}, "there is no response"),
        ({"thread": {"type": "continue"}, "system": "Hi."}, "keeps its `system`"),
        ({"messages": []}, "no messages"),
        ({"output_config": {"task_budget": {"total": 9}}}, "`task_budget`"),
        (asking({"type": "document", "source": {}}), "messages.0.*document"),
        (asking({"type": "image", "source": {"type": "url", "url": "a.png"}}), "no URL is fetched"),
        (asking(image(b"text")), "the file is damaged"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_and_is_not_the_models_failure(fields, cause):
    class Agent(gh.AgentEnv):
        rewards = {"exact-match": 1.0}

        def run(self, policy):
            client = wire.anthropic_client(policy)
            ask(client)
            with pytest.raises(anthropic.BadRequestError, match=cause):
                ask(client.beta, **fields)
            raise RuntimeError("as expected")

    episode = gh.play(Agent, wire.TASK, ["3"])
    assert episode.reward is None and "as expected" in episode.error
