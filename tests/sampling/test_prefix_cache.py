"""The engines under memory pressure, against a plain forward pass."""

import functools

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from grpohub.policy.device import choose_placement
from grpohub.policy.policy import Policy
from grpohub.policy.source import Source
from grpohub.sampling.local import LocalSampler
from grpohub.sampling.padded_engine import PaddedEngine
from grpohub.sampling.protocol import Request
from grpohub.sampling.simple import SimpleEngine

requests = st.builds(
    Request,
    prompt=st.lists(st.integers(3, 4), min_size=1, max_size=12),
    max_tokens=st.integers(1, 4),
    temperature=st.sampled_from([0.0, 1.0]),
    seed=st.integers(0, 2),
    stop_ids=st.just(frozenset(range(0, 300, 4))),
    final=st.booleans(),
)


@pytest.fixture(scope="module")
def policy_named(folder_of):
    return functools.cache(lambda name: tiny.load_policy(name, folder_of))


def assert_plain(policy, asked, completions):
    for request, completion in zip(asked, completions, strict=True):
        rows = tiny.plain_logprobs(policy, request.prompt + completion.ids)
        expected = rows[len(request.prompt) - 1 :][range(len(completion.ids)), completion.ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@settings(max_examples=30)
@given(
    st.lists(st.lists(requests, min_size=1, max_size=6), min_size=1, max_size=3),
    st.integers(1, 5),
    st.integers(1, 60),
)
def test_any_calls_on_any_cache_give_plain_logprobs_and_leak_no_slot(
    policy_named, calls, max_rows, capacity
):
    policy = policy_named("llama")
    sampler = LocalSampler(policy, max_rows, capacity * policy.network.cache_bytes_per_token)
    for asked in calls:
        assert_plain(policy, asked, sampler.sample(asked))
        cache = sampler.engine.prefix_cache
        assert cache.slots_pinned == 0
        assert cache.slots_touched <= max(capacity, 12 + 4)
    cache.unpin(cache.allocate([1] * cache.capacity))
    assert cache.slots_used == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"num_local_experts": 4, "intermediate_size": 8, "sliding_window": 6}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "intermediate_size": 32}),
        ("bloom", {}),
    ],
)
def test_other_families_without_a_tree_batch_any_lengths_over_several_turns(kind, options, caplog):
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"vocab_size": tiny.vocabulary(), "num_key_value_heads": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, **shape, **options)
    source = Source(
        kind, lambda: (transformers.AutoModelForCausalLM.from_config(config), tiny.tokenizer())
    )
    policy = Policy(source, choose_placement("cpu"), frozen=True)
    with caplog.at_level("INFO", "grpohub"):
        sampler = LocalSampler(policy, max_rows=4)
    assert isinstance(sampler.engine, PaddedEngine), caplog.messages[-1]
    prompts = [list(range(3, 3 + length)) for length in (1, 2, 5, 9, 14, 30)]
    for _ in range(2):
        asked = [Request(ids, 2 + n, 1.0, n, frozenset()) for n, ids in enumerate(prompts)]
        completions = sampler.sample(asked)
        assert_plain(policy, asked, completions)
        prompts = [[*ids, *c.ids, 7, 8] for ids, c in zip(prompts, completions, strict=True)]


def test_a_model_that_ignores_the_padding_mask_gets_batches_of_equal_length(folder_of, caplog):
    def drop_mask(module, arguments, options):
        return arguments, options | {"attention_mask": None}

    policy = tiny.load_policy("qwen3.5", folder_of)
    policy.model.register_forward_pre_hook(drop_mask, with_kwargs=True)
    with caplog.at_level("INFO", "grpohub"):
        sampler = LocalSampler(policy)
    assert isinstance(sampler.engine, SimpleEngine)
    assert "Only prompts of equal length are batched" in caplog.text
    asked = [Request([5] * length, 4, 1.0, 0, frozenset()) for length in (3, 9, 9)]
    assert_plain(policy, asked, sampler.sample(asked))
