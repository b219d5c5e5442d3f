"""A run's length in epochs."""

import json
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import grpohub as gh
import letters
from configs import config_of, spec_of
from grpohub.app.grpo_builder import GrpoBuilder
from grpohub.app.sft_builder import SftBuilder
from grpohub.config.derived import steps_for_epochs
from grpohub.rollout.environments import load_tasks
from letters import Letters

SMALL = {"batch.prompts": 8, "batch.group_size": 2, "rollout.max_turns": 1, "eval.every": 0}


class Thirty(Letters):
    defaults = {"epochs": 2}

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"{split} {n}") for n in range(30)]


def envs_of(asked, settings):
    config = config_of(list(asked), settings=settings)
    return config, [load_tasks(spec) for spec in config.envs]


def test_an_epoch_takes_each_task_once_and_a_resume_adds_more(llama, cli, read_lines):
    def tasks_seen():
        files = Path("run/episodes").iterdir()
        return Counter(episode["task_id"] for file in files for episode in read_lines(file))

    gh.train(Letters, model=llama, epochs=1, out="run", settings=SMALL, quiet=True)
    assert tasks_seen() == {f"train{n}": 2 for n in range(16)}
    assert tomllib.loads(Path("run/config.toml").read_text())["steps"] == 2
    assert "has made 2 steps" in cli("train", "--resume", "--out=run", "--epochs=0.5").err
    environment = f"{letters.__file__}:Letters"
    assert cli("train", environment, "--resume", "--out=run", "--epochs=2").code == 0
    assert tasks_seen() == {f"train{n}": 4 for n in range(16)}
    larger = ["--epochs=3", "--set=batch.prompts=16"]
    assert cli("train", environment, "--resume", "--out=run", *larger).code == 0
    assert tasks_seen() == {f"train{n}": 6 for n in range(16)}
    assert "optimizer.lr" in cli("train", "--resume", "--out=run", "--set=learning_rate=1").err


@pytest.mark.parametrize(
    ("asked", "settings", "steps"),
    [
        ([Letters], {"epochs": 1, "batch.prompts": 5}, 4),
        ([Thirty], {"epochs": 0.1, "batch.prompts": 1}, 3),
        ([Thirty], {"batch.prompts": 6}, 10),
        ([Letters, Thirty], {"epochs": 1, "batch.prompts": 2}, 23),
    ],
)
def test_epochs_become_whole_steps(asked, settings, steps):
    config, envs = envs_of(asked, settings)
    assert steps_for_epochs(config.settings, GrpoBuilder(config, envs).epoch_size) == steps


def test_an_sft_epoch_is_the_files_conversations():
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path("data.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 6)
    config, envs = envs_of([Letters], {"epochs": 2, "sft.data": "data.jsonl"})
    assert SftBuilder(config, envs).epoch_size == 6


def test_steps_replace_the_epochs_of_a_file_or_an_environment():
    Path("run.toml").write_text("epochs = 3")
    assert spec_of(Letters, config="run.toml", steps=7).settings.epochs is None
    assert spec_of(Thirty, steps=7).settings.epochs is None


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"epochs": 1, "steps": 2}, "not both"),
        ({"epochs": 0}, "greater than 0"),
        ({"epochs": 1, "difficulty.tasks": 4}, "size of an epoch is unknown"),
    ],
)
def test_a_length_that_makes_no_sense_is_refused(settings, error):
    with pytest.raises(gh.UsageError, match=error):
        gh.train(Letters, settings=settings)
