from pathlib import Path

import pytest
import torch

import grpohub as gh
import tiny
from grpohub.model.device import choose_placement
from grpohub.model.trainable import TrainableModel
from grpohub.types.model_source import Source

RECIPES = Path(__file__).parents[2] / "docs/recipes"


@pytest.fixture
def build(hrm):
    from grpohub_hrm.model import build

    return build


@torch.no_grad()
def test_no_token_sees_a_later_one(build):
    model, ids = build()[0], torch.randint(99, (1, 12))
    assert tiny.relative_error(model(ids[:, :5]).logits, model(ids).logits[:, :5]) < 1e-5


def test_the_modules_take_turns_and_only_their_last_updates_get_a_gradient(build):
    body, calls = build()[0].recurrence, []
    body.config.cycles, body.config.low_updates = 2, 3
    for name in ("low", "high"):
        getattr(body, name).register_forward_hook(
            lambda _, given, state, name=name: calls.append((name, given[0], state))
        )
    x = body.embedding(ids := torch.tensor([[7, 8, 9]]))
    assert body(ids).last_hidden_state is calls[-1][2]
    assert [name for name, _, _ in calls] == 2 * ["low", "low", "low", "high"]
    assert [state.requires_grad for _, _, state in calls] == 6 * [False] + 2 * [True]
    states = dict(zip(("low", "high"), body.starts, strict=True))
    for name, given, state in calls:
        assert torch.allclose(given, states["low"] + states["high"] + x * (name == "low"))
        states[name] = state


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_runs_on_a_prefix_tree_and_every_weight_learns(build, device, precision):
    network = TrainableModel(Source("hrm", build), choose_placement(device, precision)).network
    assert network.no_tree is None
    network.call(torch.tensor([[7, 8, 9]], device=device)).logits.float().square().sum().backward()
    assert all(p.grad is not None and p.grad.any() for p in network.model.parameters())


def test_its_vocabulary_keeps_ascii_text_whole(build):
    tokenizer, text = build()[1], "Goal: 2 left, 1 up. Wall: left.\nZebra ~ 42"
    assert tokenizer.decode(tokenizer.encode(text)) == text and len(tokenizer) < 200
    assert len(tokenizer.encode("Goal: 2 left")) == 4


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_it_trains_by_name_and_its_checkpoint_loads(hrm, device):
    settings = {"lora.rank": 0, "optimizer.lr": 3e-3, "eval.tasks": 4, "device": device}
    settings |= {"batch.prompts": 2, "precision": "float32", "optimizer.schedule": "constant"}
    warm = gh.sft("gridworld", model="hrm", steps=15, settings=settings, quiet=True)
    assert warm.before.metrics["unreadable"] > 5 and warm.after.metrics["unreadable"] == 0
    run = gh.train("gridworld", model=warm.path, steps=2, settings=settings, quiet=True)
    assert run.before.episodes == warm.after.episodes
    assert max(row["staleness/kl"] for row in run.metrics[1:]) < 1e-6


@pytest.mark.slow
def test_its_recipe_learns_the_grid_world(hrm):
    warm = gh.sft(config=RECIPES / "gridworld-hrm-sft.toml", quiet=True)
    run = gh.train(config=RECIPES / "gridworld-hrm-grpo.toml", model=warm.path, quiet=True)
    assert run.before.metrics["success"] < 0.6 and run.after.metrics["success"] >= 0.8
