import contextlib
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import grpohub as gh
import tiny
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.sampling import cache_budget
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.local.sampling.rows import sample_tokens
from grpohub.types.model_input import ModelInput
from grpohub.types.sampling import Request
from grpohub.types.tokens import Sample, with_turn

STOPS = frozenset(range(0, 300, 9))


def requests(temperature=1.0, lengths=(9, 14, 9), max_tokens=8, stop_ids=STOPS):
    rng = random.Random(1)
    prompts = [[5, 6, 7] + [rng.randrange(3, 250) for _ in range(n - 3)] for n in lengths]
    return [
        Request(ModelInput(prompt), max_tokens, temperature, 10 * group + member, stop_ids)
        for group, prompt in enumerate(prompts)
        for member in range(4)
    ]


def sample_next_tokens(temperature, logits):
    """One token for each row of the logits, from the seeds 0, 1, 2 and so on."""
    uniforms = 1 - np.array([np.random.default_rng(seed).random() for seed in range(len(logits))])
    tokens, _ = sample_tokens(logits, np.full(len(logits), temperature), uniforms)
    return torch.from_numpy(tokens)


def plain(policy, request, completion):
    rows = tiny.plain_logprobs(policy, request.prompt.ids + completion.ids, request.temperature)
    return rows[len(request.prompt) - 1 :][range(len(completion.ids)), completion.ids].tolist()


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("temperature", [0.7, 1.0])
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", tiny.MODELS)
def test_logprobs_equal_the_trainers_over_several_turns(name, rank, temperature, device, folder_of):
    policy = tiny.load_policy(name, folder_of, rank, device)
    sampler = LocalSampler(policy, max_rows=5)
    turn = requests(temperature)
    episodes = [[] for _ in turn]
    for number in range(3):
        for index, (request, done) in enumerate(zip(turn, sampler.sample(turn), strict=True)):
            assert done.logprobs == pytest.approx(plain(policy, request, done), abs=1e-3)
            episodes[index] = with_turn(episodes[index], request.prompt, done.ids, done.logprobs)
            prompt = request.prompt.ids + done.ids + [20 + number] * (1 + index % 3)
            turn[index] = replace(request, prompt=ModelInput(prompt), seed=request.seed + 100)
    samples = [Sample(branches, 1.0) for branches in episodes]
    (learned,) = LogprobRunner(policy.network, temperature, 10_000).logprobs([samples])
    for row, sample in zip(learned, samples, strict=True):
        assert row == pytest.approx(sample.logprobs, abs=1e-3)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("name", tiny.MODELS)
def test_greedy_output_equals_generate(name, device, folder_of):
    policy = tiny.load_policy(name, folder_of, device=device)
    asked = requests(temperature=0.0, lengths=(9, 14, 4, 30), max_tokens=16)[::2]
    completions = LocalSampler(policy).sample(asked)
    model = policy.network.model
    if name == "no-cache":
        model.__class__ = tiny.RecurrentWithGenerate
        model.generation_config = transformers.GenerationConfig(use_cache=False)
    for request, completion in zip(asked, completions, strict=True):
        ids = torch.tensor([request.prompt.ids], device=device)
        options = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": sorted(STOPS)}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert completion.ids == output[0, len(request.prompt) :].tolist()
        assert completion.cut_off == (completion.ids[-1] not in STOPS)


def test_tokens_are_sampled_in_proportion_and_never_without_mass():
    logits = torch.tensor([-torch.inf, 0.0, 1.0, -torch.inf, 2.0, -torch.inf])
    shares = sample_next_tokens(0.7, logits.expand(20_000, -1)).bincount(minlength=6) / 20_000
    assert shares.tolist() == pytest.approx((logits / 0.7).softmax(0).tolist(), abs=0.01)
    assert shares[[0, 3, 5]].sum() == 0


def test_logits_that_are_not_finite_stop_the_run():
    with pytest.raises(gh.RunError, match="not finite"):
        sample_next_tokens(1.0, torch.tensor([[0.0, torch.nan]]))


@pytest.mark.parametrize("name", ["gemma2", "qwen3.5"])
@pytest.mark.parametrize(("rows", "tokens", "prefill"), [(1, 999, 999), (64, 70, 999), (3, 1, 4)])
def test_limits_on_rows_cache_and_prefill_change_no_sample(
    name, rows, tokens, prefill, folder_of, monkeypatch
):
    policy = tiny.load_policy(name, folder_of)
    asked = requests(lengths=(9, 40, 9, 25))
    expected = LocalSampler(policy).sample(asked)
    monkeypatch.setattr(cache_budget, "PREFILL_TOKENS", prefill)
    sampler = LocalSampler(policy, rows, tokens * policy.network.cache_bytes_per_token)
    for _ in range(2):
        for found, wanted in zip(sampler.sample(asked), expected, strict=True):
            assert found.ids == wanted.ids
            assert found.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_final_turns_free_their_cache_for_waiting_rows_and_change_no_sample(folder_of):
    policy = tiny.load_policy("llama", folder_of)
    asked = requests(lengths=[9] * 20)
    keeping, freeing = (LocalSampler(policy, max_rows=6) for _ in range(2))
    expected = keeping.sample(asked)
    found = freeing.sample([replace(request, final=True) for request in asked])
    for completion, wanted in zip(found, expected, strict=True):
        assert completion.ids == wanted.ids
        assert completion.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
    used = [sampler.engine.cache.prefixes.slots_touched for sampler in (keeping, freeing)]
    assert used[1] < used[0] / 4


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "gpt-oss"])
def test_each_distinct_prefix_is_computed_once_across_turns(name, folder_of):
    sampler = LocalSampler(tiny.load_policy(name, folder_of))
    turn = requests(temperature=0.3)
    for _ in range(3):
        whole = [r.prompt.ids + c.ids for r, c in zip(turn, sampler.sample(turn), strict=True)]
        turn = [
            replace(r, prompt=ModelInput([*ids, 8, 8])) for r, ids in zip(turn, whole, strict=True)
        ]
    prefixes = {tuple(ids[:n]) for ids in whole for n in range(1, len(ids))}
    assert sampler.engine.tokens_computed == len(prefixes)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", ["llama", "moe", "qwen3.5", "no-cache"])
def test_its_weights_change_at_a_weight_sync_and_only_then(name, rank, folder_of):
    policy = tiny.load_policy(name, folder_of, rank)
    asked = requests()[:1]
    sampler = LocalSampler(policy)
    (before,) = sampler.sample(asked)
    policy.version += 1
    tiny.nudge(policy, 0.05)
    sampler.release_memory()
    assert sampler.sample(asked) == [before]
    sampler.sync_weights(policy.weights())
    (after,) = sampler.sample(asked)
    assert (before.versions, after.versions) == ([0] * len(before.ids), [1] * len(after.ids))
    assert after.logprobs != before.logprobs
    assert after.logprobs == pytest.approx(plain(policy, asked[0], after), abs=1e-3)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_tiny_update_reaches_it_in_bfloat16(name, device, folder_of):
    policy = tiny.load_policy(name, folder_of, device=device, precision="bfloat16")
    assert (policy.network.no_tree is None) == (name in tiny.WITH_TREE)
    assert {p.dtype for p in policy.trainable.values()} == {torch.float32}
    halves = [p.data for key, p in policy.trainable.items() if "lora_B" in key]
    for half in halves:
        half.zero_()
    sampler = LocalSampler(policy)
    asked = requests(stop_ids=frozenset())
    before = sampler.sample(asked)
    for half in halves:
        half += 4e-5  # Adam's first step at this rate
    sampler.sync_weights(policy.weights())
    assert [c.logprobs for c in sampler.sample(asked)] != [c.logprobs for c in before]
    # Rounding would hide most of a merged update from the output, so look at what it holds too.
    held = dict(sampler._snapshot.network.model.named_parameters())
    assert all(torch.equal(held[k], value.bfloat16()) for k, value in policy.trainable.items())
    assert not sampler._snapshot._replaced
    assert not any("experts" in key for key in policy.trainable)  # PEFT would merge those


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "granite", "qwen3.5"])
def test_in_bfloat16_it_agrees_with_the_trainer_through_a_weight_sync(
    name, rank, device, folder_of
):
    policy = tiny.load_policy(name, folder_of, rank, device, "bfloat16")
    sampler = LocalSampler(policy)
    asked = requests(lengths=(9, 14, 300))
    for _ in range(2):
        pairs = zip(asked, sampler.sample(asked), strict=True)
        differences = [
            torch.tensor(c.logprobs) - torch.tensor(plain(policy, r, c)) for r, c in pairs
        ]
        assert torch.cat(differences).abs().mean() < 0.05
        policy.version += 1
        tiny.nudge(policy, 0.1)
        sampler.sync_weights(policy.weights())


@pytest.mark.skipif("cuda" not in tiny.DEVICES, reason="needs a GPU")
def test_on_cuda_with_overlap_it_samples_while_the_trainers_stream_is_busy(folder_of):
    policy = tiny.load_policy("llama", folder_of, device="cuda")
    asked = requests()
    with contextlib.closing(LocalSampler(policy, overlap=True)) as sampler:
        # The first call allocates, which may wait for the whole device.
        sampler.sample(asked)
        torch.cuda._sleep(20 * 10**9)
        completions = sampler.sample(asked)
        assert not torch.cuda.current_stream().query()
    assert completions[0].logprobs == pytest.approx(
        plain(policy, asked[0], completions[0]), abs=1e-3
    )


@pytest.mark.skipif("cuda" not in tiny.DEVICES, reason="needs a GPU")
def test_cuda_replays_graphs_and_waits_for_the_gpu_as_often_with_any_number_of_rows(folder_of):
    sampler = LocalSampler(tiny.load_policy("llama", folder_of, device="cuda"))
    waits = []
    for rows in (8, 64):
        asked = [Request(ModelInput([5, 6, 7]), 20, 1.0, seed, frozenset()) for seed in range(rows)]
        sampler.sample(asked)
        sampler.release_memory()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            sampler.sample(asked)
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing CUDA operation" in str(w.message) for w in caught))
    assert sampler.engine.decoder.graphs.captured
    assert waits[0] >= 20 and waits[1] < 1.2 * waits[0]
