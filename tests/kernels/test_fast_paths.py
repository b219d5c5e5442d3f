"""The fast paths inside a model and a run, and the probes that guard them.

Without a GPU, the Triton kernels run under the interpreter, and a reference stands in for
FlashAttention. That tests how they are wired in, and says nothing about CUDA.
"""

import contextlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import grpohub as gh
import references  # noqa: F401 (FlashAttention on a CPU)
import tiny
from episodes import groups_of_episodes
from grpohub.backends.local.sampling import cache_budget, cuda_graphs, decoders
from grpohub.backends.local.sampling.decoders import PagedDecoder, PlainDecoder
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.model import fused_projections, kernel_catalog
from grpohub.model.attention import varlen
from grpohub.model.device import choose_placement
from grpohub.model.kernel_catalog import NAMES, TRITON_KERNELS, Kernels
from grpohub.model.kernels import comparing
from grpohub.model.layers import recompute_layers
from grpohub.model.recurrent.delta_rule import plain_delta_rule
from grpohub.model.trainable import TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.sampling import Request
from letters import Letters
from vision_episodes import TEXT_ONLY, TURNS, sampled, sampler_kl

triton_decode = pytest.importorskip("grpohub.model.attention.triton_decode")

without_gpu = pytest.mark.skipif("cuda" in tiny.DEVICES, reason="needs Triton's interpreter")

OF_CUDA = replace(TRITON_KERNELS, varlen_attention=varlen.flash_varlen)
OF_DENSE_MODELS = {"varlen_attention", "decode_attention", "rms_norm", "rotary", "log_softmax"}


@pytest.fixture
def offer(monkeypatch):
    """Offer these kernels to every model that is loaded from now on, on the CPU."""
    # The interpreter takes milliseconds for each program.
    monkeypatch.setattr(comparing, "DECODE_BATCH_SIZES", (2,))
    monkeypatch.setattr(triton_decode, "MAX_SPLITS", 1)
    monkeypatch.setattr(decoders, "SMALLEST_BATCH", 4)
    return lambda kernels: monkeypatch.setattr(kernel_catalog, "offered_kernels", lambda _: kernels)


def gradient(policy):
    def loss(batch):
        return -batch.advantages * batch.logprobs, {"entropy": batch.entropy}

    metrics = tiny.accumulator(policy.network, loss, 0.7, 10_000).backward(groups_of_episodes())
    return torch.cat([tiny.take_gradient(policy), torch.tensor([metrics["loss/entropy"]])])


def passed(policy):
    return {field for field in NAMES if getattr(policy.network.kernels, field) is not None}


@without_gpu
@pytest.mark.parametrize(
    ("name", "rank", "expected_on"),
    [
        ("qwen3", 4, OF_DENSE_MODELS | {"swiglu"}),
        pytest.param("qwen3", 0, OF_DENSE_MODELS | {"swiglu"}, marks=pytest.mark.long),
        pytest.param(
            "gemma2", 4, {"decode_attention", "rms_norm", "rotary"}, marks=pytest.mark.long
        ),
        pytest.param(
            "qwen3.6",
            4,
            OF_DENSE_MODELS | {"swiglu", "decode_recurrence", "decode_experts"},
            marks=pytest.mark.long,
        ),
        pytest.param("lfm2", 4, OF_DENSE_MODELS | {"decode_recurrence"}, marks=pytest.mark.long),
        pytest.param("gpt-oss", 0, OF_DENSE_MODELS | {"decode_experts"}, marks=pytest.mark.long),
    ],
)
def test_the_fast_paths_change_no_sample_and_no_gradient(name, rank, expected_on, offer, folder_of):
    plain = tiny.load_policy(name, folder_of, rank)
    offer(OF_CUDA)
    fast = tiny.load_policy(name, folder_of, rank)
    assert passed(fast) == expected_on
    assert tiny.relative_error(gradient(fast), gradient(plain)) < 1e-4
    recompute_layers(fast.model)
    assert tiny.relative_error(gradient(fast), gradient(plain)) < 1e-4

    # Three rows at a time in a small cache: rows join late, and slots are evicted and reused.
    cache_bytes = 40 * plain.network.cache_bytes_per_token + 4 * 4 * plain.network.state_size
    samplers = [LocalSampler(policy, 3, cache_bytes) for policy in (plain, fast)]
    assert isinstance(samplers[1].engine.decoder, PagedDecoder)
    assert "fused projections" in samplers[1].describe(1)[0]
    turn = [
        Request(ModelInput([5, 6, 7, 8 + n // 2, 9]), 2 + n % 3, 1.0, n, frozenset())
        for n in range(5)
    ]
    for _ in range(2):
        expected, found = (sampler.sample(turn) for sampler in samplers)
        for completion, wanted in zip(found, expected, strict=True):
            assert completion.ids == wanted.ids
            assert completion.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
        turn = [
            replace(r, prompt=r.prompt.extended([*c.ids, 4]))
            for r, c in zip(turn, found, strict=True)
        ]


@without_gpu
@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_training_on_gsm8k_through_the_kernels_matches_the_plain_path(
    name, offer, folder_of, cli, read_lines
):
    """The variable GSM8K names the published file. Without it, rows in its layout stand in."""
    if not (path := os.environ.get("GSM8K")):
        path = Path("gsm8k.jsonl").resolve()
        rows = (
            {
                "question": f"Ann has {n} pens and buys 3. How many has she?",
                "answer": f"{n}+3\n#### {n + 3}",
            }
            for n in range(30)
        )
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = {
        "env.path": path,
        "batch.prompts": 1,
        "batch.group_size": 3,
        "sampling.max_tokens": 6,
        "sampling.max_rows": 4,
        "optimizer.lr": 0.003,
        "optimizer.warmup": 0,
        "eval.every": 0,
    }
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]

    def train(out):
        # A random model gets no answer right, so noise gives it something to learn.
        rewards = ("--reward", "numeric", "--reward", "noise")
        done = cli(
            "train",
            "dataset",
            "--model",
            folder_of(name),
            "--steps",
            3,
            "--out",
            out,
            *rewards,
            *flags,
        )
        assert done.code == 0, done.err
        episodes = [read_lines(file) for file in sorted(Path(out, "episodes").iterdir())]
        messages = [episode["messages"] for step in episodes for episode in step]
        return done.out + done.err, messages, read_lines(Path(out, "metrics.jsonl"))

    _, plain_messages, plain_metrics = train("plain")
    offer(OF_CUDA)
    log, messages, metrics = train("fast")
    assert "paged decode attention" in " ".join(log.split()) and "Not using" not in log
    assert messages == plain_messages and len(messages) == 9
    for found, expected in zip(metrics, plain_metrics, strict=True):
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
        assert found["grad_norm"] > 0 and found["staleness/kl"] < 1e-6


def forgets_the_cache(batch, layer, spec, *tensors):
    return OF_CUDA.decode_attention(batch, layer, spec._replace(window=64), *tensors)


def loses_a_gradient(spec, query, key, *others):
    return varlen.flash_varlen(spec, query, key.detach() + 0 * key, *others)


def loses_the_gradient_of_the_state(inputs, initial, lengths):
    return plain_delta_rule(inputs, initial.detach(), lengths)


def swaps_the_experts(experts, x, chosen, weights):
    return OF_CUDA.decode_experts(experts, x, chosen.flip(1), weights)


def crashes(*arguments):
    raise RuntimeError("no kernel image is available")


DIFFERS = "its result differs from the plain one"
SABOTAGED = {
    "decode, wrong": ("decode_attention", forgets_the_cache, DIFFERS),
    "decode, crashing": ("decode_attention", crashes, "RuntimeError: no kernel image"),
    "varlen, backward": ("varlen_attention", loses_a_gradient, DIFFERS),
    "delta rule, backward": ("delta_rule", loses_the_gradient_of_the_state, DIFFERS),
    "states": ("decode_recurrence", lambda rows: OF_CUDA.decode_recurrence(0 * rows), DIFFERS),
    "experts": ("decode_experts", swaps_the_experts, DIFFERS),
    "norm": ("rms_norm", lambda x, w, eps, offset: OF_CUDA.rms_norm(x, w, 0.0, offset), DIFFERS),
    "rotary": ("rotary", lambda q, k, cos, sin, n: OF_CUDA.rotary(q, k, cos, -sin, n), DIFFERS),
    "gate": ("swiglu", lambda gate, up: OF_CUDA.swiglu(up, gate), DIFFERS),
    "head": ("log_softmax", lambda x, ids, t: OF_CUDA.log_softmax(x, ids, 1.0), DIFFERS),
}


def weights_after_a_step(model, out):
    settings = {"device": "cpu", "eval.every": 0}
    result = gh.train(Letters, model=str(model), steps=1, out=out, settings=settings, quiet=True)
    return (result.checkpoint / "adapter_model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def plain_weights(folder_of, tmp_path_factory):
    return weights_after_a_step(folder_of("qwen3.6"), tmp_path_factory.mktemp("plain") / "run")


@without_gpu
@pytest.mark.parametrize("case", SABOTAGED)
def test_a_sabotaged_kernel_is_caught_and_the_run_goes_on_without_it(
    case, plain_weights, offer, folder_of, caplog
):
    field, kernel, cause = SABOTAGED[case]
    offer(Kernels(**{field: kernel}))
    with caplog.at_level(logging.INFO, "grpohub"):
        assert weights_after_a_step(folder_of("qwen3.6"), "run") == plain_weights
    assert f"Not using {NAMES[field]}, so a slower path runs: {cause}" in caplog.text
    assert "Trainer fast paths: prefix tree." in caplog.text
    assert "Sampler fast paths: prefix caching." in caplog.text


@without_gpu
def test_a_decode_kernel_that_fails_only_inside_the_model_is_caught_too(offer, folder_of, caplog):
    def always_the_first_layer(batch, layer, *others):
        return OF_CUDA.decode_attention(batch, 0, *others)

    offer(Kernels(decode_attention=always_the_first_layer))
    policy = tiny.load_policy("llama", folder_of)
    assert passed(policy) == {"decode_attention"}
    assert isinstance(LocalSampler(policy, 4).engine.decoder, PlainDecoder)
    assert f"Not using paged decode attention, so a slower path runs: {DIFFERS}" in caplog.text


@without_gpu
@pytest.mark.long
def test_every_batch_size_is_captured_at_load_and_a_failed_capture_falls_back(
    offer, folder_of, monkeypatch, caplog
):
    class Graphs:
        """Runs the pass in place of a graph, and has no memory for batches past a limit."""

        sizes = set()
        limit = 16

        def run(self, forward, inputs):
            if inputs.shape[1] > self.limit:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.sizes.add(inputs.shape[1])
            return forward(torch.from_numpy(inputs))

    monkeypatch.setattr(cuda_graphs, "graphs_for", lambda device: Graphs())
    monkeypatch.setattr(cuda_graphs, "forbidding_host_syncs", contextlib.nullcontext)
    offer(Kernels(decode_attention=OF_CUDA.decode_attention))
    policy = tiny.load_policy("llama", folder_of)
    assert "CUDA graphs" in LocalSampler(policy, 9).engine.fast_paths
    assert Graphs.sizes == {4, 8, 16}

    Graphs.limit = 4
    sampler = LocalSampler(policy, 5)
    assert "Not using CUDA graphs, so a slower path runs: OutOfMemoryError" in caplog.text
    assert sampler.engine.fast_paths == ["prefix caching", "paged decode attention"]
    assert len(sampler.sample([Request(ModelInput([5, 6]), 3, 1.0, 0, frozenset())])[0].ids) == 3


def test_batches_of_up_to_512_rows_need_11_graphs():
    sizes = {rows: decoders.padded_size(rows) for rows in range(1, 513)}
    assert all(rows <= size for rows, size in sizes.items())
    assert sorted(set(sizes.values())) == [8, 16, 32, *range(64, 513, 64)]


def test_fused_projections_store_no_frozen_weight_twice(folder_of):
    policy = tiny.load_policy("qwen3.5", folder_of, precision="bfloat16")
    frozen = [p for p in policy.model.parameters() if not p.requires_grad]
    before = [p.clone() for p in frozen]
    sampler = LocalSampler(policy)
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in frozen}
    assert len(storages) == len(frozen) - (3 + 2 + 1 + 1)
    attention = sampler._snapshot.network.model.model.layers[1].self_attn
    assert attention.v_proj.forward.func.__self__._weight.data_ptr() in storages
    assert all(map(torch.equal, frozen, before))


def test_a_partly_frozen_plugin_model_saves_after_its_projections_are_fused(llama, tmp_path):
    def factory():
        model = transformers.AutoModelForCausalLM.from_pretrained(llama)
        model.model.layers[0].requires_grad_(False)
        return model, tiny.tokenizer()

    policy = TrainableModel(Source("plugin", factory), choose_placement("cpu", "bfloat16"))
    assert "fused projections" in LocalSampler(policy).describe(1)[0]
    policy.save(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    name = "model.layers.0.self_attn.k_proj.weight"
    assert torch.equal(saved[name], factory()[0].get_parameter(name))


@without_gpu
def test_a_layer_kernel_that_fails_only_inside_the_model_is_taken_out(offer, folder_of, caplog):
    def only_for_two_rows(x, *others):
        assert len(x) == 2
        return OF_CUDA.rms_norm(x, *others)

    plain = tiny.load_policy("llama", folder_of)
    offer(Kernels(rms_norm=only_for_two_rows, log_softmax=OF_CUDA.log_softmax))
    policy = tiny.load_policy("llama", folder_of)
    assert "Not using fused RMSNorm, so a slower path runs: AssertionError" in caplog.text
    assert passed(policy) == {"log_softmax"}
    assert tiny.relative_error(gradient(policy), gradient(plain)) < 1e-4


def test_projections_that_fail_fused_run_apart(folder_of, monkeypatch, caplog):
    policy = tiny.load_policy("llama", folder_of, precision="bfloat16")
    asked = [Request(ModelInput([5, 6, 7]), 4, 0.0, 0, frozenset())]
    (expected,) = LocalSampler(policy).sample(asked)
    monkeypatch.setattr(fused_projections.FusedProjections, "_project", crashes)
    (found,) = LocalSampler(policy).sample(asked)
    assert "Not using fused projections" in caplog.text
    assert found.logprobs == pytest.approx(expected.logprobs, abs=0.05)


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
        sampler.sample([Request(ModelInput([5, 6, 7]), 4, 1.0, 0, frozenset())])
        capacities.append(sampler.engine.cache.capacity)
        # It holds about what the batch needs, not all that it may.
        assert 6 <= sampler.engine.cache.kv.capacity <= 12
        sampler.release_memory()
        assert not any(x.numel() for layer in sampler.engine.cache.kv.layers for x in layer)
    assert capacities[0] / capacities[1] == pytest.approx(2, rel=0.01)


@pytest.mark.skipif("cuda" not in tiny.DEVICES, reason="needs a GPU")
@pytest.mark.parametrize("name", ["qwen3", "qwen3.6", "gpt-oss"])
def test_on_cuda_every_fast_path_is_on_and_the_graphs_outlive_the_cache(name, folder_of, caplog):
    policy = tiny.load_policy(name, folder_of, device="cuda", precision="bfloat16")
    sampler = LocalSampler(policy)
    assert "Not using" not in caplog.text
    assert "CUDA graphs" in sampler.engine.fast_paths, caplog.text
    requests = [
        Request(ModelInput([5, 6, 7] * 50), 20, 1.0, seed, frozenset()) for seed in range(20)
    ]
    before = sampler.sample(requests)
    graphs = dict(sampler.engine.decoder.graphs.captured)
    held = torch.cuda.memory_allocated()
    sampler.release_memory()
    assert torch.cuda.memory_allocated() < held
    where_the_cache_was = torch.full((2**24,), torch.nan, device="cuda")
    assert sampler.sample(requests) == before
    assert where_the_cache_was.isnan().all()
    assert all(sampler.engine.decoder.graphs.captured[n] is graph for n, graph in graphs.items())


@pytest.mark.long
@without_gpu
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_the_fast_paths_change_no_logprob_after_a_picture(name, vision_folder_of, offer):
    plain = tiny.load_policy(name, vision_folder_of)
    offer(OF_CUDA)
    fast = tiny.load_policy(name, vision_folder_of)
    sampler = LocalSampler(fast, max_rows=2)

    samples = sampled(fast, sampler, [TURNS[:1], TEXT_ONLY], max_tokens=3)

    assert isinstance(sampler.engine.decoder, PagedDecoder)
    assert fast.network.kernels.varlen_attention is not None
    assert sampler_kl(plain, samples) < 1e-6
