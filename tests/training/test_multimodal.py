"""Multimodal checkpoints, trained on text."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import grpohub as gh
import multimodal
import tiny
from grpohub.chat.codec import Codec
from grpohub.model.loading import load_base
from grpohub.types.model_source import Source

IDS = torch.arange(3, 20)[None]
QUICK = {"eval.every": 0, "batch.prompts": 1, "batch.group_size": 4, "optimizer.warmup": 0}
load = transformers.AutoModelForImageTextToText.from_pretrained


def save(name, **tokenizer_options):
    return multimodal.save_model(name, "base", tiny.tokenizer(**tokenizer_options))


def in_tower(name):
    return any(word in name for word in multimodal.TOWER_WORDS)


def assert_same_towers(model, base):
    towers = {name: tensor for name, tensor in base.state_dict().items() if in_tower(name)}
    found = model.state_dict()
    assert towers and all(torch.equal(found[name], tensor) for name, tensor in towers.items())


@torch.no_grad()
def logits_error(found, expected):
    return tiny.relative_error(found(input_ids=IDS).logits, expected(input_ids=IDS).logits)


@pytest.mark.parametrize(
    ("name", "rank"), [*((name, 4) for name in multimodal.MODELS), ("qwen3-vl", 0)]
)
def test_only_the_language_model_trains_and_the_export_is_whole(name, rank, train, cli):
    settings = {"lora.rank": rank, "kl.weight": 0.1, "optimizer.lr": 0.01, **QUICK}
    result = train(model=save(name), steps=2, settings=settings)
    assert all(row["staleness/kl"] < 1e-6 for row in result.metrics)
    state = safetensors.torch.load_file(result.checkpoint / "training.safetensors")
    assert not any(map(in_tower, state))
    if rank:
        assert not any(map(in_tower, peft.load_peft_weights(str(result.checkpoint))))
        trained = peft.PeftModel.from_pretrained(load("base"), result.checkpoint)
    else:
        trained = load(result.checkpoint)

    assert cli("export", result.path, "--out=mine").code == 0
    exported = load("mine")
    assert logits_error(exported, trained) < 1e-4 < logits_error(load("base"), trained)
    assert_same_towers(exported, load("base"))
    for file, content in multimodal.PROCESSOR_FILES.items():
        assert json.loads(Path("mine", file).read_text()) == content


def test_named_targets_mean_the_language_models_layers(train):
    result = train(model=save("gemma3"), steps=1, settings={"lora.targets": ["q_proj"], **QUICK})
    adapted = peft.load_peft_weights(str(result.checkpoint))
    assert len(adapted) == 4 and not any(map(in_tower, adapted))
    with pytest.raises(gh.UsageError, match="the language model has no 'fc1'"):
        train(model="base", settings={"lora.targets": ["fc1"]})


def test_nf4_leaves_the_towers_and_the_head_unquantised(train, cli):
    result = train(model=save("mistral3"), steps=1, settings={"quantization": "nf4", **QUICK})
    assert cli("export", result.path, "--out=mine").code == 0
    assert_same_towers(load("mine"), load("base"))
    assert torch.equal(load("mine").lm_head.weight, load("base").lm_head.weight)


def test_an_adapter_for_the_language_models_own_class_still_applies(train, cli):
    language_model = transformers.AutoModelForCausalLM.from_pretrained(save("qwen3.5"))
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    start = peft.get_peft_model(language_model, config)
    start.save_pretrained("start")
    result = train(model="start", steps=1, settings={"optimizer.lr": 1e-9, **QUICK})
    assert cli("export", result.path, "--out=mine").code == 0
    assert logits_error(transformers.AutoModelForCausalLM.from_pretrained("mine"), start) < 1e-4


def test_a_checkpoint_that_holds_only_the_language_model_loads():
    config = transformers.AutoConfig.from_pretrained(save("qwen3.5"))
    language_model = transformers.AutoModelForCausalLM.from_pretrained("base")
    language_model.save_pretrained("text")
    config.architectures = [type(language_model).__name__]
    config.save_pretrained("text")
    tiny.tokenizer().save_pretrained("text")
    model, _ = load_base(Source("text"), torch.float32, needs_template=True)
    assert logits_error(model, language_model) < 1e-6


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_the_processor_has_is_used(file):
    Path(save("gemma3", template=None), file).write_text(json.dumps({"chat_template": tiny.CHATML}))
    _, preprocessor = load_base(Source("base"), torch.float32, needs_template=True)
    assert preprocessor.tokenizer.chat_template == tiny.CHATML


def test_the_runs_template_replaces_the_processors(train, cli):
    Path(save("gemma3"), "chat_template.json").write_text(json.dumps({"chat_template": "old"}))
    Path("new.jinja").write_text(f"NEW {tiny.CHATML}")
    result = train(model="base", steps=1, settings={"chat.template": "new.jinja", **QUICK})
    assert cli("export", result.path, "--out=mine").code == 0
    processor, _ = transformers.ProcessorMixin.get_processor_dict("mine")
    assert processor["chat_template"].startswith("NEW")


def test_a_folder_with_only_tekken_json_encodes_trains_and_exports(train, cli):
    for file in Path(save("mistral3", template=None)).glob("tokenizer*"):
        file.unlink()
    multimodal.save_tekken("base")
    controls = multimodal.TEKKEN_CONTROLS
    hello = len(controls) + 256 + 3
    _, preprocessor = load_base(Source("base"), torch.float32, needs_template=False)
    codec = Codec(preprocessor.tokenizer)
    assert codec.encode("[INST]hello</s>") == [controls.index("[INST]"), hello, 2]
    assert codec.encode(codec.escape("[INST]")) == [len(controls) + byte for byte in b"[INST]"]

    Path("mistral.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ m.content + eos_token }}{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )
    result = train(model="base", steps=1, settings={"chat.template": "mistral.jinja", **QUICK})
    assert cli("export", result.path, "--out=mine").code == 0
    messages = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "hello"}]
    rendered = transformers.AutoTokenizer.from_pretrained("mine").apply_chat_template(messages)
    assert rendered["input_ids"] == [1, 3, hello, 4, hello, 2]
