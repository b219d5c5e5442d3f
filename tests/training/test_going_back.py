"""`--from-step`, and the folder that keeps the later steps."""

import errno
import itertools
import json
import shutil
import threading
import tomllib
from pathlib import Path

import pytest

import grpohub as gh
from grpohub.runs import checkpoints, disk
from grpohub.runs.reading import read_metrics, stored_file
from letters import Letters

ENV = """
import grpohub as gh
from letters import Letters

class Noted(Letters):
    def step(self, action):
        self.attach("reply", action.encode(), "text/plain")
        return super().step(action)

@gh.reward
def length(episode):
    return len(episode.reply)
"""
SETTINGS = {
    **{"batch.prompts": 2, "batch.group_size": 2, "rollout.max_turns": 1, "device": "cpu"},
    **{"eval.every": 2, "eval.tasks": 2, "checkpoint.every": 1, "optimizer.schedule": "linear"},
}


def files(folder):
    found = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def results(run):
    """The metrics without times, the episodes, and the last weights and optimizer."""
    rows = [{k: v for k, v in row.items() if "time/" not in k} for row in read_metrics(Path(run))]
    newest = checkpoints.latest(Path(run))
    tensors = {file.name: file.read_bytes() for file in newest.glob("*.safetensors")}
    return rows, files(f"{run}/episodes"), files(f"{run}/eval"), tensors


def settings_of(run):
    return tomllib.loads((run / "config.toml").read_text())


def steps_of(run):
    return list(map(checkpoints.step_of, checkpoints.every(Path(run))))


def go_back(step, **arguments):
    return gh.train(out="run", resume=True, from_step=step, quiet=True, **arguments)


@pytest.fixture(scope="module")
def original(folder_of, tmp_path_factory):
    file = tmp_path_factory.mktemp("env") / "noted.py"
    file.write_text(ENV)
    out = tmp_path_factory.mktemp("original")
    arguments = {"model": folder_of("llama"), "steps": 4, "settings": SETTINGS, "quiet": True}
    return gh.train(f"{file}:Noted", out=out, **arguments).path


@pytest.fixture
def run(original):
    return shutil.copytree(original, Path("run"))


def test_going_back_repeats_the_run_to_the_bit_and_keeps_the_later_steps(run, original, cli):
    before = files(run)
    done = cli("train", "--resume", "--out=run", "--from-step=1")
    assert done.code == 0 and "later steps are kept in run/branch-1" in done.err
    assert results(run) == results(original)
    assert steps_of(run) == steps_of(original)
    needed = [name for name in before if not name.startswith(".")]
    assert files("run/branch-1") == {name: before[name] for name in needed}
    episode = json.loads(Path("run/branch-1/episodes/step-000004.jsonl").read_text().split("\n")[0])
    assert stored_file(run / "branch-1", episode["attachments"]["reply"]["path"])
    # Weights & Biases knows a run by this file, and must not draw both branches as one curve.
    assert (run / "run.json").read_bytes() != before["run.json"]


def test_a_refused_resume_moves_nothing(run, cli):
    before = files(run)
    refusals = {
        ("--from-step=2",): "needs --resume",
        ("--resume", "--from-step=9"): "step 9. Give --from-step one of 1, 2, 3, 4, or 0 to",
        ("--resume", "--from-step=-1"): "takes a step's number",
        ("--resume", "--from-step=2", "--seed=1"): "seed was 0 and is now 1",
        ("--resume", "--from-step=0", "--seed=1"): "seed was 0 and is now 1",
        ("--resume", "--from-step=2", "--set=checkpoint.metric=eval/shore"): "mean 'eval/share'?",
        ("--resume", "--from-step=2", "--set=checkpoint.keep=0"): "auto or an integer from 1",
    }
    for flags, message in refusals.items():
        done = cli("train", "--out=run", *flags)
        assert (done.code, message in done.err) == (2, True), done.err
    assert files(run) == before


@pytest.mark.long
def test_later_changes_are_undone_and_the_branch_is_a_run(run, original, cli, read_lines):
    extra = {
        "rewards.length.name": settings_of(run)["environment"].replace(":Noted", ":length"),
        "optimizer.lr": 0.001,
        "kl.weight": 0.1,
    }
    gh.train(out="run", resume=True, steps=5, settings=extra, quiet=True)
    extended = results(run)
    go_back(4)
    assert results(run) == extended

    go_back(2)
    assert results(run) == results(original)
    # Any resume fills in `lora.alpha`.
    assert settings_of(run) | {"lora": None} == settings_of(original) | {"lora": None}
    assert read_lines(run / "changes.jsonl") == []
    assert results(run / "branch-2") == extended
    assert len(read_lines(run / "branch-2/changes.jsonl")) == 1
    assert cli("report", "run", "run/branch-2").code == 0
    assert cli("eval", "--config=run/branch-2/config.toml", "--model=run/branch-2").code == 0

    before = {name: data for name, data in files(run).items() if "branch-2" not in name}
    assert cli("train", "--resume", "--out=run/branch-2", "--steps=6").code == 0
    assert before.items() <= files(run).items()

    go_back(0)
    assert results(run) == results(original) == results(run / "branch-3")


@pytest.mark.long
def test_a_fixed_reward_holds_from_the_step_and_a_stop_advises_a_plain_resume(run, caplog):
    def stop(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        go_back(2, settings={"rewards.env.weight": 3}, callbacks=[stop])
    assert "To resume: grpohub train --resume --out run\n" in caplog.text
    result = gh.train(out="run", resume=True, quiet=True)
    ratios = [row["reward/mean"] / row["rewards/env"] for row in result.metrics[1:]]
    assert ratios == pytest.approx([1, 1, 3, 3])
    assert result.scored_since == 2 <= result.best_step and result.best.exists()
    assert settings_of(run / "branch-1")["rewards"]["env"]["weight"] == 1


@pytest.mark.long
def test_a_run_does_not_take_a_rewritten_step_for_the_model_that_it_started_from(run, train, cli):
    train(settings=SETTINGS, model="run:3", steps=1, out="child")
    child = {"out": "child", "resume": True, "quiet": True}
    gh.train(from_step=0, **child)
    go_back(2, steps=3, settings={"optimizer.lr": 0.01})
    assert "step-000003 has other weights by now" in cli("export", "child:0", "--out=model").err
    with pytest.raises(gh.UsageError, match="step-000003 has other weights by now"):
        gh.train(from_step=0, **child)
    assert gh.train(steps=2, **child).checkpoint.name == "step-000002"


@pytest.mark.long
def test_mended_reward_code_holds_from_the_step_on(train, read_lines):
    source = "import grpohub as gh\n@gh.reward\ndef paid(episode):\n    return {}\n"
    Path("paid.py").write_text(source.format(1.0))
    train(settings=SETTINGS, rewards=["paid.py:paid"], out="run")
    Path("paid.py").write_text(source.format(0.25))
    result = go_back(1)
    assert [row["rewards/paid"] for row in result.metrics[1:]] == [1, 0.25, 0.25]
    (change,) = read_lines(Path("run/changes.jsonl"))
    assert (change["step"], list(change["inputs"])) == (1, ["rewards.paid"])


@pytest.mark.long
@pytest.mark.parametrize("step", [0, 2])
def test_a_kill_at_any_moment_of_going_back_loses_nothing(step, run, monkeypatch):
    """A copy of the folder before each change to it is what a kill would leave there."""
    gh.train(out="run", resume=True, steps=5, settings={"optimizer.lr": 0.001}, quiet=True)
    old = results(run)
    weights = {path.name: files(path) for path in checkpoints.every(run)}
    moments = []

    def copying(original):
        def changed(path, *arguments, **options):
            moments.append(shutil.copytree(run, Path(f"killed-{len(moments)}")))
            return original(path, *arguments, **options)

        return changed

    def stop(*arguments):
        raise gh.RunError("it has gone back")

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        patch.setattr("grpohub.training.loop.TrainingLoop.run", stop)
        with pytest.raises(gh.RunError, match="it has gone back"):
            go_back(step)
    assert len(moments) > 7
    repeats = []
    for killed in moments:
        branch = killed / "branch-1"
        assert results(branch if branch.exists() else killed) == old
        found = itertools.chain(checkpoints.every(killed), checkpoints.every(branch))
        assert {path.name: files(path) for path in found} == weights
        gh.train(out=killed, resume=True, from_step=step, quiet=True)
        assert not list(killed.rglob(disk.PARTIAL))
        repeats.append(results(killed))
    assert all(repeat == repeats[0] for repeat in repeats) and repeats[0][0] == old[0][:5]


@pytest.mark.long
def test_rollouts_go_on_during_a_save_and_saving_alters_no_result(train, monkeypatch, read_lines):
    played = threading.Semaphore(0)
    saving = threading.Event()
    save = checkpoints.save
    held_tasks = set()

    class Waiting(Letters):
        """The episodes of the held tasks cannot end before a save has begun."""

        def step(self, action):
            if self.task.id in held_tasks:
                assert saving.wait(30)
                played.release()
            return super().step(action)

    quiet = SETTINGS | {"eval.every": 0, "sampling.lag": 1, "sampling.max_kl": 99}
    train(Waiting, quiet, out="often")
    train(Waiting, quiet | {"checkpoint.every": 0}, out="never")
    assert results("often") == results("never")
    # The episodes of steps 1 and 2 run at once, so only their tasks tell them apart.
    held_tasks |= {row["task_id"] for row in read_lines(Path("often/episodes/step-000002.jsonl"))}

    def save_once_played(run, state, *others):
        saving.set()
        assert state.step > 1 or all(played.acquire(timeout=30) for _ in range(4))
        return save(run, state, *others)

    monkeypatch.setattr(checkpoints, "save", save_once_played)
    result = train(Waiting, quiet | {"sampling.overlap": True}, steps=2, out="overlap")
    assert [row["reward/unscored"] for row in result.metrics] == [0, 0]


@pytest.mark.long
def test_a_folder_of_format_1_goes_back_to_the_bit_without_hard_links(install, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    install("tiny-models", "[grpohub.models]\ntiny = tiny:recurrent\n")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", "run")
    gh.train(out="run", resume=True, steps=4, settings={"checkpoint.best": False}, quiet=True)
    first = results("run")
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    go_back(2)
    assert results("run") == first == results("run/branch-1")
    assert steps_of("run") == [2, 4]


@pytest.mark.long
def test_sft_goes_back_and_finds_the_best_that_it_had_then(llama, monkeypatch):
    values = iter([0, 1, 2, 3, 0, 0, 0, 0, 4, 0, 0, 0, 0, *[0] * 8])
    monkeypatch.setattr("grpohub.evaluation.best_metric.value_of", lambda *_: next(values))
    monkeypatch.setattr(
        "grpohub.training.checkpointer.Checkpointer._is_score_constant", lambda _: 0
    )
    settings = {"eval.every": 1, "eval.tasks": 1, "checkpoint.every": 1, "sampling.max_tokens": 2}
    settings |= {"checkpoint.metric": "eval/rewards/exact-match", "device": "cpu"}
    first = gh.sft("reverse-text", model=llama, steps=12, out="run", settings=settings, quiet=True)
    assert (first.best_step, steps_of("run")) == (8, [1, 3, 4, 8, 10, 11, 12])
    again = gh.sft(out="run", resume=True, from_step=4, quiet=True)
    assert (again.best_step, again.best.exists()) == (3, True)
    assert results("run") == results("run/branch-1")
