"""Resuming with other settings: they apply, they are recorded, and scores stay comparable."""

import json
import logging
import shutil
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch

import grpohub as gh
import letters
from grpohub.config.dicts import flatten
from grpohub.config.schema import Settings
from grpohub.rollout.conversations import Conversations
from grpohub.runs.changes import unsaved_settings
from grpohub.runs.resume.changeable import why_fixed
from letters import Letters

FILE = f"{letters.__file__}:Letters"
SMALL = {"batch.prompts": 2, "batch.group_size": 2, "eval.every": 0, "rollout.max_turns": 1}


def resume(settings=(), **arguments):
    return gh.train(out="run", resume=True, quiet=True, settings=dict(settings), **arguments)


def episodes(run):
    files = sorted(Path(run).glob("episodes/*"))
    return [[json.loads(line) for line in file.read_text().splitlines()] for file in files]


def task_order(run):
    return [row["task_id"] for rows in episodes(run) for row in rows[::2]]


def changes():
    rows = map(json.loads, Path("run/changes.jsonl").read_text().splitlines())
    return [
        (row["step"], {key: (v["old"], v["new"]) for key, v in row["settings"].items()})
        for row in rows
    ]


def adapter(checkpoint):
    return safetensors.torch.load_file(checkpoint / "adapter_model.safetensors")


def test_every_setting_may_change_or_has_a_reason_of_its_own():
    keys = flatten(Settings().model_dump())
    assert not [key for key in keys if why_fixed(key) == why_fixed("unknown")]
    assert {key.partition(".")[0] for key in keys if why_fixed(key)} == {
        *("environment", "preset", "model", "seed", "backend", "quantization"),
        *("difficulty", "tinker", "optimizer", "lora", "sft"),
    }


def test_the_usual_changes_apply_and_are_recorded_with_their_step(train, cli):
    train(FILE, {**SMALL, "batch.prompts": 16}, steps=1, out="epoch")
    train(FILE, {**SMALL, "eval.every": 9, "optimizer.warmup": 0}, steps=2, out="run")
    flags = ["optimizer.lr=0.001", "batch.prompts=3", "sampling.max_tokens=2"]
    flags += ["rewards.env.weight=3", "eval.tasks=5"]
    done = cli("train", "--resume", "--out=run", "--steps=4", *(f"--set={f}" for f in flags))
    assert done.code == 0, done.err
    assert "After step 2, optimizer.lr was 0.02 and is now 0.001." in done.err
    assert "compared from step 2 on" in done.out
    expected = {
        "steps": (2, 4),
        "optimizer.lr": (0.02, 0.001),
        "batch.prompts": (2, 3),
        "sampling.max_tokens": (4, 2),
        "rewards.env.weight": (1.0, 3.0),
        "eval.tasks": (4, 5),
    }
    assert changes() == [(2, expected)]

    # A later resume keeps them.
    result = resume(steps=5)
    assert changes() == [(2, expected), (4, {"steps": (4, 5)})]
    assert [row["lr"] for row in result.metrics[1:]] == [0.02, 0.02, 0.001, 0.001, 0.001]
    steps = episodes("run")
    assert [len(rows) for rows in steps] == [4, 4, 6, 6, 6]
    assert task_order("run") == task_order("epoch")[:13]
    assert [max(row["turn_tokens"][0] for row in rows) for rows in steps] == [4, 4, 2, 2, 2]
    assert any(row["reward"] for row in steps[-1])
    assert all(row["reward"] == pytest.approx(3 * row["rewards"]["env"]) for row in steps[-1])
    assert (result.before.tasks, result.after.tasks, result.scored_since) == (5, 5, 2)
    assert cli("export", "run", "--out=model").code == 0
    card = Path("model/README.md").read_text()
    assert ("| 5 |" in card, "| 0 |" in card) == (True, False)


def test_the_weights_move_by_the_new_learning_rate_with_the_old_moments(train):
    start = adapter(train(FILE, {**SMALL, "batch.drop": False}, steps=1, out="run").checkpoint)
    shutil.copytree("run", "same")
    usual = adapter(gh.train(out="same", resume=True, steps=2, quiet=True).checkpoint)
    slower = adapter(resume({"optimizer.lr": 0.002}, steps=2).checkpoint)
    assert any((usual[name] - start[name]).abs().max() > 1e-3 for name in start)
    for name in start:
        assert (10 * (slower[name] - start[name])).allclose(usual[name] - start[name], atol=1e-6)


@pytest.mark.long
def test_tasks_that_were_started_ahead_come_first_in_smaller_batches(train):
    train(FILE, {**SMALL, "batch.prompts": 16}, steps=1, out="epoch")
    settings = {**SMALL, "batch.prompts": 3, "sampling.overlap": True, "sampling.max_kl": 99}
    stop = [lambda metrics: metrics["step"] == 2]
    first = train(FILE, settings, steps=9, out="run", callbacks=stop)
    assert json.loads((first.checkpoint / "state.json").read_text())["training"]["unlearned"]
    resume({"batch.prompts": 2}, steps=5)
    assert task_order("run") == task_order("epoch")[:12]


@pytest.mark.parametrize("is_older", [False, True], ids=["new", "older-checkpoint"])
def test_sft_goes_on_through_its_file_after_a_new_batch_size(is_older, llama, monkeypatch):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path("data.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 10)
    seen = []
    branches = Conversations.branches

    def spy(self, index, *others):
        seen.append(index)
        return branches(self, index, *others)

    monkeypatch.setattr(Conversations, "branches", spy)
    settings = {**SMALL, "device": "cpu"}
    options = {"out": "run", "quiet": True}
    first = gh.sft(FILE, data="data.jsonl", model=llama, steps=2, settings=settings, **options)
    if is_older:
        state = json.loads((first.checkpoint / "state.json").read_text())
        del state["training"]["examples"]
        (first.checkpoint / "state.json").write_text(json.dumps(state))
    # Of the epoch's 10 examples, 6 are left, which fill two batches of 3.
    gh.sft(epochs=1, resume=True, settings={"batch.prompts": 3}, **options)
    assert sorted(seen) == list(range(10))


def test_new_weights_of_a_mix_hold_from_their_step_and_do_not_catch_up(train):
    settings = {**SMALL, "batch.prompts": 4, "envs.a.name": FILE, "envs.b.name": FILE}
    train({"a": 3, "b": 1}, settings, steps=2, out="run")
    resume({"envs.b.weight": 9}, steps=3)
    resume(steps=4)
    shares = [Counter(row["env"] for row in rows[::2]) for rows in episodes("run")]
    assert shares == [{"a": 3, "b": 1}] * 2 + [{"a": 1, "b": 3}] * 2


def test_an_altered_score_restarts_best_and_patience_and_keeps_the_old_best(train, caplog):
    # Steps 0 to 3, then step 3 again with the new settings, then steps 4 to 6.
    scores = iter([0.1, 0.9, 0.5, 0.4, 0.2, 0.3, 0.1, 0.1])

    def score(episode):
        return next(scores) if episode.task.id.startswith("eval") else 0.0

    class Scripted(Letters):
        rewards = {"score": gh.Reward(score)}

    settings = {**SMALL, "eval": {"every": 1, "tasks": 1, "patience": 2}, "checkpoint.keep": 1}
    del settings["eval.every"]
    assert train(Scripted, settings, steps=9, out="run").metrics[-1]["step"] == 3

    # Neither the optimizer nor a reward that is only logged alters the score.
    harmless = {"optimizer.lr": 0.01, "rewards.length.weight": 0}
    same = train(Scripted, harmless, out="run", resume=True)
    assert (same.metrics[-1]["step"], same.best_step, same.scored_since) == (3, 1, 0)

    result = train(Scripted, {"sampling.max_tokens": 2}, out="run", resume=True)
    assert (result.before.reward, result.best_step, result.metrics[-1]["step"]) == (0.2, 4, 6)
    assert result.metrics[3]["eval/reward"] == 0.4
    assert "The best checkpoint so far, run/checkpoints/step-000001, is kept." in caplog.text
    kept = sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir())
    assert kept == [1, 4, 6]


def test_the_algorithm_the_lag_the_kl_penalty_and_the_precision_may_change(train, caplog):
    caplog.set_level(logging.INFO, "grpohub")
    settings = {**SMALL, "sampling.lag": 2, "batch.drop": False, "optimizer.lr": 0.001}
    settings |= {"algorithm.advantage": "running-baseline", "algorithm.correction": "tis"}
    train(FILE, settings, steps=2, out="run")
    new = {"algorithm.advantage": "rloo", "algorithm.loss": "cispo", "algorithm.correction": "none"}
    result = resume({**new, "sampling.lag": 0, "kl.weight": 0.1, "eval.draws": 2}, steps=4)
    assert (
        "do nothing" not in caplog.text and "KL reference is the weights of step 2" in caplog.text
    )
    assert [row["staleness/lag"] for row in result.metrics] == [0, 1, 0, 0]
    first, second = (row["loss/kl"] for row in result.metrics[2:])
    assert first < 1e-9 < second
    state = json.loads((result.checkpoint / "state.json").read_text())
    assert state["training"]["advantages"] == {"Letters": {}}
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert (config["eval"]["temperature"], config["sampling"]["max_kl"]) == (1.0, 0.05)

    result = resume({"sampling.lag": 1, "precision": "bfloat16"}, steps=6)
    assert [row["staleness/lag"] for row in result.metrics[4:]] == [0, 1]
    assert result.metrics[4]["loss/kl"] > 1e-9


def test_a_secret_that_a_resume_brought_must_be_given_again(train, caplog):
    Path("paid.py").write_text("def paid(episode, api_key=''):\n    return len(api_key)\n")
    train(FILE, SMALL, steps=1, out="run")
    result = resume({"rewards.paid": {"name": "paid.py:paid", "api_key": "hush"}}, steps=2)
    assert result.metrics[-1]["rewards/paid"] == 4
    assert "hush" not in Path("run/changes.jsonl").read_text()
    with pytest.raises(gh.UsageError, match=r"rewards\.paid\.api_key"):
        resume(steps=3)
    with pytest.raises(ZeroDivisionError):
        resume({"rewards.paid.api_key": "hush"}, steps=3, callbacks=[lambda metrics: 1 / 0])
    assert "To resume, add rewards.paid.api_key again" in caplog.text
    # Without its reward, the secret is no longer needed.
    assert "rewards/paid" not in resume(steps=4, rewards=["env"]).metrics[-1]
    assert unsaved_settings(Path("run")) == []


def test_a_change_moves_back_with_a_run_that_loses_its_newer_checkpoints(train):
    train(FILE, {**SMALL, "checkpoint": {"every": 1, "keep": 9}}, steps=2, out="run")
    resume({"optimizer.lr": 0.001, "optimizer.warmup": 0}, steps=3)
    for step in (2, 3):
        Path(f"run/checkpoints/step-00000{step}/state.json").unlink()
    result = resume({"optimizer.warmup": 5})
    assert changes() == [(1, {"steps": (2, 3), "optimizer.lr": (0.02, 0.001)})]
    assert result.metrics[1]["lr"] == pytest.approx(0.001 * 2 / 5)
