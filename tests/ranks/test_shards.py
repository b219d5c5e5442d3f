"""Runs on a model that FSDP2 shards, against the same runs in one process."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import transformers

import grpohub as gh
import letters
import torchrun

RANKS = 3
"""The shards are then uneven, and the last rank has none of a layer's four experts."""
# Adam's default would turn the rounding of a gradient near 0 into a whole step.
STEADY = {
    "optimizer.eps": 1e-4,
    "optimizer.lr": 0.003,
    "optimizer.schedule": "constant",
    "checkpoint.best": False,
    "device": "cpu",
}


def sft(model, steps=2, **settings):
    settings = {**STEADY, "lora.rank": 0, "eval.every": 0, "eval.tasks": 4, **settings}
    return "sft", {"env": "reverse-text", "model": str(model), "steps": steps, "settings": settings}


def grpo(model, **settings):
    settings = {**STEADY, "learner.fsdp": True, "eval.every": 0, **settings}
    env = f"{letters.__file__}:Letters"
    return "train", {"env": env, "model": str(model), "steps": 2, "settings": settings}


def save_adapter_with_embeddings(base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.get_input_embeddings().weight.data[3:20] *= 2
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained("start", save_embedding_layers=True)
    return "start"


def tensors(result):
    files = max(Path(result, "checkpoints").iterdir()).glob("*.safetensors")
    return {f"{f.name}/{k}": v for f in files for k, v in safetensors.torch.load_file(f).items()}


@pytest.mark.long
def test_ranks_read_their_shards_and_save_what_one_process_does(folder_of, llama, read_lines):
    moe = folder_of("qwen3.6")
    adapter = save_adapter_with_embeddings(llama)
    runs = {
        "experts": sft(moe, steps=3),
        "evaluated": sft(llama, **{"eval.every": 1}),
        "merged": sft(adapter),
        "adapter": grpo(adapter, **{"sampling.lag": 1, "kl.weight": 0.1}),
        "taught": grpo(folder_of("moe"), **{"teacher.model": llama}),
    }
    on_ranks = {
        # The ranks are still in step after this one, or the others would not run.
        "full-disk": sft(llama),
        **runs,
        "experts": sft(moe),
        "rounded": grpo(moe, precision="bfloat16", **{"lora.rank": 0, "optimizer.lr": 0.03}),
        "overlap": grpo(llama, **{"sampling.overlap": True}),
        "resumed": ("sft", {"out": "experts", "resume": True, "steps": 3}),
    }
    script = Path(__file__).with_name("sharded_runs.py")
    torchrun.finish(torchrun.start(script, json.dumps(on_ranks), ranks=RANKS))
    notes = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(RANKS)]

    assert "No space left on device" in notes[0]["full-disk"]["error"]
    assert not list(Path("full-disk/checkpoints").iterdir())
    size = transformers.AutoModelForCausalLM.from_pretrained(moe).num_parameters()
    assert size < sum(note["experts"]["read"] for note in notes) < 1.05 * size
    for note in notes:
        assert [name for name in note if "error" in note[name]] == ["full-disk"], note
        assert note["experts"]["read"] < 0.45 * size
        samplers = [note[name].get("samplers", 0) for name in ("experts", "resumed", "evaluated")]
        assert samplers == [0, 0, 3]

    # The second step samples from what a sync has gathered into the fused projections.
    steps = read_lines(Path("rounded/metrics.jsonl"))
    assert [step["staleness/kl"] < 0.01 for step in steps] == [True, True]

    for name, (method, arguments) in runs.items():
        getattr(gh, method)(out=f"one-{name}", quiet=True, **arguments)
        found, expected = tensors(name), tensors(f"one-{name}")
        assert found.keys() == expected.keys()
        for key, tensor in expected.items():
            assert (found[key] - tensor).norm() <= 1e-3 * tensor.norm(), (name, key)
    found, expected = (
        [row["messages"] for row in read_lines(file)]
        for file in (max(Path(run, "eval").iterdir()) for run in ("evaluated", "one-evaluated"))
    )
    assert found == expected
