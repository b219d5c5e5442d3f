"""`RUN:best` and `RUN:STEP`, wherever a model is named."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import grpohub as gh
import letters
from grpohub.runs.names import find_step
from letters import Letters

FILE = f"{letters.__file__}:Letters"
FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"device": "cpu", "batch.prompts": 1, "batch.group_size": 4, "eval.every": 0}


def falling(scores):
    """An environment whose evaluations of four tasks get about these rewards in turn."""
    remaining = (score + task * score / 100 for score in scores for task in (-3, -1, 1, 3))

    def score(episode):
        return next(remaining) if episode.task.id.startswith("eval") else episode.metrics["share"]

    class Falling(Letters):
        max_turns = 1
        rewards = {"score": gh.Reward(score)}

    return Falling


@pytest.fixture(scope="module")
def original(folder_of, tmp_path_factory):
    """Its best is step 1, and it has checkpoints of steps 1, 2 and 3."""
    settings = SMALL | {"eval.every": 1, "checkpoint.every": 1, "chat.system": "Whisper."}
    out = tmp_path_factory.mktemp("names") / "run"
    env = falling([0.3, 0.9, 0.6, 0.1])
    return gh.train(env, model=folder_of("llama"), settings=settings, out=out, quiet=True).path


@pytest.fixture
def run(original):
    return shutil.copytree(original, Path("run"))


def checkpoint(step, run="run"):
    return Path(f"{run}/checkpoints/step-{step:06d}").resolve()


def settings_of(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def move_best(step, run="run"):
    file = checkpoint(3, run) / "state.json"
    state = json.loads(file.read_text())
    state["training"]["best"]["step"] = step
    file.write_text(json.dumps(state))


def test_the_ways_to_write_a_name(run, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    names = {"run": 3, "run:best": 1, "run/:best": 1, "~/run:2": 2, "run:002/": 2, "run:0": 0}
    for name, step in names.items():
        assert find_step(name).step == find_step(Path(name)).step == step, name
    for other in ("org/model", "llama3:8b", "http://localhost:8000", "m.py:best", "~nobody-here:1"):
        assert find_step(other) is None

    shutil.copytree(run, "run:2")
    assert find_step("run:2").checkpoint == checkpoint(3, "run:2")
    assert find_step("run:2:best").checkpoint == checkpoint(1, "run:2")
    Path("run:best").mkdir()
    assert find_step("run:best") is None
    assert find_step("run/:best").checkpoint == checkpoint(1)


def test_a_name_without_weights_says_what_there_is(run, cli):
    def refusal(name):
        evaluated, exported = cli("eval", FILE, "--model", name), cli("export", name, "--out=m")
        assert (evaluated.code, exported.code) == (2, 2) and evaluated.err.endswith(exported.err)
        return exported.err

    assert "no checkpoint of step 7. It has checkpoints of these steps: 1, 2, 3" in refusal("run:7")
    assert "Write run:best" in refusal("run:last")
    assert "rum is not a run folder" in refusal("rum:best")
    (checkpoint(1) / "adapter_model.safetensors").write_text("")
    assert "step-000001/adapter_model.safetensors" in refusal("run:best")
    shutil.rmtree(checkpoint(1))
    assert "that of step 1, whose checkpoint was removed" in refusal("run:best")
    assert "step 1 was not kept" in cli("plan", FILE, "--model=run", "--gpu-gb=80").err


def test_a_damaged_newest_checkpoint_neither_hides_the_best_nor_is_passed_over(run):
    for step in (3, 2, 1):
        (checkpoint(step) / "state.json").write_text("{")
        assert find_step("run:best").step == 1


def test_old_runs_have_a_best():
    assert find_step(FIXTURES / "format-1:best").step == 2
    # Its only evaluation after training is no higher than the first.
    assert find_step(FIXTURES / "dataset-2ffd439/run:best").step == 0


def test_export_writes_the_named_weights_and_warns_only_of_the_newest(run, cli, llama):
    def exported(name, out):
        done = cli("export", name, "--out", out)
        assert done.code == 0, done.err
        return load_file(f"{out}/model.safetensors"), done.err

    def same(first, second):
        return all(torch.equal(first[key], second[key]) for key in first)

    best, said_of_best = exported("run:best", "best")
    newest, said = exported("run", "newest")
    assert same(best, exported(checkpoint(1), "folder")[0]) and not same(best, newest)
    assert "fell from 0.900 at step 1 to 0.100 at step 3" in said and said.endswith(" run:best\n")
    assert "warning" not in said_of_best
    assert same(exported("run:0", "start")[0], load_file(f"{llama}/model.safetensors"))
    assert "Whisper." in Path("start/chat_template.jinja").read_text()


def test_step_0_is_the_starting_model_with_the_prompts_of_the_run(run, llama, caplog):
    def replies(model, **settings):
        episodes = gh.evaluate(Letters, model=model, settings=settings).episodes
        return [episode.messages for episode in episodes]

    move_best(0)
    assert replies(Path("run:best")) == replies(llama, **{"chat.system": "Whisper."})
    assert "run:best is step 0, the model that the run started from" in caplog.text


@pytest.mark.long
def test_a_resume_keeps_the_checkpoints_that_the_names_meant_at_the_start(run, cli):
    shutil.copytree(run, "wise")
    command = ["train", FILE, "--model=run:best", "--set=teacher.model=wise/:best", "--out=next"]
    command += [*(f"--set={key}={value}" for key, value in SMALL.items()), "--resume"]
    assert cli(*command, "--steps=1").code == 0
    move_best(2)
    move_best(2, "wise")
    done = cli(*command, "--steps=2")
    assert (done.code, Path("next/changes.jsonl").read_text().count("model")) == (0, 0), done.err
    saved = settings_of("next")
    assert saved["model"] == str(checkpoint(1))
    assert saved["teacher"]["model"] == str(checkpoint(1, "wise"))
    assert "model was " in cli("train", "--resume", "--out=next", "--model=run:2").err

    shutil.rmtree(run)
    done = cli(*command, "--steps=3")
    assert (done.code, settings_of("next")["model"]) == (0, saved["model"]), done.err
    assert "has no scored evaluation" in cli("export", "next:best", "--out=model").err


def test_a_run_judges_as_its_export_does(run, cli):
    def verdicts(model):
        judge = {"rewards.judge.model": model, "rewards.judge.verdicts": {"a": 1, "b": 0}}
        evaluation = gh.evaluate(Letters, model="run:0", rewards=["judge"], settings=judge)
        return [episode.reward for episode in evaluation.episodes]

    # An export's template would add the system prompt.
    (config := run / "config.toml").write_text(config.read_text().replace("Whisper.", ""))
    assert cli("export", "run:best", "--out=best").code == 0
    assert verdicts("run:best") == pytest.approx(verdicts("best"), rel=1e-3)
    assert verdicts("run:best") != pytest.approx(verdicts("run:0"), rel=1e-3)


@pytest.mark.long
def test_the_other_commands_and_settings_take_the_names(run, cli, monkeypatch):
    Path("names.toml").write_text(
        f"environment = '{FILE}'\nmodel = 'run:best'\nsteps = 1\nchat.template = 'run:2'\n"
        "batch = {prompts = 1, group_size = 2}\neval.every = 0\n"
    )
    assert cli("check", FILE, "--model=run:best", "--set=difficulty.tasks=2").code == 0
    judge = ["--reward=judge", "--set=rewards.judge.model=run:2"]
    plan = cli("plan", "--config=names.toml", "--gpu-gb=80", *judge)
    assert (plan.code, "not counted" in plan.out) == (0, False), plan.err
    shown = cli("compare", FILE, "--model=run:0", "--model=run:best").out
    assert f"A: run:0 ({run.resolve()}:0)\nB: run:best ({checkpoint(1)})\n" in shown
    Path("data.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 4)
    assert cli("sft", "--config=names.toml", "--data=data.jsonl", "--out=sft").code == 0
    saved = settings_of("sft")
    assert (saved["model"], saved["chat"]["template"]) == (str(checkpoint(1)), str(checkpoint(2)))

    # The best moves after each of the study's runs.
    monkeypatch.setattr(
        "grpohub.tools.study.running._warn_of_missing_metrics", lambda *_: move_best(2)
    )
    Path("study.toml").write_text('base = "names.toml"\nseeds = [0, 1]\n[arms.a]\n[arms.b]\n')
    done = cli("study", "study.toml", "--out=study")
    models = [settings_of(folder)["model"] for folder in Path("study").glob("*/seed-*")]
    assert (done.code, models) == (0, [str(checkpoint(1))] * 4), done.err


def test_the_end_of_a_run_names_the_best_if_it_fell(llama, capsys):
    settings = SMALL | {"eval.every": 1, "checkpoint.metric": "eval/rewards/score"}
    arguments = {"model": llama, "out": "my run"}
    gh.train(falling([0.3, 0.9, 0.1]), steps=2, settings=settings, **arguments)
    said = "fell from 0.900 at step 1 to 0.100 at step 2. To use the best checkpoint: 'my run:best'"
    assert f"The eval/rewards/score {said}" in capsys.readouterr().err
