"""Agents' conversations as the tokens of real chat templates, with scripted sampling."""

import itertools

import pytest

import templates
import tiny
import wire
from grpohub.chat.token_history import TokenHistory
from grpohub.rollout.policies import RequestBatcher
from grpohub.types.messages import Message, ToolCallPart
from grpohub.types.sampling import Completion
from wire import CALL, USER

THOUGHT = "Let me think about it."


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_6", "deepseek_r1_distill", "gemma3"])
def test_a_template_shows_every_message_in_whatever_order_the_roles_come(name):
    roles = ["system", "system", "user", "user", "assistant", "tool", "user", "system", "user"]
    messages = [Message.of(role, f"text {index}.") for index, role in enumerate(roles)]
    messages[4] = Message.of("assistant", "text 4.", "", [ToolCallPart("1", "add", {})])
    chat = templates.chat_of(name)
    prompt = chat.codec.decode(TokenHistory(chat, wire.CHAT_TOOLS).prompt(messages).ids)
    places = [prompt.index(message.text) for message in messages]
    assert places == sorted(places)


@pytest.fixture
def thinker(tmp_path, monkeypatch):
    """The folder of a model that always thinks and calls a tool, and the ids of its turns."""
    tokenizer = templates.tokenizer_of("qwen3")
    tiny.save_model("qwen3", tmp_path, vocab_size=len(tokenizer), max_position_embeddings=4096)
    tokenizer.save_pretrained(tmp_path)
    ids = tokenizer.encode(f"<think>\n{THOUGHT}\n</think>\n\n{CALL}<|im_end|>")
    turns = []

    async def sample(self, request):
        turns.append((list(request.prompt.ids), ids))
        return Completion(ids, [0.0] * len(ids), cut_off=False)

    monkeypatch.setattr(RequestBatcher, "sample", sample)
    return tmp_path, turns


def responses_loop(client, echoes_thinking):
    fields = {"model": "any", "tools": wire.RESPONSES_TOOLS, "input": [USER]}
    while True:
        count = client.responses.input_tokens.count(**fields).input_tokens
        response = client.responses.create(**fields)
        details = response.usage.output_tokens_details
        assert details.reasoning_tokens == len(tiny.tokenizer().encode(THOUGHT))
        yield count, response.usage.input_tokens
        thinking, call = response.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
        fields["input"] += [thinking, call, result] if echoes_thinking else [call, result]


def messages_loop(client, echoes_thinking):
    fields = {"model": "any", "tools": wire.ANTHROPIC_TOOLS, "messages": [USER]}
    while True:
        count = client.messages.count_tokens(**fields).input_tokens
        reply = client.messages.create(**fields, max_tokens=999, thinking={"type": "adaptive"})
        yield count, reply.usage.input_tokens
        thinking, use = reply.content
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "3"}
        fields["messages"] += [
            {"role": "assistant", "content": [thinking, use] if echoes_thinking else [use]},
            {"role": "user", "content": [result]},
        ]


@pytest.mark.parametrize("echoes_thinking", [False, True])
@pytest.mark.parametrize(
    ("connect", "loop"),
    [(wire.openai_client, responses_loop), (wire.anthropic_client, messages_loop)],
)
def test_a_thinking_models_tool_loop_extends_its_tokens_and_is_counted_exactly(
    thinker, connect, loop, echoes_thinking
):
    def program(client, policy):
        counts = loop(client, echoes_thinking)
        return [next(counts) for _ in range(3)]

    folder, turns = thinker
    _, counts = wire.play(connect, program, model=folder, settings={"rollout.max_context": 4096})
    assert counts == [(len(prompt), len(prompt)) for prompt, _ in turns]
    for (prompt, reply), (later, _) in itertools.pairwise(turns):
        assert later[: len(prompt + reply)] == prompt + reply
