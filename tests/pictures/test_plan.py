"""The memory plan counts pictures' tokens and the tower."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import grpohub as gh
import looking
import tiny
import vision
from grpohub.config.schema import Settings
from grpohub.memory.estimate import Models, estimate
from grpohub.memory.hardware import GB, Hardware
from grpohub.memory.lengths import TEMPLATE_TOKENS_PER_MESSAGE, TEMPLATE_TOKENS_PER_PROMPT, Lengths
from grpohub.memory.planned_model import PlannedModel
from grpohub.model.multimodal import tower_parameters
from grpohub.types.model_source import Source
from looking import Looking
from vision import picture, user
from vision_episodes import Conversation

LOOKING = f"{looking.__file__}:Looking"
TEMPLATE_TOKENS = TEMPLATE_TOKENS_PER_MESSAGE + TEMPLATE_TOKENS_PER_PROMPT


@pytest.fixture
def plan(cli):
    def run(model, *arguments):
        result = cli("plan", LOOKING, "--model", model, *arguments, "--json")
        assert result.code == 0, result.err
        found = json.loads(result.out)
        lengths = re.findall(r"\d+", found["notes"][0].replace(",", ""))
        return found | {"prompt": int(lengths[0]), "episode": int(lengths[1])}

    return run


@pytest.mark.long
@pytest.mark.parametrize("name", vision.MODELS)
def test_a_plan_has_room_for_the_real_tokens_of_pictures(name, plan, vision_folder_of):
    found = plan(vision_folder_of(name), "--gpu-gb", 8)
    policy = tiny.load_policy(name, vision_folder_of, rank=0)
    prompt = Conversation(policy).prompt(user(picture(0), "What?"))
    later = Conversation(policy).prompt(user("And", picture(10, 16, 56), picture(20, 12, 12)))
    in_prompt, in_later = (sum(s.end - s.start for s in each.images) for each in (prompt, later))
    text = len(policy.tokenizer.encode("What?")) + TEMPLATE_TOKENS
    # Some families put a few more tokens around a picture.
    assert 0 <= found["prompt"] - text - in_prompt <= 10
    assert found["episode"] - found["prompt"] >= in_later + 2 * 4
    assert found["parts"]["tower_workspace"] > 0
    assert found["main_memory"]["image_features"] == 0.5
    assert not any("upper bounds" in note for note in found["notes"])


def test_a_lower_limit_on_pixels_shortens_the_plan(plan, vision_folder_of):
    folder = vision_folder_of("smolvlm")
    whole, small = plan(folder), plan(folder, "--set", "vision.max_pixels=256")
    assert small["prompt"] < whole["prompt"]
    assert small["parts"]["tower_workspace"] * 5 == pytest.approx(whole["parts"]["tower_workspace"])


def test_a_folder_with_only_a_config_is_planned_by_the_pictures_size(plan, vision_folder_of):
    Path("bare").mkdir()
    shutil.copy(vision_folder_of("smolvlm") / "config.json", "bare")
    assert plan("bare")["parts"]["image_features"] > 0


def test_a_plan_refuses_pictures_for_a_text_model(cli, llama):
    result = cli("plan", LOOKING, "--model", llama)
    assert result.code and "reads only text" in result.err


def test_the_plan_at_a_runs_start_counts_the_largest_tasks_picture(vision_folder_of, monkeypatch):
    class Growing(Looking):
        def tasks(self, split):
            return [gh.Task(str(n), [user(picture(n, 8 * n, 8 * n))]) for n in (1, 2, 8, 3)]

    planned = []

    def stop(config, source, hardware, lengths, teachers):
        planned.extend(lengths)
        raise KeyboardInterrupt

    monkeypatch.setattr("grpohub.app.start_plan.read_planner", stop)
    with pytest.raises(KeyboardInterrupt):
        gh.train(Growing, model=vision_folder_of("qwen3-vl"), quiet=True)
    assert planned[0].images.prompt == 64 < planned[0].prompt


def test_each_rank_is_planned_with_the_whole_tower(vision_folder_of):
    policy = tiny.load_policy("smolvlm", vision_folder_of, rank=0)
    tower = sum(parameter.nbytes for parameter in tower_parameters(policy.model))
    models = Models(PlannedModel(Source(str(vision_folder_of("smolvlm")))))
    settings = Settings().updated({"lora.rank": 0, "sampling.backend": "vllm"})
    hardware = replace(Hardware("cuda", "float32", GB), ranks=4)
    found = estimate(models, settings, hardware, Lengths(8, 0), exact="weights")
    assert found.parts["frozen_weights"] == tower
