"""The sampler's work at real batch sizes and lengths, counted on tiny models."""

import logging
import random
from dataclasses import replace

import pytest
import torch

import counting
import tiny
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.local.sampling.rows import Row
from grpohub.chat.template_chat import TemplateChat
from grpohub.types.messages import Message
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Completion, Request


def random_requests(lengths, max_tokens):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 250), k=length) for length in lengths]
    return [
        Request(ModelInput(ids), max_tokens, 1.0, seed, frozenset())
        for seed, ids in enumerate(prompts)
    ]


def test_a_decode_step_visits_no_cached_tokens_when_the_cache_is_full(folder_of):
    policy = tiny.load_policy("llama", folder_of)
    prompt_tokens = 900
    fitting_rows = 8

    def lines_for(max_tokens):
        capacity = fitting_rows * (prompt_tokens + max_tokens)
        sampler = LocalSampler(policy, 64, capacity * policy.network.cache_bytes_per_token)
        with counting.python_lines() as lines:
            sampler.sample(random_requests([prompt_tokens] * 2 * fitting_rows, max_tokens))
        return lines.count

    # The rows run in two waves, so 10 more tokens for each row are 20 more steps.
    lines_per_step = (lines_for(20) - lines_for(10)) / 20
    assert lines_per_step < fitting_rows * prompt_tokens / 5


def test_a_hybrid_model_decodes_16_prompts_of_different_lengths_in_one_batch(folder_of):
    policy = tiny.load_policy("qwen3.5", folder_of)
    passes = counting.forward_passes(policy)
    sampler = LocalSampler(policy)
    passes.clear()
    sampler.sample(random_requests(range(20, 36), max_tokens=12))
    assert [tokens for _, tokens in passes[1:]] == [16] * 11


@pytest.mark.parametrize("rewritten", [False, True], ids=["appended", "thinking-dropped"])
def test_a_hybrid_model_does_not_compute_its_history_again_in_a_later_turn(rewritten, folder_of):
    policy = tiny.load_policy("qwen3.5", folder_of)
    passes = counting.forward_passes(policy)
    sampler = LocalSampler(policy)
    first_turn = random_requests([200, 230, 260, 290], max_tokens=6)
    second_turn = []
    for request, completion in zip(first_turn, sampler.sample(first_turn), strict=True):
        # Such a template also takes back the `<think>` and the newline that ended the prompt.
        history = request.prompt.ids[:-2] if rewritten else request.prompt.ids + completion.ids
        second_turn.append(replace(request, prompt=ModelInput(history + [7] * 10), max_tokens=1))
    passes.clear()
    completions = sampler.sample(second_turn)
    assert sum(rows * tokens for rows, tokens in passes) == 4 * (16 if rewritten else 11)
    for request, completion in zip(second_turn, completions, strict=True):
        plain = tiny.plain_logprobs(policy, request.prompt.ids + completion.ids)[-1, completion.ids]
        assert completion.logprobs == pytest.approx(plain.tolist(), abs=1e-3)


def test_rows_whose_history_is_cached_run_before_others_can_evict_it(folder_of):
    policy = tiny.load_policy("llama", folder_of)
    sampler = LocalSampler(policy, 4, 1700 * policy.network.cache_bytes_per_token)
    first_turn = random_requests([100] * 20, max_tokens=2)
    pairs = zip(first_turn, sampler.sample(first_turn), strict=True)
    second_turn = [replace(r, prompt=r.prompt.extended([*c.ids, 7])) for r, c in pairs]
    before = sampler.engine.tokens_computed
    sampler.sample(second_turn)
    # The cache holds 16 of the 20 histories.
    assert sampler.engine.tokens_computed - before < 6 * 100


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_the_log_says_once_that_the_cache_holds_rows_back(name, folder_of, caplog):
    policy = tiny.load_policy(name, folder_of)
    requests = random_requests([30] * 16, max_tokens=2)
    with caplog.at_level(logging.INFO, "grpohub"):
        LocalSampler(policy, max_rows=4).sample(requests)
        assert "admits only" not in caplog.text
        starved = LocalSampler(policy, cache_bytes=1)
        starved.sample(requests)
        starved.sample(requests)
    assert caplog.text.count("The KV cache admits only 1 of 16 sequences at once") == 1


def test_a_hybrid_model_computes_a_shared_system_prompt_twice_however_rows_arrive(folder_of):
    sampler = LocalSampler(tiny.load_policy("qwen3.5", folder_of))
    system = random_requests([500], 1)[0].prompt.ids
    for n in range(10):
        sampler.sample([Request(ModelInput([*system, *[3 + n] * 20]), 1, 1.0, 0, frozenset())])
    # The second prompt shows where the first is left, and saves the state there.
    assert sampler.engine.tokens_computed == 2 * 500 + 10 * 20


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_limit_of_8192_tokens_does_not_shrink_the_batch_of_short_replies(name, folder_of):
    policy = tiny.load_policy(name, folder_of)
    passes = counting.forward_passes(policy)
    sampler = LocalSampler(policy, 64, 10_000 * policy.network.cache_bytes_per_token)
    stops = frozenset(range(0, 300, 10))
    asked = [replace(r, stop_ids=stops) for r in random_requests([10] * 64, max_tokens=8192)]
    passes.clear()
    completions = sampler.sample(asked)
    assert len(passes) == max(len(completion.ids) for completion in completions)


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_preempted_rows_sample_the_same_tokens_and_few_are_computed_again(name, folder_of):
    policy = tiny.load_policy(name, folder_of)
    asked = random_requests([20] * 12, max_tokens=200)
    roomy = LocalSampler(policy)
    tight = LocalSampler(policy, 64, 900 * policy.network.cache_bytes_per_token)
    for found, expected in zip(tight.sample(asked), roomy.sample(asked), strict=True):
        assert found.ids == expected.ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert 1 < tight.engine.tokens_computed / roomy.engine.tokens_computed < 1.6


@pytest.fixture
def large_states(tmp_path):
    """A hybrid whose state is as large as the keys and values of 522 tokens, as real ones are."""
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 60}
    return tiny.load_policy("qwen3.5", lambda name: tiny.save_model(name, tmp_path, **sizes))


# An episode needs one state, and a second one before its prompt's end if thinking is dropped.
@pytest.mark.parametrize(("rewritten", "slots"), [(False, 6500), (True, 23_000)])
def test_episodes_keep_their_states_in_a_small_cache(rewritten, slots, large_states):
    sampler = LocalSampler(large_states, 64, slots * large_states.network.cache_bytes_per_token)
    engine = sampler.engine
    turns = {Row(request): 1 for request in random_requests([100] * 16, max_tokens=12)}
    with torch.inference_mode():
        engine.add(list(turns))
        while turns:
            for row in engine.step():
                if (turn := turns.pop(row)) < 6:
                    history = row.request.prompt.ids[:-2] if rewritten else row.input.ids
                    next_row = Row(
                        replace(row.request, prompt=ModelInput(history + [7] * 20), final=turn == 5)
                    )
                    turns[next_row] = turn + 1
                    engine.add([next_row])
    without_pressure = 16 * (100 + 11 + 5 * ((26 if rewritten else 21) + 11))
    assert 0.99 < engine.tokens_computed / without_pressure < 1.5


def test_long_prompts_do_not_leave_a_hybrid_without_room_for_short_ones(large_states):
    passes = counting.forward_passes(large_states)
    sampler = LocalSampler(large_states, 64, 9000 * large_states.network.cache_bytes_per_token)
    sampler.sample(random_requests([2400] * 3, max_tokens=2))
    passes.clear()
    sampler.sample(random_requests([10] * 14, max_tokens=10))
    assert len(passes) == 10


@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_a_thinking_reply_of_1000_tokens_takes_few_tokenizer_calls(tags_are_tokens, monkeypatch):
    tokenizer = tiny.tokenizer(markup=["<think>", "</think>"] if tags_are_tokens else [])
    transcript = TemplateChat(tokenizer, {tiny.END}, {}).open()
    transcript.prompt([Message.of("user", "hello")])
    ids = tokenizer.encode(f"<think>\n{'xz' * 450}\n</think>\n\n{'q' * 100}")
    decode = tokenizer.decode
    calls = []
    monkeypatch.setattr(tokenizer, "decode", lambda *a, **k: calls.append(1) or decode(*a, **k))
    reply = transcript.reply(Completion([*ids, tiny.END], [0.0] * (len(ids) + 1), cut_off=False))
    assert (reply.reasoning, reply.text) == ("xz" * 450, "q" * 100)
    assert len(calls) < 50
