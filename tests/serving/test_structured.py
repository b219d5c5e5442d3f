"""Structured output against a real vLLM server."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import grpohub as gh
import tiny
from grpohub.backends.local.build import frozen_logprobs
from grpohub.backends.vllm.build import start_vllm_sampler
from grpohub.chat.grammars.compiler import GrammarCompiler
from grpohub.chat.template_chat import TemplateChat
from grpohub.config.schema import Settings
from grpohub.types.model_input import ModelInput
from grpohub.types.reply_format import ReplyFormat
from grpohub.types.sampling import Request
from grpohub.types.tokens import Sample, with_turn
from grpohub.types.tool_calls import read_calls
from letters import Letters
from reviews import Parser, Review, grammar_of

pytestmark = pytest.mark.vllm

SMALL = {"batch.prompts": 2, "batch.group_size": 4, "sampling.max_tokens": 100}
SCHEMA = Review.model_json_schema()
TOOLS = [{"type": "function", "function": {"name": "rate", "parameters": SCHEMA}}]


def test_parsed_replies_are_valid_and_on_policy(train, monkeypatch):
    # The server's context has no room for a second turn.
    monkeypatch.setattr(Parser, "turns", 1)
    Parser.parsed.clear()
    result = train(Parser, steps=2, settings=SMALL | {"sampling.temperature": 0.8})
    assert [type(review) for review in Parser.parsed] == [Review] * 16
    assert all(row["staleness/kl"] < 1e-6 and row["grad_norm"] for row in result.metrics[-2:])


@pytest.mark.parametrize("end", [tiny.END, tiny.END_OF_TEXT], ids=["eos", "another-stop-token"])
@pytest.mark.parametrize("requires_call", [True, False])
def test_the_server_samples_calls_under_the_trainers_masks(requires_call, end, server):
    policy = tiny.load_policy(server.model, Path)
    chat = TemplateChat(policy.tokenizer, {end}, {})
    prompt = ModelInput([5, 6, 7])
    choices = ReplyFormat(None, requires_call, None, frozenset({"rate"}), parallel_tool_calls=False)
    grammar = GrammarCompiler(chat).compile(choices, TOOLS, prompt)
    requests = [Request(prompt, 150, 1.0, n, chat.stop_ids, grammar=grammar) for n in range(8)]
    settings = Settings.model_validate({"sampling": {"url": server.url}})
    with closing(start_vllm_sampler(policy, [settings], frozen_logprobs(policy))) as sampler:
        completions = [future.result() for future in sampler.submit(requests)]
    samples = [Sample(with_turn([], prompt, c.ids, c.logprobs, c.masks), 0.0) for c in completions]
    (of_trainer,) = frozen_logprobs(policy)([samples], None)
    for completion, sample, logprobs in zip(completions, samples, of_trainer, strict=True):
        np.testing.assert_allclose(sample.logprobs, logprobs, atol=1e-4)
        if requires_call:
            (call,) = read_calls(policy.tokenizer.decode(completion.ids[:-1]))
            Review.model_validate(call.arguments)


def test_a_grammar_that_llguidance_gives_up_on_ends_its_reply_with_the_cause(server):
    policy = tiny.load_policy(server.model, Path)
    grammar = grammar_of({"type": "object", "properties": {f"{n}": {} for n in range(2100)}})
    request = Request(ModelInput([5, 6, 7]), 20, 1.0, 0, frozenset({tiny.END}), grammar=grammar)
    settings = Settings.model_validate({"sampling": {"url": server.url}})
    with closing(start_vllm_sampler(policy, [settings], frozen_logprobs(policy))) as sampler:
        assert sampler.submit([request])[0].result().grammar_error


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"backend": "auto"}, "is auto, not guidance"), ({"reasoning_parser": "qwen3"}, "reasoning")],
)
def test_a_server_with_other_masks_is_refused_only_when_a_schema_comes(change, cause, train, relay):
    def other_backend(route, body):
        if not route.startswith("/server_info"):
            return None
        info = front.ask(route)
        info["vllm_config"]["structured_outputs_config"] |= change
        return 200, "application/json", json.dumps(info).encode()

    front = relay(other_backend)
    settings = SMALL | {"sampling.url": front.url, "sampling.max_tokens": 2}
    train(Letters, steps=1, settings=settings)
    with pytest.raises(gh.UsageError, match=rf"(?s){cause}.*-config\.backend guidance"):
        train(Parser, steps=1, settings=settings)
