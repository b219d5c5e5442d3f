"""The estimate's parts against the tensors that real tiny models allocate."""

import logging
import random
from dataclasses import astuple, replace

import pytest
import torch
import transformers

import families
import tiny
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.learning.logprobs import token_logprobs
from grpohub.backends.local.learning.optimizer import Optimizer
from grpohub.config import schema
from grpohub.config.schema import Settings
from grpohub.memory.estimate import Models, estimate
from grpohub.memory.hardware import GB, Hardware
from grpohub.memory.lengths import Lengths
from grpohub.memory.planned_model import PlannedModel
from grpohub.memory.tracing import trace_cached
from grpohub.memory.workload import MicroBatch, workload_of
from grpohub.model import matmul
from grpohub.model.device import choose_placement
from grpohub.model.snapshot import Snapshot
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.model.tree import PrefixTree
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.tokens import Branch, Sample

TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": None,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
LATENT = {
    **{key: value for key, value in TEXT.items() if key != "head_dim"},
    **{"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "v_head_dim": 16},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1},
    **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, **EXPERTS},
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
VISION = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
}
FAMILIES = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "qwen3_moe": TEXT | EXPERTS | {"num_experts": 4},
    "deepseek_v3": LATENT,
    "qwen3_5_text": TEXT | HYBRID,
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"]},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 512},
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
}
TEXT_ONLY = [name for name in FAMILIES if name != "gemma3"]
CPU = Hardware("cpu", "float32", GB)
SHORT_BATCH = MicroBatch(tokens=32, on_tree=True, prompt=16, episode=32, group_size=1)
MAMBA = {"mamba": {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2}}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    tokenizer = tiny.tokenizer()
    found = {}
    for family, options in (FAMILIES | MAMBA).items():
        folder = tmp_path_factory.mktemp(family)
        config = transformers.AutoConfig.for_model(family, **options)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        found[family] = Source(str(folder))
    return found


def load(source, rank, precision="float32"):
    lora = Lora(rank, 2 * rank, "all-linear", seed=0) if rank else None
    return TrainableModel(source, choose_placement("cpu", precision), lora)


def traced(source, batch, **settings):
    sizes = PlannedModel(source).traced_sizes(Settings(**settings), CPU, batch)
    assert sizes.why_untraced is None
    return sizes


def total(saved):
    return saved.in_layers + saved.outside_layers


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def saved_bytes(model, forward):
    """What autograd saves in this call, besides the model's weights."""
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in saved.values())


def random_groups(prompt_tokens, reply, groups, group_size):
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, 300) for _ in range(count)]

    def sample(prompt):
        trained = list(range(prompt_tokens, prompt_tokens + reply))
        ids = prompt + tokens(reply)
        return Sample([Branch(ModelInput(ids), trained, [0.0] * len(trained))], 1.0)

    prompts = [tokens(prompt_tokens) for _ in range(groups)]
    return [[sample(prompt) for _ in range(group_size)] for prompt in prompts]


@pytest.mark.parametrize(
    ("family", "rank", "precision", "optimizer"),
    [
        *((family, 4, "bfloat16", "adamw") for family in TEXT_ONLY),
        ("qwen3_moe", 4, "float32", "muon"),
        ("deepseek_v3", 4, "float32", "adamw"),
        ("gpt_oss", 4, "float32", "adamw"),
        ("llama", 0, "bfloat16", "muon"),
        ("deepseek_v3", 0, "bfloat16", "muon"),
        ("gemma3", 0, "float32", "adamw"),
    ],
)
def test_weights_gradients_and_optimizer_state_are_those_of_a_real_step(
    sources, family, rank, precision, optimizer
):
    policy = load(sources[family], rank, precision)
    for name, parameter in policy.model.named_parameters():
        if "vision_tower" in name or "projector" in name:
            parameter.requires_grad_(False)
    snapshot = Snapshot(policy.network)
    trainable = policy.trainable
    policy.network.call(torch.arange(3, 67)[None]).logits.sum().backward()
    gradients = nbytes(p.grad for p in trainable.values() if p.grad is not None)
    matrices = policy.matrices if optimizer == "muon" else ()
    stepper = Optimizer(schema.Optimizer(lr=0.1), trainable.values(), matrices)
    stepper.step()
    frozen = [p for p in policy.model.parameters() if not p.requires_grad]
    expected = {
        "frozen_weights": nbytes(frozen),
        "trainable_weights": nbytes(trainable.values()),
        "gradients": gradients,
        "optimizer_state": nbytes(t for t in stepper.tensors(trainable).values() if t.ndim),
        "sampler_copy": nbytes(snapshot.network.model.parameters()) - nbytes(frozen),
    }
    settings = Settings(lora={"rank": rank}, optimizer={"name": optimizer})
    models = Models(PlannedModel(sources[family]))
    planned = estimate(
        models, settings, Hardware("cuda", precision, GB), Lengths(8, 0), exact="weights"
    )
    parts = planned.phases["training"]
    assert {name: parts[name] for name in expected} == pytest.approx(expected, rel=0.02)
    hardware = Hardware("cuda", precision, GB)
    exact = astuple(models.policy.weights(settings, hardware))
    bounds = astuple(models.policy.weight_bounds(settings, hardware))
    assert all(size <= bound for size, bound in zip(exact, bounds, strict=True))


@pytest.mark.parametrize("family", [*families.FAMILIES, "lfm2", "mamba"])
def test_the_cache_and_the_prefix_tree_are_those_that_the_probe_finds(sources, tmp_path, family):
    source = sources.get(family) or Source(families.save_model(family, tmp_path))
    network = load(source, 0).network
    policy = PlannedModel(source)
    has_tree = policy.shape.has_tree
    assert has_tree == (network.no_tree is None) == (family != "mamba")
    cached = trace_cached(policy.trainable(Settings(lora={"rank": 0}), CPU), has_tree)
    if has_tree:
        assert 4 * cached.per_token == network.cache_bytes_per_token
        assert cached.per_sequence == network.state_size
    else:
        # Each of the 2 layers has 128 channels, each with a state of 16 and its last 4 inputs.
        assert cached.per_sequence == pytest.approx(2 * 128 * (16 + 4), rel=0.01)
        assert cached.per_token == 0


@pytest.mark.parametrize(
    ("family", "rank", "prompt", "reply"),
    [
        ("llama", 2, 20, 24),
        ("llama", 2, 900, 16),
        ("llama", 2, 30, 250),
        *((family, 0, 96, 32) for family in FAMILIES),
    ],
)
def test_activations_are_near_what_autograd_saves(sources, family, rank, prompt, reply):
    policy = load(sources[family], rank)
    groups = random_groups(prompt, reply, groups=1, group_size=4)
    (batch,) = LogprobRunner(policy.network, 1.0, 1280).micro_batches(groups)
    saved = saved_bytes(policy.model, lambda: token_logprobs(policy.network, batch, 1.0, tree=True))
    planned_batch = MicroBatch(prompt + 4 * reply, True, prompt, prompt + reply, group_size=4)
    planned = traced(sources[family], planned_batch, lora={"rank": rank}).saved
    assert total(planned) == pytest.approx(saved, rel=0.1)
    assert total(planned) < total(PlannedModel(sources[family]).upper_bounds(planned_batch).saved)


def test_two_layers_of_each_kind_give_the_sizes_of_all_layers(tmp_path):
    kinds = ["full_attention", *5 * ["conv"], *2 * ["full_attention"]]
    options = TEXT | {"num_hidden_layers": 8, "layer_types": kinds}
    config = transformers.AutoConfig.for_model("lfm2", **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    source = Source(str(tmp_path))
    real = load(source, 2)
    chains = [PrefixTree().add(ModelInput(range(32)))]
    sizes = traced(source, SHORT_BATCH, lora={"rank": 2})
    saved = saved_bytes(real.model, lambda: real.network.chain_states(chains))
    assert total(sizes.saved) == pytest.approx(saved, rel=0.01)
    assert 4 * sizes.cached.per_token == real.network.cache_bytes_per_token
    assert sizes.cached.per_sequence == real.network.state_size
    policy = PlannedModel(source)
    assert policy.weights(Settings(lora={"rank": 2}), CPU).trainable == nbytes(
        real.trainable.values()
    )
    last_layer = Settings(lora={"rank": 2, "targets": ["layers.7.self_attn.q_proj"]})
    assert PlannedModel(source).weights(last_layer, CPU).trainable == 4 * 2 * (64 + 64)


def test_frozen_layers_are_counted_if_they_follow_one_that_trains(tmp_path):
    kinds = ["conv", "conv", "full_attention", *5 * ["conv"]]
    options = TEXT | {"num_hidden_layers": 8, "layer_types": kinds}
    config = transformers.AutoConfig.for_model("lfm2", **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    source = Source(str(tmp_path))
    real = TrainableModel(source, choose_placement("cpu", "float32"), Lora(2, 2, ["q_proj"], 0))
    chains = [PrefixTree().add(ModelInput(range(32)))]
    saved = saved_bytes(real.model, lambda: real.network.chain_states(chains))
    planned = traced(source, SHORT_BATCH, lora={"rank": 2, "targets": ["q_proj"]}).saved
    assert saved <= total(planned) < 1.25 * saved


def test_episodes_that_are_too_long_to_trace_are_extrapolated(tmp_path, monkeypatch):
    options = MAMBA["mamba"] | {"num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model("mamba", **options)
    config.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids = torch.zeros(2, 100, dtype=torch.long)
    saved = saved_bytes(model, lambda: model.base_model(ids, use_cache=False))
    monkeypatch.setattr("grpohub.memory.fake_tensors.MAX_OPERATORS", 400)
    monkeypatch.setattr("grpohub.memory.tracing.SHORT_EPISODES", (4, 8, 12))
    batch = MicroBatch(tokens=200, on_tree=False, prompt=50, episode=100, group_size=2)
    planned = traced(Source(str(tmp_path)), batch, lora={"rank": 0}).saved
    assert total(planned) == pytest.approx(saved, rel=0.05)


def test_a_trace_does_not_turn_off_the_fast_matmul_of_the_run_that_follows(tmp_path):
    wide = TEXT | {"intermediate_size": matmul.MIN_ONEDNN_ELEMENTS // 64, "num_hidden_layers": 1}
    transformers.AutoConfig.for_model("llama", **wide).save_pretrained(tmp_path)
    weight = torch.zeros(matmul.MIN_ONEDNN_ELEMENTS)
    expected = matmul.suits_onednn(weight, weight)
    # The operator is tried once in a process, which is then during the trace.
    matmul._works.cache_clear()
    traced(Source(str(tmp_path)), SHORT_BATCH)
    assert matmul.suits_onednn(weight, weight) == expected


def test_a_model_that_cannot_be_traced_gets_upper_bounds(sources, monkeypatch):
    monkeypatch.setattr("grpohub.memory.fake_tensors.MAX_OPERATORS", 10)
    policy = PlannedModel(sources["llama"])
    sizes = policy.traced_sizes(Settings(), CPU, SHORT_BATCH)
    assert "more than 10 operators" in sizes.why_untraced
    assert sizes.saved == policy.upper_bounds(SHORT_BATCH).saved
    assert policy.traced_sizes(Settings(), CPU, SHORT_BATCH) is sizes


@pytest.mark.parametrize("all_weights", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_wider_experts_add_what_autograd_saves_for_them(family, all_weights, tmp_path):
    def real_and_planned(size):
        sizes = {"intermediate_size": size, "moe_intermediate_size": size, "num_hidden_layers": 1}
        config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | sizes)
        config.save_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(all_weights)
        states = torch.randn(1, 32, config.hidden_size, requires_grad=True)
        lora = {"rank": 0 if all_weights else 2, "targets": ["q_proj"]}
        planned = traced(Source(str(tmp_path)), SHORT_BATCH, lora=lora).saved
        return saved_bytes(model, lambda: model.model.layers[0].mlp(states)), total(planned)

    narrow = real_and_planned(128)
    wide = real_and_planned(256)
    assert wide[1] - narrow[1] == pytest.approx(wide[0] - narrow[0])


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize(("prompt", "reply"), [(10, 4), (40, 60), (100, 300), (2000, 100)])
def test_the_largest_micro_batch_bounds_the_trainers_closely(sources, tree, prompt, reply):
    runner = LogprobRunner(load(sources["llama"], 2).network, 1.0, 1280, tree)
    sizes = []
    for batch in runner.micro_batches(random_groups(prompt, reply, groups=12, group_size=8)):
        prefixes = PrefixTree()
        for sequence in batch:
            prefixes.add(sequence.inputs)
        sizes.append(len(prefixes) if tree else len(batch) * (prompt + reply))
    settings = Settings(
        batch={"prompts": 12, "group_size": 8},
        sampling={"max_tokens": reply},
        learner={"prefix_tree": tree},
    )
    shape = replace(PlannedModel(sources["llama"]).shape, context_length=None)
    planned = workload_of(settings, Lengths(prompt, 0), shape, on_cpu=True).micro_batch
    assert max(sizes) <= planned.tokens <= 1.3 * max(sizes)


def test_nf4_weights_are_as_large_as_bitsandbytes_makes_them(sources):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(
        torch.randn(256, 256), compress_statistics=True, quant_type="nf4"
    )
    per_weight = nbytes([packed, state.absmax, state.state2.absmax]) / 256**2
    model = load(sources["llama"], 0).model
    linear = sum(m.weight.numel() for m in model.model.modules() if type(m) is torch.nn.Linear)
    expected = linear * per_weight + 2 * (model.num_parameters() - linear)
    hardware = Hardware("cuda", "bfloat16", GB)
    found = PlannedModel(sources["llama"]).weights(Settings(quantization="nf4"), hardware)
    assert found.frozen == pytest.approx(expected)


def test_a_vision_tower_is_held_but_gets_no_adapter(tmp_path):
    vision = VISION | {"head_dim": 16}
    config = transformers.AutoConfig.for_model("mistral3", text_config=TEXT, vision_config=vision)
    config.save_pretrained(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    layers = [m for m in model.model.language_model.modules() if type(m) is torch.nn.Linear]
    hardware = Hardware("cuda", "bfloat16", GB)
    found = PlannedModel(Source(str(tmp_path))).weights(Settings(), hardware)
    assert found.frozen == 2 * model.num_parameters()
    assert found.trainable == 4 * 16 * sum(m.in_features + m.out_features for m in layers)


def on_eight_ranks(source, device="cuda", is_sft=False, **changes):
    """All weights train in bfloat16, with the model as its own teacher, on two machines."""
    policy = PlannedModel(source)
    settings = Settings().updated({"lora.rank": 0, "kl.weight": 0.1, **changes})
    hardware = Hardware(device, "bfloat16", GB, ranks=8, machines=2)
    models = Models(policy, teachers=(policy.shape,))
    found = estimate(models, settings, hardware, Lengths(8, 0), "weights", is_sft)
    return found, policy.shape.parameters


@pytest.mark.parametrize(("fsdp", "share"), [(True, 1 / 8), (False, 1)])
def test_a_rank_holds_its_share_of_the_training_state_and_of_the_teacher(sources, fsdp, share):
    found, weights = on_eight_ranks(sources["llama"], **{"learner.fsdp": fsdp})
    parts = found.phases["training"]
    state = parts["trainable_weights"] + parts["gradients"] + parts["optimizer_state"]
    assert (state, parts["teacher"]) == pytest.approx((16 * share * weights, 2 * share * weights))
    assert parts.get("sampler_model", 0) == (2 * weights if fsdp else 0)
    assert bool(parts["gathered_layers"]) == fsdp
    # Four ranks share a machine's main memory, and none reads a whole model into it.
    assert 0 < found.main_memory["loading"] < 4 * 4 * weights / 2
    alone = PlannedModel(sources["llama"]).weights(found.settings, Hardware("cuda", "bfloat16", GB))
    assert found.main_memory["kl_reference"] == pytest.approx(4 * share * alone.inference_copy)


def test_a_sharded_model_is_held_whole_only_while_the_local_sampler_runs(sources):
    def phases_with_copy(**options):
        phases = on_eight_ranks(sources["llama"], **options)[0].phases
        return [name for name, parts in phases.items() if parts.get("sampler_model")]

    assert phases_with_copy() == ["sampling", "training"]
    assert phases_with_copy(is_sft=True) == ["sampling"]
    assert phases_with_copy(is_sft=True, **{"eval.every": 0}) == []
    assert phases_with_copy(**{"sampling.backend": "vllm"}) == []


def test_cpu_ranks_share_their_machines_memory_with_the_ray_workers(sources):
    found, weights = on_eight_ranks(sources["llama"], "cpu", **{"learner.fsdp": False})
    assert found.parts["trainable_weights"] == 4 * 4 * weights
    assert found.host == found.total
    one, three = (
        on_eight_ranks(sources["llama"], "cpu", **{"rollout.workers": count})[0] for count in (1, 3)
    )
    assert three.host - one.host == pytest.approx(2 * found.parts["runtime"] / 4, rel=0.2)


def test_a_sharded_model_saves_no_rounded_copies_of_its_weights(sources):
    policy = PlannedModel(sources["llama"])
    settings = Settings(lora={"rank": 0})
    whole, sharded = (
        policy.traced_sizes(settings, Hardware("cuda", "bfloat16", GB, ranks=ranks), SHORT_BATCH)
        for ranks in (None, 2)
    )
    copies = policy.weights(settings, Hardware("cuda", "bfloat16", GB)).autocast_copies
    assert sharded.why_untraced is None
    assert total(whole.saved) - total(sharded.saved) >= copies > 0


def activations_on_cuda(
    source, reply, precision="bfloat16", has_gpu_extra=True, rank=16, **learner
):
    """For one episode."""
    batch = {"prompts": 1, "group_size": 1}
    settings = Settings(
        sampling={"max_tokens": reply}, batch=batch, learner=learner, lora={"rank": rank}
    )
    hardware = Hardware("cuda", precision, GB, has_gpu_extra=has_gpu_extra)
    found = estimate(Models(PlannedModel(source)), settings, hardware, Lengths(8, 0))
    assert found.why_untraced is None
    return found.phases["training"]["activations"]


@pytest.mark.parametrize(
    ("options", "is_linear"),
    [({}, True), ({"precision": "float32"}, False), ({"prefix_tree": False}, False)],
)
def test_attention_with_sinks_keeps_no_scores_on_the_tree_in_bfloat16(sources, options, is_linear):
    short, long = (activations_on_cuda(sources["gpt_oss"], n, **options) for n in (900, 1800))
    assert (long < 2.01 * short) == is_linear


def test_capped_attention_is_planned_without_flash_attention(tmp_path):
    def activations(cap):
        options = TEXT | {"num_hidden_layers": 1, "attn_logit_softcapping": cap}
        transformers.AutoConfig.for_model("gemma2", **options).save_pretrained(tmp_path)
        return activations_on_cuda(Source(str(tmp_path)), 500)

    assert activations(50.0) > 2 * activations(None)


def test_latent_attention_is_traced_for_cuda(sources, monkeypatch):
    errors = []
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handle", errors.append)
    assert activations_on_cuda(sources["deepseek_v3"], 8) > 0
    assert not errors


@pytest.mark.parametrize(("family", "is_fused"), [("qwen3_5_text", True), ("mamba", False)])
def test_only_the_delta_rule_needs_less_with_the_gpu_extra(sources, family, is_fused):
    plain = activations_on_cuda(sources[family], 8, has_gpu_extra=False, rank=0)
    assert (activations_on_cuda(sources[family], 8, rank=0) < plain) == is_fused
