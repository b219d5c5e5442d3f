"""Reading and writing a model one tensor at a time, against transformers, which does it whole."""

import shutil
import weakref
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import grpohub as gh
import tiny
from deferred_models import assert_defers_exactly
from grpohub.model import deferred, saving
from grpohub.model.deferred_loading import _Checkpoint
from grpohub.model.loading import load_base
from grpohub.model.trainable import Lora
from grpohub.types.model_source import Source

LORA = Lora(4, 8, "all-linear", seed=0)
load = transformers.AutoModelForCausalLM.from_pretrained


def load_deferred(folder):
    return load_base(Source(str(folder)), torch.float32, False, defers=True)[0]


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def assert_streams_exactly(folder):
    assert assert_defers_exactly(Source(str(folder))) > 0.9
    load_base(Source(str(folder)), torch.float32, False)[0].save_pretrained("whole")
    model = load_deferred(folder)
    saving.save_pretrained(model, Path("streamed"), saving.model_tensors(model, {}))
    assert files_of("streamed") == files_of("whole")


@pytest.mark.parametrize("name", ["llama", "moe", "qwen3.6", "gpt-oss"])
def test_a_model_reads_and_writes_as_in_transformers(name, folder_of):
    assert_streams_exactly(folder_of(name))


@pytest.mark.parametrize("name", ["gemma4", "mistral3"])
def test_a_vision_model_reads_and_writes_as_in_transformers(name, vision_folder_of):
    assert_streams_exactly(vision_folder_of(name))


def test_stored_tensors_that_transformers_splits_read_and_write_as_there():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 8}
    config = transformers.HrmTextConfig(vocab_size=tiny.vocabulary(), num_hidden_layers=1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("fused")
    tiny.tokenizer().save_pretrained("fused")
    assert any("qkv" in key for key in safetensors.torch.load_file("fused/model.safetensors"))
    assert_streams_exactly("fused")


@pytest.mark.parametrize(("name", "precision"), [("moe", "float32"), ("llama", "bfloat16")])
def test_a_new_adapter_has_the_values_that_it_has_on_a_whole_model(name, precision, folder_of):
    assert assert_defers_exactly(Source(str(folder_of(name))), LORA, precision) > 0.7


@pytest.mark.parametrize(
    ("name", "options", "unread"),
    [
        ("moe", {"target_modules": "all-linear"}, 0.7),
        ("llama", {"target_modules": ["q_proj", "lm_head"], "use_dora": True}, 0.4),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}, 0.6),
        ("llama", {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}, 0),
    ],
    ids=["experts", "dora", "whole-modules", "pissa"],
)
def test_a_saved_adapter_loads_and_merges_as_on_a_whole_model(name, options, unread, folder_of):
    adapter = peft.get_peft_model(load(folder_of(name)), peft.LoraConfig(r=2, **options))
    for parameter in adapter.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapter.save_pretrained("adapter", save_embedding_layers=False)
    source = Source(str(folder_of(name)), adapter=Path("adapter"))
    assert assert_defers_exactly(source, LORA) >= unread
    assert assert_defers_exactly(source) >= unread


@pytest.mark.parametrize("head_factor", [1, 2], ids=["equal", "unequal"])
def test_a_pickled_checkpoint_with_both_tied_tensors_reads_as_in_transformers(head_factor, llama):
    state = load(shutil.copytree(llama, "pickled")).state_dict()
    state["lm_head.weight"] = head_factor * state["lm_head.weight"]
    torch.save(state, "pickled/pytorch_model.bin")
    Path("pickled/model.safetensors").unlink()
    assert assert_defers_exactly(Source("pickled")) > 0.4


@pytest.mark.parametrize("change", [lambda tensor: None, lambda tensor: tensor[1:]])
def test_a_missing_or_misshapen_tensor_is_refused(change, llama):
    file = shutil.copytree(llama, Path("broken")) / "model.safetensors"
    tensors = safetensors.torch.load_file(f"{llama}/model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(gh.UsageError, match=r"lacks 1 of the weights|could not be loaded"):
        load_deferred("broken")


def test_rows_of_the_experts_read_only_those_experts(folder_of, monkeypatch):
    experts = load_deferred(folder_of("moe")).model.layers[0].mlp.experts
    read = []
    mapped = _Checkpoint._mapped
    monkeypatch.setattr(
        _Checkpoint, "_mapped", lambda s, keys: read.extend(keys) or mapped(s, keys)
    )
    deferred.reader_of(experts.gate_up_proj)(slice(2, 3))
    assert read == [f"model.layers.0.mlp.experts.2.{x}_proj.weight" for x in ("gate", "up")]


def test_a_large_model_is_written_in_several_files_with_one_matrix_in_memory(llama, monkeypatch):
    alive = weakref.WeakSet()
    counts = []
    read = _Checkpoint.read

    def counted(*arguments):
        alive.add((tensor := read(*arguments)).untyped_storage())
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(_Checkpoint, "read", counted)
    model = load_deferred(llama)
    counts.clear()
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 50_000)
    saving.save_pretrained(model, Path("split"), saving.model_tensors(model, {}))
    assert len(counts) == 15 and len(set(counts)) == 1
    assert len(list(Path("split").glob("model-*.safetensors"))) == 3
    torch.testing.assert_close(load("split").state_dict(), load(llama).state_dict(), rtol=0, atol=0)
