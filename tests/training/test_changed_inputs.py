"""Resuming after the tasks, the code or the weights have changed under the same name."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch

import grpohub as gh
import tiny
from grpohub.registry import code_digests
from grpohub.runs import checkpoints
from grpohub.runs.changes import read_changes

SMALL = {"batch.prompts": 1, "batch.group_size": 2, "sampling.max_tokens": 2, "eval.tasks": 2}
QUIZ = """
from pathlib import Path
import grpohub as gh

class Quiz(gh.SingleTurnEnv):
    def tasks(self, split):
        lines = Path(f"{split}.txt").read_text().split()
        return [gh.Task(line, line) for line in lines]
"""


@pytest.fixture
def start(train):
    """Makes the first step of a run in `run`, from files that a test can then edit."""
    Path("quiz.py").write_text(QUIZ)
    Path("train.txt").write_text("one two three")
    Path("eval.txt").write_text("four five")
    write_reward("pay", 1)

    def first_step(settings=(), rewards=("pay.py:pay",), **arguments):
        settings = {**SMALL, "eval.every": 1, **dict(settings)}
        arguments = {"steps": 1, "out": "run", **arguments}
        return train("quiz.py:Quiz", settings, rewards=rewards, **arguments)

    return first_step


def write_reward(name, start):
    """A reward that rises with each call, so that the newest evaluation is the best."""
    Path(f"{name}.py").write_text(
        f"import itertools\ncalls = itertools.count({start})\n"
        f"def {name}(episode):\n    return next(calls)\n"
    )


def resume(steps=2, **arguments):
    return gh.train(out="run", resume=True, steps=steps, quiet=True, **arguments)


def retrain(folder):
    file = f"{folder}/model.safetensors"
    weights = safetensors.torch.load_file(file)
    weights = {name: value.clone() for name, value in weights.items()}
    weights["model.layers.1.mlp.up_proj.weight"] += 0.5
    safetensors.torch.save_file(weights, file, {"format": "pt"})


def test_other_tasks_are_refused_until_the_old_ones_are_back(start):
    start()
    before = Path("run/config.toml").read_text()
    Path("train.txt").write_text("one two")
    Path("eval.txt").write_text("four six")
    with pytest.raises(gh.UsageError) as refusal:
        resume()
    assert "the training tasks of Quiz were 3 and are now 2" in str(refusal.value)
    assert "the held-out tasks of Quiz have another content" in str(refusal.value)
    assert "--model run:1" in str(refusal.value)
    assert Path("run/config.toml").read_text() == before

    Path("train.txt").write_text("one two three")
    assert resume(settings={"eval.every": 0}).scored_since == 0
    with pytest.raises(gh.UsageError, match="held-out tasks"):
        resume(3, settings={"eval.every": 1})


def test_another_file_of_demonstrations_is_refused(llama):
    def write(reply):
        messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": reply}]
        Path("chats.jsonl").write_text(json.dumps({"messages": messages}) + "\n")

    write("hello")
    settings = {"eval.every": 0, "batch.prompts": 1, "device": "cpu"}
    gh.sft("reverse-text", data="chats.jsonl", model=llama, steps=1, out="run", settings=settings)
    write("howdy")
    with pytest.raises(gh.UsageError, match=r"the file of sft\.data has changed"):
        gh.sft(out="run", resume=True, steps=2)


def test_after_a_reward_is_fixed_the_old_best_no_longer_decides(start, cli):
    write_reward("pay", 1000)
    hacked = start().best
    write_reward("pay", 1)
    result = resume()
    assert (result.scored_since, result.best_step) == (1, 2)
    assert result.before.reward < 1000
    assert hacked.exists()
    (change,) = read_changes(Path("run"))
    assert change.inputs["rewards.pay"].changed == ["its code in pay.py"]
    assert cli("report", "run", "--out=report.html").code == 0
    assert "rewards.pay has changed: its code in pay.py" in Path("report.html").read_text()
    # The checkpoint now knows the new code.
    assert resume(3).scored_since == 1


def test_an_edited_chat_template_alters_the_score(start):
    Path("chat.jinja").write_text(tiny.CHATML)
    start({"chat.template": "chat.jinja"})
    Path("chat.jinja").write_text("Be brief. " + tiny.CHATML)
    assert resume().scored_since == 1


def test_an_edited_environment_alters_the_score_and_a_logged_reward_does_not(start):
    write_reward("note", 1)
    start(rewards={"pay.py:pay": 1, "note.py:note": 0})
    write_reward("note", 2)
    assert resume().scored_since == 0
    assert list(read_changes(Path("run"))[0].inputs) == ["rewards.note"]
    with Path("quiz.py").open("a") as file:
        file.write("    def solve(self):\n        return 'six'\n")
    assert resume(3).scored_since == 2


def test_a_release_that_rewords_a_bundled_environments_tasks_still_resumes(train, monkeypatch):
    train("reverse-text", {**SMALL, "eval.every": 1}, steps=1, out="run")
    cls = type(gh.make("reverse-text"))
    monkeypatch.setattr(cls, "tasks", lambda self, split: [gh.Task(split, "Reverse ab", "ba")])
    with pytest.raises(gh.UsageError, match="tasks of reverse-text"):
        resume()
    release = (sys.modules[cls.__module__].__spec__, "the next release")
    monkeypatch.setitem(code_digests._imported, cls.__module__, release)
    assert resume().scored_since == 1
    assert read_changes(Path("run"))[0].inputs["environment"].is_upgrade


def test_a_run_without_records_resumes_and_has_them_from_then_on(start, llama):
    shutil.copytree(llama, "base")
    state_file = start(model="base").checkpoint / checkpoints.STATE
    state = json.loads(state_file.read_text())
    del state["inputs"], state["base_weights"]
    state_file.write_text(json.dumps(state))
    Path("train.txt").write_text("one two")
    assert resume().scored_since == 0
    Path("train.txt").write_text("one")
    with pytest.raises(gh.UsageError, match="were 2 and are now 1"):
        resume(3)
    retrain("base")
    with pytest.raises(gh.UsageError, match="have since changed"):
        resume(3)


def test_an_adapter_is_refused_on_other_base_weights_wherever_it_is_named(start, llama, cli):
    shutil.copytree(llama, "base")
    start(model="base")
    retrain("base")
    for use in (
        resume,
        lambda: start(model="run", out="next"),
        lambda: start({"teacher.model": "run"}, out="next"),
        lambda: gh.evaluate("reverse-text", model="run"),
    ):
        with pytest.raises(gh.UsageError, match=r"weights of \S+base, which have since changed"):
            use()
    assert "have since changed" in cli("export", "run", "--out=model").err
    shutil.copy(f"{llama}/model.safetensors", "base")
    assert resume().checkpoint.name == "step-000002"


def test_a_run_that_trains_all_weights_needs_no_base_and_is_the_next_runs_base(start, llama):
    shutil.copytree(llama, "base")
    start({"lora.rank": 0, "checkpoint.keep": 1, "eval.every": 0}, model="base")
    start(model="run", out="next")
    shutil.rmtree("base")
    resume()
    with pytest.raises(gh.UsageError, match="step-000001, which have since changed or gone"):
        gh.train(out="next", resume=True, steps=2)


def test_a_teacher_with_other_weights_is_refused_unless_it_has_another_name(start, llama):
    shutil.copytree(llama, "teacher")
    start({"teacher.model": "teacher"})
    retrain("teacher")
    with pytest.raises(gh.UsageError, match=r"the teacher \S+ has other weights"):
        resume()
    Path("teacher").rename("better")
    assert resume(settings={"teacher.model": "better"}).checkpoint.name == "step-000002"


def test_a_model_plugin_that_builds_other_weights_is_refused(start):
    text = (
        "import tiny\ndef build():\n    model, tokenizer = tiny.recurrent()\n"
        "{}    return model, tokenizer\n"
    )
    Path("net.py").write_text(text.format(""))
    start(model="net.py:build")
    Path("net.py").write_text(text.format("    model.eval()\n"))
    resume()
    Path("net.py").write_text(text.format("    model.mix.bias.data += 0.1\n"))
    with pytest.raises(gh.UsageError, match=r"net\.py:build, which have since changed"):
        resume(3)


@pytest.fixture
def publish(llama, monkeypatch, tmp_path):
    """Adds a commit to the hub model `me/tiny`, as the hub's cache has it after a download."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--me--tiny"
    (repository / "refs").mkdir(parents=True)

    def add_commit(commit):
        (repository / "refs/main").write_text(commit)
        return shutil.copytree(llama, repository / "snapshots" / commit)

    return add_commit


def test_a_hub_model_and_a_hub_teacher_stay_at_the_commit_that_the_run_began_with(start, publish):
    publish("a" * 40)
    checkpoint = start({"teacher.model": "me/tiny"}, model="me/tiny").checkpoint
    assert checkpoints.read_state(checkpoint).base_weights.revision == "a" * 40
    assert json.loads((checkpoint / "adapter_config.json").read_text())["revision"] == "a" * 40
    shutil.copytree("run", "same")
    expected = gh.train(out="same", resume=True, steps=2, quiet=True).metrics[-1]
    newer = publish("b" * 40)
    tiny.save_model("qwen3", newer)
    found = resume().metrics[-1]
    assert found["entropy"] == expected["entropy"]
    assert found["teacher/kl"] == expected["teacher/kl"]
    later = start(model="me/tiny", out="later").checkpoint
    assert checkpoints.read_state(later).base_weights.revision == "b" * 40
