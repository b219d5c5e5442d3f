"""Pictures under torchrun, where each rank has the whole tower."""

import json
from pathlib import Path

import pytest
import safetensors.torch

import grpohub as gh
import looking
import tiny
import torchrun
import vision
from grpohub.backends.distributed import pickle_for_ranks
from looking import Looking
from vision_episodes import TURNS, scripted


@pytest.mark.long
def test_a_rank_with_pictures_and_one_without_give_the_gradient_of_one_process(vision_folder_of):
    folders = {name: str(vision_folder_of(name)) for name in vision.MODELS}
    script = Path(__file__).with_name("image_gradients.py")
    torchrun.finish(torchrun.start(script, json.dumps(folders)))
    rows = json.loads(Path("gradients.json").read_text())
    assert len(rows) == 4 * len(folders)
    for row in rows:
        assert sorted(row["encoded"]) == [0, 3], row
        # One process then sums its gradients in bfloat16, and the ranks sum theirs in float32.
        rounds_more = row["precision"] == "bfloat16" and row["case"].endswith("rank 0")
        assert row["gradient"] < (2**-7 if rounds_more else 1e-5), row


@pytest.mark.long
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "all-weights"])
def test_a_run_on_two_ranks_saves_the_weights_of_one_process(rank, vision_folder_of):
    model = vision_folder_of("qwen3-vl")
    # Adam's default would turn the rounding of a gradient near 0 into a whole step.
    settings = {"device": "cpu", "lora.rank": rank, "optimizer.eps": 1e-4, "optimizer.lr": 0.003}
    gh.train(Looking, model=model, steps=2, out="one", settings=settings, quiet=True)
    flags = [f"--model={model}", "--steps=2", *(f"--set={k}={v}" for k, v in settings.items())]
    env = f"{looking.__file__}:Looking"
    torchrun.finish(torchrun.start("-m", "grpohub", "train", env, "--out=two", *flags))
    one, two = (
        safetensors.torch.load_file(next(Path(run).glob("checkpoints/*2/*model.safetensors")))
        for run in ("one", "two")
    )
    assert one.keys() == two.keys()
    for key, tensor in one.items():
        assert (two[key] - tensor).norm() <= 1e-3 * tensor.norm(), key


def test_a_group_sends_each_picture_to_the_ranks_once(vision_folder_of):
    policy = tiny.load_policy("smolvlm", vision_folder_of, max_pixels=700)
    group = [scripted(policy, TURNS, reply=f"reply {n}") for n in range(8)]
    message = pickle_for_ranks([group])
    assert [message.count(span.image.data) for span in group[0].branches[-1].input.images] == [
        1
    ] * 3
