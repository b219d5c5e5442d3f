"""`model=(model, tokenizer)` trains a copy of the weights in memory."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import grpohub as gh
import multimodal
import tiny
from grpohub.app.arguments import python_request
from grpohub.model.device import choose_placement
from grpohub.model.given_models import saved_for_call
from grpohub.model.quantization import four_bit_layers
from grpohub.model.sources import from_folder
from grpohub.model.trainable import TrainableModel
from grpohub.registry.scope import Scope
from letters import Letters

IDS = torch.tensor([[5, 80, 120, 33, 200]])
SMALL = {"device": "cpu", "batch.prompts": 2, "batch.group_size": 4, "eval.every": 0}


@torch.no_grad()
def changed(folder):
    """A model that differs from the one on disk under its name."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers[0].mlp.down_proj.weight.mul_(-3)
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def loaded(folder):
    source = from_folder(Path(folder).resolve(), Scope())
    return TrainableModel(
        source, choose_placement("cpu", "float32"), frozen=True, placed=False
    ).model


def train(model, settings=(), **arguments):
    arguments = {"steps": 1, "out": "run", "quiet": True, **arguments}
    return gh.train(Letters, model=model, settings={**SMALL, **dict(settings)}, **arguments)


def weights(result):
    return (result.checkpoint / "adapter_model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def trained(folder_of, tmp_path_factory):
    model = changed(folder_of("llama")).train()
    return model, train((model, tiny.tokenizer()), out=tmp_path_factory.mktemp("runs") / "run")


def test_the_weights_in_memory_are_trained_and_not_those_on_disk(trained, llama):
    changed(llama).save_pretrained("changed")
    tiny.tokenizer().save_pretrained("changed")
    assert weights(trained[1]) == weights(train("changed"))
    assert weights(trained[1]) != weights(train(llama, out="on-disk"))


def test_the_users_model_is_left_as_it_was(trained, llama):
    model, fresh = trained[0], changed(llama)
    assert torch.equal(logits(model), logits(fresh))
    assert (repr(model), model.config.to_dict()) == (repr(fresh), fresh.config.to_dict())
    assert model.training and all(p.requires_grad for p in model.parameters())


def test_grpohub_peft_and_an_export_load_the_checkpoint_on_the_given_weights(trained, llama, cli):
    result = trained[1]
    expected = logits(peft.PeftModel.from_pretrained(changed(llama), result.checkpoint))
    assert cli("export", result.path, "--out", "export").code == 0
    by_peft = peft.AutoPeftModelForCausalLM.from_pretrained(result.checkpoint)
    for model in (loaded(result.checkpoint), by_peft, loaded("export")):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


def test_a_moved_run_finds_its_base_and_a_checkpoint_without_it_is_refused(llama):
    result = train(changed(llama))
    expected = logits(loaded(result.checkpoint))
    Path("run").rename("moved")
    assert torch.equal(logits(loaded("moved/checkpoints/step-000001")), expected)
    assert train(changed(llama), out="moved", resume=True, steps=2).metrics[-1]["step"] == 2
    # Another run takes the old place, with other weights.
    train(transformers.AutoModelForCausalLM.from_pretrained(llama))
    shutil.copytree("moved/checkpoints/step-000002", "alone")
    shutil.rmtree("moved")
    with pytest.raises(gh.UsageError, match=r"trained on a model object.*is gone"):
        loaded("alone")


def test_a_moved_run_is_exported_in_its_own_dtype_and_can_start_over(llama, cli):
    model = changed(llama).to(torch.bfloat16)
    first = weights(train(model))
    Path("run").rename("moved")
    assert cli("export", "moved", "--out=export", "--dtype=auto").code == 0
    assert json.loads(Path("export/config.json").read_text())["dtype"] == "bfloat16"
    shutil.rmtree("moved/checkpoints")
    Path("moved/.no-checkpoint-yet").touch()
    assert weights(train(None, out="moved", resume=True)) == first


def test_a_moved_run_that_has_lost_its_base_resumes_with_the_object(trained):
    model, result = trained
    shutil.copytree(result.path, "run", ignore=shutil.ignore_patterns("base-*"))
    assert train((model, tiny.tokenizer()), resume=True, steps=2).metrics[-1]["step"] == 2
    assert len(list(Path("run").glob("base-*/model.safetensors"))) == 1


def test_a_damaged_base_is_refused_until_a_resume_with_the_object_saves_it_again(trained, cli):
    model, result = trained
    shutil.copytree(result.path, "run")
    (file,) = Path("run").glob("base-*/model.safetensors")
    intact = file.read_bytes()
    file.write_bytes(intact[:-400] + bytes(400))
    for command in (["train", "--resume", "--out=run", "--steps=2"], ["export", "run", "--out=m"]):
        assert "model.safetensors is missing or damaged" in cli(*command).err
    assert train((model, tiny.tokenizer()), resume=True, steps=2).metrics[-1]["step"] == 2
    assert file.read_bytes() == intact


def test_a_resume_refuses_other_weights_and_needs_no_object(trained, llama, cli):
    shutil.copytree(trained[1].path, "run")
    with pytest.raises(gh.UsageError, match="did not start from this model object"):
        train(transformers.AutoModelForCausalLM.from_pretrained(llama), resume=True, steps=2)
    assert cli("train", "--resume", "--out", "run", "--steps", 2).code == 0
    assert Path("run/checkpoints/step-000002").exists()


def test_an_evaluation_scores_the_weights_in_memory(llama):
    changed(llama).save_pretrained("changed")
    tiny.tokenizer().save_pretrained("changed")
    replies = [
        [episode.completion_ids for episode in gh.evaluate(Letters, model=model).episodes]
        for model in (changed(llama), "changed", llama)
    ]
    assert replies[0] == replies[1] != replies[2]


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [5, 80]},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_peft_model_is_saved_with_the_logits_that_it_has_in_memory(options, llama):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options)
    model = peft.get_peft_model(changed(llama), config, adapter_name="mine")
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 0.1
    expected = logits(model)
    with saved_for_call(python_request(model=model)) as given:
        found = logits(loaded(given.values["model"]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(logits(model), expected)
    assert not Path(given.values["model"]).exists()


@pytest.mark.long
def test_a_peft_models_own_adapter_is_trained_on(llama):
    def adapted():
        return peft.get_peft_model(changed(llama), peft.LoraConfig(r=2, target_modules=["q_proj"]))

    train(adapted())
    result = train(adapted(), resume=True, steps=2)
    config = json.loads((result.checkpoint / "adapter_config.json").read_text())
    assert (config["r"], config["target_modules"]) == (2, ["q_proj"])
    assert not torch.allclose(logits(loaded(result.checkpoint)), logits(changed(llama)))


class Flipped(torch.nn.SiLU):
    def forward(self, x):
        return -3 * super().forward(x)


def test_a_replaced_layer_is_kept_and_its_checkpoint_loads_on_no_other_model(trained, llama):
    # This computes what `changed` does, with the weights that are on disk.
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.model.layers[0].mlp.act_fn = Flipped()
    result = train(model, {"eval.every": 1})
    found, expected = result.before.episodes, gh.evaluate(Letters, model=trained[0]).episodes
    assert [e.completion_ids for e in found] == [e.completion_ids for e in expected]
    with pytest.raises(gh.UsageError, match="trained on <Python object: LlamaForCausalLM"):
        gh.evaluate(Letters, model=result.path)
    config = json.loads((result.checkpoint / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"].startswith("<Python object")


def test_a_custom_architecture_trains_and_resumes_only_with_the_same_weights(cli):
    model, tokenizer = tiny.recurrent()
    before = logits(model)
    train((model, tokenizer), {"lora.rank": 0})
    assert torch.equal(logits(model), before)
    assert "same objects for model" in cli("train", "--resume", "--out", "run").err
    with pytest.raises(gh.UsageError, match="the weights that it started from"):
        train(tiny.recurrent(), resume=True, steps=2)
    assert train((model, tokenizer), resume=True, steps=2).metrics[-1]["step"] == 2
    with pytest.raises(gh.UsageError, match="vLLM cannot build the custom model"):
        train((model, tokenizer), {"sampling.backend": "vllm"}, out="other")


def test_a_multimodal_model_keeps_its_towers_and_its_processor():
    multimodal.save_model("gemma3", Path("gemma3"), tiny.tokenizer())
    model = transformers.AutoModelForImageTextToText.from_pretrained("gemma3")
    with saved_for_call(python_request(model=model)) as given:
        folder = Path(given.values["model"])
        assert loaded(folder).state_dict().keys() == model.state_dict().keys()
        names = {file.name for file in folder.iterdir()} - {"checksums.json"}
        assert names == {file.name for file in Path("gemma3").iterdir()}


def test_a_run_that_cannot_start_leaves_no_copy_behind(llama):
    with pytest.raises(gh.UsageError, match=r"lora\.targets"):
        train(changed(llama), {"lora.targets": "nothing"})
    with pytest.raises(gh.UsageError, match="server cannot take a model object"):
        train(changed(llama), {"backend": "tinker"})
    assert not Path("run").exists()


def test_what_is_no_usable_model_is_refused_with_advice(llama):
    auto = transformers.AutoModelForCausalLM
    changed(llama).save_pretrained("no-tokenizer")
    resized = changed(llama)
    resized.resize_token_embeddings(400, mean_resizing=False)
    adapted = peft.get_peft_model(changed(llama), peft.LoraConfig(r=2))
    adapted.merge_adapter()
    hooked = changed(llama)
    hooked.lm_head.register_forward_hook(lambda layer, inputs, output: 2 * output)
    for model, advice in [
        (auto.from_config(transformers.LlamaConfig(**tiny.SHAPE)), r"model=\(model, tokenizer\)"),
        (auto.from_pretrained("no-tokenizer"), r"no tokenizer was found.*\(model, tokenizer\)"),
        (resized, "vocabulary was resized"),
        ((tiny.tokenizer(), resized), "`model` takes a name"),
        ((resized, llama), "must be a transformers tokenizer"),
        (resized.model, "AutoModelForCausalLM"),
        (hooked, "lm_head has a hook"),
        (adapted, "merged or disabled"),
        (adapted.get_base_model(), "is no PeftModel"),
        (changed(llama).to("meta"), "meta device"),
    ]:
        with pytest.raises(gh.UsageError, match=advice):
            train(model)


def in_4_bits(folder, **options):
    """In training mode, bitsandbytes computes in the same way on every CPU."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", **options
    )
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, quantization_config=config, device_map="cpu").train()


@pytest.mark.long
def test_a_model_in_4_bits_is_trained_as_it_is(llama):
    model = peft.prepare_model_for_kbit_training(in_4_bits(llama))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2))
    result = train(model, {"optimizer.lr": 0})
    torch.testing.assert_close(logits(loaded(result.checkpoint)), logits(model), atol=1e-3, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("double", [False, True])
def test_4_bit_weights_that_were_repacked_for_the_cpu_are_copied_and_left_as_they_were(double):
    from bitsandbytes.functional import _convert_weight_packed_for_cpu as repack

    shape = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}
    folder = tiny.save_model("llama", "wide", **shape)
    model = in_4_bits(folder, bnb_4bit_use_double_quant=double)
    expected = logits(model)
    packed = [layer.weight for layer in four_bit_layers(model).values()]
    for weight in packed:
        # A CPU with AVX512-BF16 does this at the model's first call in eval mode.
        weight.data, _ = repack(weight.data, weight.quant_state)
    before = [(weight.data.clone(), weight.quant_state.absmax.clone()) for weight in packed]

    result = train(model, {"optimizer.lr": 0})

    # Repacking rounds the scales to bfloat16. The logits reach about 4.
    torch.testing.assert_close(logits(loaded(result.checkpoint)), expected, atol=0.1, rtol=0)
    after = [(weight.data, weight.quant_state.absmax) for weight in packed]
    torch.testing.assert_close(after, before, atol=0, rtol=0)
