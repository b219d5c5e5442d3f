"""Adapters that PEFT saved, as the start of a run and as the source of an export."""

import peft
import pytest
import safetensors.torch
import torch
import transformers

import grpohub as gh
import tiny

IDS = torch.arange(3, 20)[None]
NO_EVAL = {"eval.every": 0, "batch.prompts": 1}


def base(folder, added_tokens=0):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if added_tokens:
        model.resize_token_embeddings(tiny.vocabulary() + added_tokens, mean_resizing=False)
    return model


def assert_same_logits(found, expected):
    with torch.no_grad():
        assert tiny.relative_error(found.eval()(IDS).logits, expected.eval()(IDS).logits) < 1e-4


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_the_export_equals_the_checkpoint_when_one_tied_end_trains(target, train, cli, llama):
    settings = {"lora.targets": [target, "q_proj"], "optimizer.warmup": 0, **NO_EVAL}
    result = train(steps=2, settings=settings)
    assert cli("export", result.path, "--out=mine").code == 0
    assert_same_logits(base("mine"), peft.PeftModel.from_pretrained(base(llama), result.checkpoint))


@pytest.mark.parametrize(
    ("added_tokens", "modules_to_save"), [(0, None), (2, None), (2, ["embed_tokens", "lm_head"])]
)
def test_an_adapters_embeddings_tokens_and_template_reach_the_checkpoint_and_the_export(
    added_tokens, modules_to_save, train, cli, llama
):
    model = base(llama, added_tokens)
    model.get_input_embeddings().weight.data[3:20] *= 2
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=modules_to_save, task_type="CAUSAL_LM"
    )
    start = peft.get_peft_model(model, config)
    start.save_pretrained("start", save_embedding_layers=not modules_to_save)
    markup = ["<new>", "<newer>"][:added_tokens]
    tiny.tokenizer(f"HOUSE {tiny.CHATML}", markup).save_pretrained("start")

    result = train(model="start", steps=1, settings={"optimizer.lr": 1e-9, **NO_EVAL})
    assert cli("export", result.path, "--out=mine").code == 0
    checkpoint = peft.PeftModel.from_pretrained(base(llama, added_tokens), result.checkpoint)
    for folder, trained in ((result.checkpoint, checkpoint), ("mine", base("mine"))):
        assert_same_logits(trained, start)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.chat_template.startswith("HOUSE")
        assert len(tokenizer) == tiny.vocabulary() + added_tokens


def test_alpha_and_betas_reach_the_adapter_and_the_optimizer_and_stay_on_resume(train):
    settings = {"lora.alpha": 5, "optimizer.betas": [0.5, 0.75], **NO_EVAL}
    first = train(steps=1, out="run", settings=settings)
    assert peft.PeftConfig.from_pretrained(first.checkpoint).lora_alpha == 5
    state = safetensors.torch.load_file(first.checkpoint / "training.safetensors")
    key = next(key for key in state if "lora_B" in key and key.endswith("exp_avg"))
    # After one step the moments are (1 - 0.5) g and (1 - 0.75) g^2.
    assert tiny.relative_error(state[key].square(), state[f"{key}_sq"]) < 1e-5
    assert len(train(steps=2, out="run", resume=True).metrics) == 2
    with pytest.raises(gh.UsageError, match=r"has lora\.alpha = 5"):
        train(model="run", settings={"lora.alpha": 6})
