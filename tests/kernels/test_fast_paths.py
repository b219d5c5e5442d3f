"""The fast paths inside a model and a run, and the probes that guard them.

Without a GPU, the Triton kernel runs under the interpreter, and a reference stands in for
FlashAttention. That tests how they are wired in, and says nothing about CUDA.
"""

import contextlib
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

import grpohub as gh
import references
import tiny
from episodes import groups_of_episodes
from grpohub.policy.attention import varlen
from grpohub.policy.kernels import catalog, probes
from grpohub.policy.kernels.catalog import NAMES, Kernels
from grpohub.policy.layers import recompute_layers
from grpohub.sampling import cache_budget
from grpohub.sampling.cuda_graphs import pad_batch
from grpohub.sampling.decoders import PagedDecoder, PlainDecoder
from grpohub.sampling.local import LocalSampler
from grpohub.sampling.protocol import Request
from letters import Letters

triton_decode = pytest.importorskip("grpohub.policy.attention.triton_decode")

without_gpu = pytest.mark.skipif("cuda" in tiny.DEVICES, reason="needs Triton's interpreter")

UNCOMPILED = Kernels(
    varlen_attention=varlen.flash_varlen,
    decode_attention=catalog.triton_decode_attention,
    rms_norm=catalog.rms_norm,
    fuse_rotary=lambda function: function,
    swiglu=catalog.swiglu,
    log_softmax=catalog.score_logits,
)


@pytest.fixture
def offer(monkeypatch):
    """Offer these kernels to every model that is loaded from now on, on the CPU."""
    monkeypatch.setattr(varlen, "varlen_attn", references.varlen_attn)
    # The interpreter takes milliseconds for each program.
    monkeypatch.setattr(probes, "DECODE_BATCH_SIZES", (2,))
    monkeypatch.setattr(triton_decode, "MAX_SPLITS", 1)
    return lambda kernels: monkeypatch.setattr(catalog, "offered_kernels", lambda _: kernels)


def gradient(policy):
    def loss(batch):
        return -batch.advantages * batch.logprobs, {"entropy": batch.entropy}

    metrics = tiny.accumulator(policy.network, loss, 0.7, 10_000).backward(groups_of_episodes())
    return torch.cat([tiny.take_gradient(policy), torch.tensor([metrics["loss/entropy"]])])


def passed(policy):
    return {field for field in NAMES if getattr(policy.network.kernels, field) is not None}


@without_gpu
@pytest.mark.parametrize(
    ("name", "expected_on"),
    [
        ("qwen3", set(NAMES)),
        ("gemma2", {"decode_attention", "fuse_rotary"}),
        ("qwen3.5", {"fuse_rotary", "log_softmax"}),
    ],
)
def test_the_fast_paths_change_no_sample_and_no_gradient(name, expected_on, offer, folder_of):
    plain = tiny.load_policy(name, folder_of)
    offer(UNCOMPILED)
    fast = tiny.load_policy(name, folder_of)
    assert passed(fast) == expected_on
    assert tiny.relative_error(gradient(fast), gradient(plain)) < 1e-4

    # Three rows at a time in a small cache: rows join late, and slots are evicted and reused.
    cache_bytes = 40 * plain.network.cache_bytes_per_token or None
    samplers = [LocalSampler(policy, 3, cache_bytes) for policy in (plain, fast)]
    if "decode_attention" in expected_on:
        assert isinstance(samplers[1].engine.decoder, PagedDecoder)
    turn = [Request([5, 6, 7, 8 + n // 2, 9], 2 + n % 3, 1.0, n, frozenset()) for n in range(5)]
    for _ in range(2):
        expected, found = (sampler.sample(turn) for sampler in samplers)
        for completion, wanted in zip(found, expected, strict=True):
            assert completion.ids == wanted.ids
            assert completion.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
        turn = [replace(r, prompt=[*r.prompt, *c.ids, 4]) for r, c in zip(turn, found, strict=True)]


def forgets_the_cache(batch, layer, spec, query, key, value):
    return catalog.triton_decode_attention(
        batch, layer, spec._replace(window=64), query, key, value
    )


def loses_a_gradient(spec, query, key, value, bounds):
    return varlen.flash_varlen(spec, query, key.detach() + 0 * key, value, bounds)


def crashes(*arguments):
    raise RuntimeError("no kernel image is available")


DIFFERS = "its result differs from the plain one"
SABOTAGED = {
    "decode, wrong": ("decode_attention", forgets_the_cache, DIFFERS),
    "decode, crashing": ("decode_attention", crashes, "RuntimeError: no kernel image"),
    "varlen, backward": ("varlen_attention", loses_a_gradient, DIFFERS),
    "norm": ("rms_norm", lambda x, weight, eps: catalog.rms_norm(x, weight, 0.0), DIFFERS),
    "rotary": ("fuse_rotary", lambda f: lambda q, k, cos, sin: f(q, k, cos, -sin), DIFFERS),
    "gate": ("swiglu", lambda gate, up: catalog.swiglu(up, gate), DIFFERS),
    "head": ("log_softmax", lambda x, ids, t: catalog.score_logits(x, ids, t / t), DIFFERS),
}


@without_gpu
@pytest.mark.parametrize("case", SABOTAGED)
def test_a_sabotaged_kernel_is_caught_and_the_run_goes_on_without_it(case, offer, llama, caplog):
    def run():
        settings = {"device": "cpu", "eval.every": 0}
        result = gh.train(Letters, model=llama, steps=2, settings=settings, quiet=True)
        return (result.checkpoint / "adapter_model.safetensors").read_bytes()

    plain_weights = run()
    field, kernel, cause = SABOTAGED[case]
    offer(Kernels(**{field: kernel}))
    with caplog.at_level(logging.INFO, "grpohub"):
        assert run() == plain_weights
    assert f"Not using {NAMES[field]}, so a slower path runs: {cause}" in caplog.text
    assert "Trainer fast paths: prefix tree." in caplog.text
    assert "Sampler fast paths: prefix caching." in caplog.text


@without_gpu
def test_a_decode_kernel_that_fails_only_inside_the_model_is_caught_too(offer, folder_of, caplog):
    def always_the_first_layer(batch, layer, *others):
        return catalog.triton_decode_attention(batch, 0, *others)

    offer(Kernels(decode_attention=always_the_first_layer))
    policy = tiny.load_policy("llama", folder_of)
    assert passed(policy) == {"decode_attention"}
    assert isinstance(LocalSampler(policy).engine.decoder, PlainDecoder)
    assert f"Not using paged decode attention, so a slower path runs: {DIFFERS}" in caplog.text


@pytest.mark.long
def test_the_compiled_kernels_pass_their_probes_and_survive_recomputation(offer, folder_of):
    plain = tiny.load_policy("qwen3", folder_of)
    offer(
        Kernels(
            fuse_rotary=catalog.compiled,
            swiglu=catalog.compiled_swiglu,
            log_softmax=catalog.compiled_score_logits,
        )
    )
    fast = tiny.load_policy("qwen3", folder_of)
    recompute_layers(fast.model)
    assert passed(fast) == {"fuse_rotary", "swiglu", "log_softmax"}
    assert tiny.relative_error(gradient(fast), gradient(plain)) < 1e-4


def test_batches_of_up_to_512_rows_need_11_graphs_and_padding_repeats_a_real_row():
    sizes = set()
    for rows in range(1, 513):
        inputs = np.arange(4 * rows).reshape(4, rows)
        padded = pad_batch(inputs)
        assert (padded[:, :rows] == inputs).all() and (padded[:, rows:] == inputs[:, -1:]).all()
        sizes.add(padded.shape[1])
    assert sorted(sizes) == [8, 16, 32, *range(64, 513, 64)]


def test_the_cache_sizes_itself_from_free_memory_and_is_given_back(folder_of, monkeypatch):
    policy = tiny.load_policy("llama", folder_of)
    free = 60 * 2**30
    monkeypatch.setattr(cache_budget, "free_memory", lambda device: free)
    sampler = LocalSampler(policy)
    assert sampler.describe(2**20)[1] == (
        "KV cache: up to 54.0 GB, which fits 215 sequences of 1,048,576 tokens. "
        "At most 64 decode at once."
    )
    with contextlib.closing(LocalSampler(policy, overlap=True)) as overlapping:
        assert "up to 15.0 GB" in overlapping.describe(1)[1]
    capacities = []
    for free in (60 * 2**30, 30 * 2**30):  # noqa: B007
        sampler.sample([Request([5, 6, 7], 4, 1.0, 0, frozenset())])
        capacities.append(sampler.engine.prefix_cache.capacity)
        # It holds about what the batch needs, not all that it may.
        assert 6 <= sampler.engine.kv_cache.capacity <= 12
        sampler.release_memory()
        assert not any(x.numel() for layer in sampler.engine.kv_cache.layers for x in layer)
    assert capacities[0] / capacities[1] == pytest.approx(2, rel=0.01)


@pytest.mark.skipif("cuda" not in tiny.DEVICES, reason="needs a GPU")
def test_on_cuda_every_fast_path_is_on_and_the_graphs_outlive_the_cache(folder_of, caplog):
    policy = tiny.load_policy("qwen3", folder_of, device="cuda", precision="bfloat16")
    sampler = LocalSampler(policy)
    assert passed(policy) == set(NAMES), caplog.text
    assert "CUDA graphs" in sampler.engine.fast_paths, caplog.text
    requests = [Request([5, 6, 7] * 50, 20, 1.0, seed, frozenset()) for seed in range(20)]
    before = sampler.sample(requests)
    graphs = dict(sampler.engine.decoder.graphs.captured)
    held = torch.cuda.memory_allocated()
    sampler.release_memory()
    assert torch.cuda.memory_allocated() < held
    where_the_cache_was = torch.full((2**24,), torch.nan, device="cuda")
    assert sampler.sample(requests) == before
    assert where_the_cache_was.isnan().all()
    assert all(sampler.engine.decoder.graphs.captured[n] is graph for n, graph in graphs.items())
