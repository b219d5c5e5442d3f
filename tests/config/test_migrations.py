"""A stored run keeps its behaviour when a default changes."""

import json
import shutil
from pathlib import Path

import pytest

from grpohub.runs import migrations
from grpohub.runs.migrations import read_settings

FIXTURE = Path(__file__).parents[1] / "fixtures/dataset-2ffd439"
"""A mix of two datasets, as the release wrote it. It must never be made anew."""


@pytest.fixture
def old_run(install):
    install("tiny-models", "[grpohub.models]\ntiny = tiny:recurrent\n")
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("/tmp/quiz", str(Path.cwd())))


def prompts(path):
    episodes = map(json.loads, Path(path).read_text().splitlines())
    return [(row["env"], row["task_id"], row["messages"][:-1]) for row in episodes]


def test_a_released_dataset_run_resumes_with_its_prompts_and_its_split(old_run, cli):
    held_out = prompts("run/eval/step-000001.jsonl")
    for steps in (2, 3):
        done = cli("train", "--resume", "--out=run", f"--steps={steps}")
        assert done.code == 0, done.err
        assert prompts(f"run/eval/step-00000{steps}.jsonl") == held_out
        for _, _, messages in prompts(f"run/episodes/step-00000{steps}.jsonl"):
            assert [message["content"][:8] for message in messages] == ["Who won "]
    assert "env.version" not in Path("run/changes.jsonl").read_text()


def test_only_a_runs_own_file_is_migrated_and_its_values_win(monkeypatch):
    monkeypatch.setattr(migrations, "RUN_WIDE", {"optimizer.clip": 0})
    monkeypatch.setitem(migrations.BY_ENVIRONMENT, "svg", {"env.example": False, "env.level": 3})
    config = Path("config.toml")
    config.write_text('environment = "grpohub/svg"\n[env]\nlevel = 1\n')
    assert read_settings(config) == {"environment": "grpohub/svg", "env": {"level": 1}}
    Path("run.json").write_text("{}")
    assert read_settings(config) == {
        "environment": "grpohub/svg",
        "env": {"example": False, "level": 1},
        "optimizer": {"clip": 0},
    }


def test_a_released_runs_settings_file_gives_the_tasks_that_the_run_had(old_run, cli):
    done = cli("eval", "--config=run/config.toml", "--solve", "--out=again")
    assert done.code == 0, done.err
    assert prompts("again/episodes.jsonl") == prompts("run/eval/step-000001.jsonl")
    done = cli("train", "--config=run/config.toml", "--resume", "--out=run", "--steps=2")
    assert done.code == 0, done.err
