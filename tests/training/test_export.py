import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import grpohub as gh
from letters import Letters

QUICK = {"eval.every": 0, "batch.prompts": 1, "batch.group_size": 4, "optimizer.warmup": 0}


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
    assert f"| 3 | {result.after.reward:.3f} |" in card and "earlier run" not in card
    for file in Path("models/mine").iterdir():
        assert not any(path.encode() in file.read_bytes() for path in (llama, str(Path.cwd()))), (
            file
        )


def test_it_overwrites_nothing_and_refuses_what_others_cannot_load(train, cli, install):
    install("tiny-models", "[grpohub.models]\nplugin = tiny:recurrent\n")
    result = train(model="plugin", steps=1)
    assert "not an empty folder" in cli("export", result.path, "--out=runs").err
    assert "plugin's own architecture" in cli("export", result.checkpoint, "--out=new").err
    assert "Did you mean a run inside it" in cli("export", "runs", "--out=new").err
    assert not Path("new").exists()


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
def test_another_dtype_is_the_float32_export_rounded_once(rank, train, cli, llama):
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(shutil.copytree(llama, "base"), dtype=torch.bfloat16).save_pretrained("base")
    result = train(model="base", steps=1, settings={"lora.rank": rank, **QUICK})
    assert cli("export", result.path, "--out=default").code == 0
    exact = load("default")
    assert exact.dtype == torch.float32
    for name, dtype in (("auto", torch.bfloat16), ("float16", torch.float16)):
        assert cli("export", result.path, f"--out={name}", f"--dtype={name}").code == 0
        assert load(name).dtype == dtype
        for key, tensor in safetensors.torch.load_file(f"{name}/model.safetensors").items():
            assert tensor.dtype == dtype and torch.equal(tensor, exact.get_parameter(key).to(dtype))
    assert "The weights are bfloat16" in Path("auto/README.md").read_text()
    assert cli("export", result.path, "--out=new", "--dtype=int8").code == 2


@pytest.mark.parametrize(("lr", "warns"), [(1e-5, True), (0.05, False)])
def test_it_warns_if_16_bits_round_the_update_away(lr, warns, train, cli):
    result = train(steps=1, settings={"optimizer.lr": lr, **QUICK})
    done = cli("export", result.path, "--out=mine", "--dtype=bfloat16")
    assert done.code == 0
    assert ("rounds much of the LoRA update away" in done.err) == warns
