"""QLoRA, and checkpoints that were published quantised."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import safetensors.torch
import torch
import transformers

import grpohub as gh
import tiny
from deferred_models import assert_defers_exactly
from grpohub.backends.build import resolve_backend
from grpohub.backends.local.learning.placing import place_on_ranks
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.config.schema import Settings
from grpohub.model.device import choose_placement
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.sampling import Request
from letters import Letters

IDS = torch.arange(3, 20)[None]
QUICK = {"eval.every": 0, "batch.prompts": 1, "batch.group_size": 4, "optimizer.warmup": 0}
NF4 = {"quantization": "nf4", **QUICK}
LORA = Lora(4, 8, "all-linear", seed=0)
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
load = transformers.AutoModelForCausalLM.from_pretrained


def load_nf4(folder):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = load(folder, quantization_config=config, device_map="cpu", dtype=torch.float32)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    return model


def rounded_to_nf4(folder):
    """A model of plain layers, whose weights went through NF4 and back."""
    model = load(folder)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bnb.functional.quantize_4bit(
                layer.weight.data, quant_type="nf4", compress_statistics=True
            )
            layer.weight.data = bnb.functional.dequantize_4bit(*packed)
    return model


def nudged_policy(source, precision="float32"):
    policy = TrainableModel(source, choose_placement("cpu", precision), LORA)
    tiny.nudge(policy, 0.05)
    return policy


def gradient(model):
    model(input_ids=IDS, labels=IDS).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def assert_same_gradient(policy, base):
    policy.save(Path("adapter"))
    reference = peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True)
    assert tiny.relative_error(gradient(policy.model), gradient(reference)) < 1e-4


@torch.no_grad()
def logits_error(found, expected):
    return tiny.relative_error(found.eval()(IDS).logits, expected.eval()(IDS).logits)


def set_quantization_config(folder, **quantization):
    file = Path(folder, "config.json")
    config = json.loads(file.read_text())
    file.write_text(json.dumps({**config, "quantization_config": quantization}))


def test_the_gradient_is_that_of_the_dequantised_model(llama, monkeypatch):
    # On such a CPU, bitsandbytes would switch to a kernel without a backward pass.
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    policy = nudged_policy(Source(llama, quantization="nf4"))
    assert_same_gradient(policy, rounded_to_nf4(llama))


def test_the_sampler_shares_the_4_bit_weights_and_gives_the_dequantised_models_logprobs():
    # At this size, the CPU's fast matmuls would take a plain layer.
    folder = str(tiny.save_model("llama", "wide", hidden_size=64, intermediate_size=8192))
    policy = nudged_policy(Source(folder, quantization="nf4"))
    sampler = LocalSampler(policy)
    (completion,) = sampler.sample([Request(ModelInput([5, 6, 7]), 8, 1.0, 0, frozenset())])
    policy.save(Path("adapter"))
    reference = peft.PeftModel.from_pretrained(rounded_to_nf4(folder), "adapter")
    logprobs = reference(torch.tensor([[5, 6, 7, *completion.ids]])).logits[0].log_softmax(-1)
    expected = logprobs[range(2, 10), completion.ids].tolist()
    assert completion.logprobs == pytest.approx(expected, abs=1e-3)
    trainers, samplers = (
        [p.data_ptr() for p in model.parameters() if p.dtype == torch.uint8]
        for model in (policy.model, sampler._network.model)
    )
    assert len(trainers) == 14 and samplers == trainers


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_4_bits_do_not_depend_on_the_precision(stored, llama):
    load(shutil.copytree(llama, "base"), dtype=stored).save_pretrained("base")
    narrow, wide = (
        nudged_policy(Source("base", quantization="nf4"), precision).model
        for precision in ("bfloat16", "float32")
    )
    assert narrow.lm_head.weight.dtype == torch.bfloat16
    packed = {name: p for name, p in wide.named_parameters() if p.dtype == torch.uint8}
    assert packed and all(torch.equal(narrow.get_parameter(n), p) for n, p in packed.items())
    assert tiny.relative_error(gradient(narrow), gradient(wide)) < 0.2


def test_resuming_evaluating_and_exporting_keep_the_4_bit_base(train, cli, llama):
    settings = {**NF4, "eval.every": 2}
    whole = train(steps=2, settings=settings)
    assert all(row["staleness/kl"] < 1e-6 for row in whole.metrics[1:])
    train(steps=1, out="run", settings=settings)
    resumed = train(steps=2, out="run", resume=True)
    trained = peft.PeftModel.from_pretrained(load_nf4(llama), whole.checkpoint)
    assert (
        logits_error(peft.PeftModel.from_pretrained(load_nf4(llama), resumed.checkpoint), trained)
        < 1e-6
    )

    def replies(evaluation):
        return [episode.messages for episode in evaluation.episodes]

    assert replies(gh.evaluate(Letters, model="run")) == replies(whole.after)
    unquantized = gh.evaluate(Letters, model="run", settings={"quantization": "none"})
    assert replies(unquantized) != replies(whole.after)
    continued = train(model="run", steps=1, settings=QUICK)
    assert 'quantization = "nf4"' in (continued.path / "config.toml").read_text()

    assert cli("export", "run", "--out=mine").code == 0
    assert "quantization_config" not in Path("mine/config.json").read_text()
    assert logits_error(load("mine"), trained) < 1e-4


def test_gpt2s_transposed_layers_export_from_nf4(train, cli):
    config = transformers.GPT2Config(
        vocab_size=tiny.vocabulary(), n_embd=32, n_layer=1, n_head=2, initializer_range=0.2
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2-tiny")
    tiny.tokenizer().save_pretrained("gpt2-tiny")
    result = train(model="gpt2-tiny", steps=1, settings=NF4)
    assert cli("export", result.path, "--out=mine").code == 0
    trained = peft.PeftModel.from_pretrained(load_nf4("gpt2-tiny"), result.checkpoint)
    assert logits_error(load("mine"), trained) < 1e-4


def test_a_checkpoint_in_bitsandbytes_4_bits_trains_an_adapter_and_exports(train, cli, llama):
    load_nf4(llama).save_pretrained("packed")
    tiny.tokenizer().save_pretrained("packed")
    assert_same_gradient(nudged_policy(Source("packed")), rounded_to_nf4(llama))
    result = train(model="packed", steps=1, settings=QUICK)
    assert cli("export", result.path, "--out=mine").code == 0
    trained = peft.PeftModel.from_pretrained(rounded_to_nf4(llama), result.checkpoint)
    assert logits_error(load("mine"), trained) < 1e-4
    everything = TrainableModel(Source("packed"), choose_placement("cpu"))
    assert tiny.relative_error(gradient(everything.model), gradient(rounded_to_nf4(llama))) < 1e-4
    with pytest.raises(gh.UsageError, match="FSDP cannot shard the quantised weights"):
        place_on_ranks(nudged_policy(Source("packed")), fsdp=True)


def test_what_qlora_cannot_do_is_refused_before_the_run_starts(train, install, llama, monkeypatch):
    with pytest.raises(gh.UsageError, match="nf4 needs an adapter"):
        train(settings={**NF4, "lora.rank": 0})
    with pytest.raises(gh.UsageError, match="vLLM would sample from the unquantised weights"):
        train(settings={**NF4, "sampling.backend": "vllm", "vllm.command": sys.executable})
    torchrun = {"TORCHELASTIC_RUN_ID": "run", "RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    torchrun["LOCAL_WORLD_SIZE"] = "2"
    refusal = pytest.raises(gh.UsageError, match="FSDP cannot shard the 4-bit weights")
    with mock.patch.dict(os.environ, torchrun), refusal:
        sharded = Settings().updated({"learner.fsdp": True})
        resolve_backend(sharded, Source(llama, quantization="nf4"), trains=True)
    install("tiny-models", "[grpohub.models]\nplugin = tiny:recurrent\n")
    with pytest.raises(gh.UsageError, match="cannot quantise the model plugin"):
        train(model="plugin", settings=NF4)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(gh.UsageError, match="needs grpohub's extra `qlora`"):
        train(settings=NF4)
    assert not Path("runs").exists()


def save_mxfp4_gpt_oss(folder):
    """Save random MXFP4 experts as gpt-oss ships them, and return the model that they encode."""
    torch.manual_seed(0)
    config = transformers.GptOssConfig(
        vocab_size=tiny.vocabulary(),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.2,
        eos_token_id=tiny.END,
    )
    model = transformers.GptOssForCausalLM(config)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = tensors.pop(name)
        experts, inputs, outputs = weight.shape
        # A block is 32 inputs with one exponent. A code is a sign bit and an index of a value.
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -2, codes.shape[:-1])
        values = FP4_VALUES[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** exponents[..., None]
        weight.copy_(values.flatten(2).transpose(1, 2))
        tensors[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    safetensors.torch.save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    set_quantization_config(folder, quant_method="mxfp4", modules_to_not_convert=skipped)
    return model


def test_the_gradient_passes_through_mxfp4_experts():
    encoded = save_mxfp4_gpt_oss("oss")
    assert_same_gradient(nudged_policy(Source("oss")), encoded)
    assert assert_defers_exactly(Source("oss")) > 0.9


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
def test_an_mxfp4_checkpoint_trains_and_exports_as_a_plain_model(rank, train, cli):
    encoded = save_mxfp4_gpt_oss("oss")
    result = train(
        model="oss", steps=1, settings={"lora.rank": rank, "optimizer.lr": 0.01, **QUICK}
    )
    assert result.metrics[0]["staleness/kl"] < 1e-6
    assert cli("export", result.path, "--out=mine").code == 0
    assert "quantization_config" not in Path("mine/config.json").read_text()
    assert logits_error(load("mine"), encoded) > 1e-3
    if rank:
        trained = peft.PeftModel.from_pretrained(encoded, result.checkpoint)
    else:
        trained = load(result.checkpoint)
    assert logits_error(load("mine"), trained) < 1e-4


def test_the_gradient_passes_through_fp8_weights(llama):
    encoded = load(shutil.copytree(llama, "fp8"))
    tensors = {n: t.clone() for n, t in encoded.state_dict().items() if n != "lm_head.weight"}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        scales = 2.0 ** torch.randint(-8, -5, (rows // 16, columns // 16))
        expanded = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        tensors[name] = (tensors[name] / expanded).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
        encoded.get_parameter(name).data = tensors[name].float() * expanded
    safetensors.torch.save_file(tensors, "fp8/model.safetensors", {"format": "pt"})
    set_quantization_config("fp8", quant_method="fp8", weight_block_size=[16, 16])
    assert_same_gradient(nudged_policy(Source("fp8")), encoded)
    assert assert_defers_exactly(Source("fp8")) > 0.9


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("fbgemm_fp8", {}, "fbgemm_fp8, which cannot be trained: its layers have no backward"),
        ("awq", {}, "awq, which cannot be trained here"),
        ("exl2", {}, "exl2, which transformers cannot read"),
        ("mxfp4", NF4, "nf4 needs unquantised weights"),
    ],
)
def test_a_quantisation_that_cannot_train_is_refused(method, settings, message, train, llama):
    set_quantization_config(shutil.copytree(llama, "packed"), quant_method=method)
    with pytest.raises(gh.UsageError, match=message):
        train(model="packed", settings=settings)


@pytest.mark.slow
def test_smollm2_learns_reverse_text_with_a_third_of_its_16_bit_linear_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    policy = TrainableModel(
        Source(name, quantization="nf4"), choose_placement("cpu"), LORA, placed=False
    )
    layers = policy.model.model.layers.modules()
    bases = [layer.base_layer for layer in layers if hasattr(layer, "base_layer")]
    held = sum(tensor.nbytes for base in bases for tensor in base.state_dict().values())
    assert held <= sum(2 * base.in_features * base.out_features for base in bases) / 3

    settings = {"quantization": "nf4"}
    result = gh.train("reverse-text", model=name, steps=12, settings=settings, quiet=True)
    assert result.before.rewards["similarity"] < 0.35
    assert result.after.rewards["similarity"] > 0.55
