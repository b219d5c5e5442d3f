from pathlib import Path

import pytest
import torch
import transformers

import grpohub as gh
from letters import Letters


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
def test_the_export_is_a_plain_model_that_equals_the_run(rank, train, cli, llama):
    result = train(settings={"lora.rank": rank, "optimizer.lr": 0.05, "optimizer.warmup": 0})
    assert cli("export", result.path, "--out=models/mine").code == 0
    ids = torch.arange(3, 20)[None]
    exported, trained, base = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
        for folder in ("models/mine", result.checkpoint, llama)
    )
    assert torch.allclose(exported, trained, atol=1e-4) and not torch.allclose(base, trained)
    assert not list(Path("models/mine").glob("adapter*"))
    assert gh.evaluate(Letters, model="models/mine", settings={"device": "cpu"}) == result.after
    card = Path("models/mine/README.md").read_text()
    assert f"| 3 | {result.after.reward:.3f} |" in card and llama not in card


def test_it_overwrites_nothing_and_refuses_what_others_cannot_load(train, cli, install):
    install("tiny-models", "[grpohub.models]\nplugin = tiny:recurrent\n")
    result = train(model="plugin", steps=1)
    assert "not an empty folder" in cli("export", result.path, "--out=runs").err
    assert "plugin's own architecture" in cli("export", result.checkpoint, "--out=new").err
    assert "Did you mean a run inside it" in cli("export", "runs", "--out=new").err
    assert not Path("new").exists()
