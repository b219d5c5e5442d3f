"""The engines under memory pressure, against a plain forward pass."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from grpohub.backends.local.sampling import cache_budget, prefill, running_rows
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.local.sampling.simple import SimpleEngine
from grpohub.model.device import choose_placement
from grpohub.model.trainable import TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.sampling import Request

requests = st.builds(
    Request,
    prompt=st.lists(st.integers(3, 4), min_size=1, max_size=12).map(ModelInput),
    max_tokens=st.integers(1, 6),
    temperature=st.sampled_from([0.0, 1.0]),
    seed=st.integers(0, 2),
    stop_ids=st.just(frozenset(range(0, 300, 8))),
    final=st.booleans(),
)


@pytest.fixture(scope="module")
def policy_named(folder_of):
    return functools.cache(lambda name: tiny.load_policy(name, folder_of))


def assert_plain(policy, asked, completions):
    for request, completion in zip(asked, completions, strict=True):
        rows = tiny.plain_logprobs(policy, request.prompt.ids + completion.ids)
        expected = rows[len(request.prompt) - 1 :][range(len(completion.ids)), completion.ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def bytes_held(engine):
    cache = engine.cache
    states = (*cache.saved_states.values(), *engine._table.states.values())
    keys_and_values = (tensor for layer in cache.kv.layers for tensor in layer)
    return sum(tensor.nbytes for tensor in (*states, *keys_and_values))


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@settings(max_examples=40)
@given(
    calls=st.lists(st.lists(requests, min_size=1, max_size=6), min_size=1, max_size=3),
    max_rows=st.integers(1, 5),
    slots=st.integers(1, 50),
    states=st.integers(1, 8),
    prefill_tokens=st.sampled_from([2, 5, 100]),
)
@pytest.mark.long
def test_any_calls_on_any_cache_give_plain_logprobs_within_the_budget_and_leak_no_slot(
    name, policy_named, calls, max_rows, slots, states, prefill_tokens
):
    policy = policy_named(name)
    slot_bytes = policy.network.cache_bytes_per_token
    budget = slots * slot_bytes + states * 4 * policy.network.state_size
    sampler = LocalSampler(policy, max_rows, budget)
    engine = sampler.engine
    cache = engine.cache
    step = engine.step
    longest = 0

    def checked_step():
        finished = step()
        assert bytes_held(engine) <= max(budget, (longest + cache.slots_per_state) * slot_bytes)
        return finished

    # At these lengths, rows are preempted and states are saved only with smaller margins.
    with (
        mock.patch.object(engine, "step", checked_step),
        mock.patch.object(cache_budget, "PREFILL_TOKENS", prefill_tokens),
        mock.patch.object(running_rows, "MIN_HEADROOM", 1),
        mock.patch.object(prefill, "GENERATION_PROMPT_TOKENS", 2),
    ):
        next_turns = []
        for new in calls:
            asked = [*new, *next_turns[:3]]
            longest = max(longest, *(len(r.prompt) + r.max_tokens for r in asked))
            completions = sampler.sample(asked)
            assert_plain(policy, asked, completions)
            assert cache.prefixes.slots_pinned == 0
            pairs = zip(asked, completions, strict=True)
            next_turns = [replace(r, prompt=r.prompt.extended([*c.ids, 3])) for r, c in pairs]
    while cache.prefixes.evict():
        pass
    assert (cache.prefixes.slots_used, len(cache.saved_states)) == (0, 0)


def assert_any_lengths_over_two_turns(policy, sampler):
    prompts = [list(range(3, 3 + length)) for length in (1, 2, 5, 9, 14, 30)]
    for _ in range(2):
        asked = [
            Request(ModelInput(ids), 2 + n, 1.0, n, frozenset()) for n, ids in enumerate(prompts)
        ]
        completions = sampler.sample(asked)
        assert_plain(policy, asked, completions)
        prompts = [[*ids, *c.ids, 7, 8] for ids, c in zip(prompts, completions, strict=True)]


@pytest.mark.parametrize("name", ["qwen3-next", "lfm2"])
def test_other_hybrids_use_the_paged_cache(name, policy_named):
    sampler = LocalSampler(policy_named(name), max_rows=4)
    assert "prefix caching" in sampler.engine.fast_paths
    assert_any_lengths_over_two_turns(policy_named(name), sampler)


@pytest.mark.parametrize("kind", ["mamba", "bloom"])
def test_a_model_without_a_tree_gets_batches_of_equal_length(kind, caplog):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=tiny.vocabulary(), **shape)
    source = Source(
        kind, lambda: (transformers.AutoModelForCausalLM.from_config(config), tiny.tokenizer())
    )
    policy = TrainableModel(source, choose_placement("cpu"), frozen=True)
    with caplog.at_level("INFO", "grpohub"):
        sampler = LocalSampler(policy, max_rows=4)
    assert isinstance(sampler.engine, SimpleEngine)
    assert "Sampling batches only prompts of equal length" in caplog.text
    assert_any_lengths_over_two_turns(policy, sampler)
