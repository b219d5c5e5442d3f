import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import grpohub as gh
import letters
from grpohub.backends.local.learning import torch_backend
from grpohub.backends.local.learning.optimizer import Optimizer
from grpohub.evaluation.evaluator import Evaluator
from grpohub.runs.folder import locked
from letters import Letters

FILE = f"{letters.__file__}:Letters"
EVERYTHING = [
    *("a=2", "b=1", f"--set=envs.a.name={FILE}", "--set=envs.b.name=reverse-text"),
    *("--set=sampling.lag=2", "--set=optimizer.name=muon", "--set=optimizer.lr=0.003"),
    *("--set=kl.weight=0.1", "--set=kl.refresh=4", "--set=optimizer.schedule=cosine"),
    *(
        "--set=algorithm.advantage=running-baseline",
        "--set=lora.rank=0",
        "--set=sampling.max_kl=99",
    ),
]


def contents(run):
    """All that a run made, but for its times."""
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    metrics = [{key: value for key, value in row.items() if "time/" not in key} for row in rows]
    newest = max(Path(run).glob("checkpoints/step-*"))
    files = [*Path(run).glob("episodes/*"), *newest.glob("*.safetensors")]
    kept = sorted(path.name for path in Path(run, "checkpoints").iterdir())
    return metrics, {path.name: path.read_bytes() for path in files}, kept


def on_call(monkeypatch, owner, name, number, fault):
    """Before that call of the method, and only that one."""
    original, calls = getattr(owner, name), []

    def method(*arguments, **options):
        calls.append(1)
        if len(calls) == number:
            fault()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, method)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize(
    "flags", [pytest.param([FILE], marks=pytest.mark.slow), EVERYTHING], ids=["plain", "all"]
)
def test_a_run_killed_twenty_times_ends_as_an_unbroken_one(flags, llama):
    sets = ["checkpoint.every=2", "eval.every=5", "eval.tasks=2", "device=cpu"]
    arguments = [*flags, f"--model={llama}", "--steps=80", *(f"--set={flag}" for flag in sets)]

    def run(kills, out):
        command = [sys.executable, Path(__file__).with_name("killer.py"), str(kills), out]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    run(0, "whole")
    kills = run(20, "broken")
    assert len({kill["lines"] for kill in kills}) > 8 and any(kill["writing"] for kill in kills)
    assert contents("broken") == contents("whole")
    assert [row["step"] for row in contents("broken")[0]] == list(range(81))


@pytest.mark.parametrize(
    ("owner", "method", "call", "number", "saved"),
    [
        (Letters, "on_end", 4 + 32 + 9, signal.SIGINT, 1),
        (Optimizer, "step", 3, signal.SIGTERM, 2),
        (Evaluator, "evaluate", 2, signal.SIGINT, 2),
    ],
    ids=["in-rollouts", "between-two-updates", "in-an-evaluation"],
)
def test_a_signal_saves_the_run_where_it_can_go_on_exactly(
    owner, method, call, number, saved, train, monkeypatch, caplog
):
    settings = {
        "eval.every": 2,
        "algorithm.minibatches": 2,
        "sampling.lag": 3,
        "sampling.max_kl": 9,
    }
    settings |= {"checkpoint": {"keep": 1, "best": False}}
    whole = train(out="whole", settings=settings)
    on_call(monkeypatch, owner, method, call, lambda: os.kill(os.getpid(), number))
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        train(out="run", settings=settings)
    assert f"at step {saved}. To resume: grpohub train --resume --out run" in caplog.text
    resumed = gh.train(out="run", resume=True, quiet=True)
    assert contents("run") == contents("whole")
    assert (resumed.before.reward, resumed.after) == (whole.before.reward, whole.after)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_more_steps_go_on_as_a_longer_run_would_with_its_start_gone(precision, train):
    settings = {"eval.every": 0, "difficulty.tasks": 6, "precision": precision, "kl.weight": 0.1}
    warm = train(out="warm", settings={"eval.every": 0}).path
    train(model=warm, steps=4, out="whole", settings={**settings, "checkpoint.keep": 1})
    train(model=warm, steps=2, out="run", settings=settings)
    shutil.rmtree(warm)
    gh.train(steps=4, out="run", resume=True, settings={"checkpoint.keep": 1}, quiet=True)
    assert contents("run") == contents("whole")


def test_sft_resumes_too_and_a_finished_run_is_left_as_it_is(cli, llama):
    command = ["sft", "reverse-text", f"--model={llama}", "--set=eval.tasks=2", "--set=device=cpu"]
    command += ["--set=eval.every=2", "--set=checkpoint.best=false"]
    command += ["--set=optimizer.schedule=constant"]
    cli(*command, "--steps=4", "--out=whole", "--set=checkpoint.every=2")
    cli(*command, "--steps=2", "--out=run")
    for _ in range(2):
        done = cli("sft", "--resume", "--out=run", "--steps=4")
        assert (done.code, "before" in done.out, contents("run")) == (0, True, contents("whole"))
    assert "is a run of `grpohub sft`" in cli("train", "--resume", "--out=run").err


def test_settings_that_the_checkpoint_depends_on_are_refused_with_the_reason(cli, llama):
    cli("train", FILE, f"--model={llama}", "--steps=2", "--out=run", "--set=eval.every=0")
    before, config = contents("run"), Path("run/config.toml").read_text()
    refusals = {
        "--set=optimizer.name=muon": "is now 'muon', but the checkpoint's optimizer state",
        "--seed=1": "seed was 0 and is now 1, but the checkpoint's place in the order of tasks",
        "--set=lora.rank=2": "lora.rank was 16 and is now 2, but the checkpoint's weights",
        "--preset=dapo": "preset was 'not set' and is now 'dapo', but a preset only gives defaults",
        "--model=owner/other": "is now 'owner/other'",
        "--steps=1": "has made 2 steps",
        "gridworld": "trains on Letters, not gridworld",
    }
    for flag, message in refusals.items():
        done = cli("train", flag, "--resume", "--out=run")
        assert (done.code, message in done.err) == (2, True), done.err
    assert (contents("run"), Path("run/config.toml").read_text()) == (before, config)
    assert not Path("run/changes.jsonl").exists()
    safe = ["--steps=3", "--set=rollout.timeout=9", "--set=eval.every=3"]
    assert cli("train", FILE, *safe, "--resume", "--out=run").code == 0
    assert "timeout = 9" in Path("run/config.toml").read_text()


def test_what_cannot_be_resumed_is_named(cli, train):
    assert "needs the run's folder" in cli("train", FILE, "--resume").err
    assert "is not a run folder" in cli("train", "--resume", "--out=absent").err
    result = train(out="run", settings={"eval.every": 0})
    with locked(result.path):
        assert "another run is writing run" in cli("train", "--resume", "--out=run").err
    (result.checkpoint / "training.safetensors").write_bytes(b"cut")
    done = cli("train", "--resume", "--out=run", "--steps=9")
    assert (done.code, "training.safetensors is missing or damaged" in done.err) == (2, True)


def test_the_best_checkpoint_outlives_newer_ones_and_none_holds_a_pickle(train, monkeypatch):
    scores, evaluate = iter([0, 1, 5, 2, 5, 3]), Evaluator.evaluate

    def scripted(self, save):
        return type(found := evaluate(self, save))(**{**vars(found), "reward": next(scores)})

    monkeypatch.setattr(Evaluator, "evaluate", scripted)
    result = train(steps=5, settings={"eval.every": 1, "checkpoint": {"every": 1, "keep": 1}})
    assert contents(result.path)[2] == [result.best.name, "step-000005"]
    assert result.best.name == "step-000002"
    assert {path.suffix for path in result.best.iterdir()} == {".safetensors", ".json", ".jinja"}


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, monkeypatch):
    settings = {"eval.every": 0, "checkpoint": {"every": 1, "keep": 1}}
    train(out="whole", settings=settings)
    write_tensors = torch_backend.write_tensors

    def fills_up(path, tensors):
        if "step-000002" not in str(path):
            return write_tensors(path, tensors)
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch_backend, "write_tensors", fills_up)
        with pytest.raises(gh.RunError, match="No space left"):
            train(out="run", settings=settings)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001"]
    gh.train(out="run", resume=True, quiet=True)
    assert contents("run") == contents("whole")


def test_an_update_that_fails_half_way_is_not_saved(train, monkeypatch):
    def out_of_memory():
        raise MemoryError

    settings = {"eval.every": 0, "lora.rank": 0, "optimizer.name": "muon"}
    on_call(monkeypatch, torch.optim.AdamW, "step", 2, out_of_memory)
    with pytest.raises(MemoryError):
        train(out="run", settings=settings)
    assert not Path("run/checkpoints").exists()


def test_what_a_run_folder_does_not_keep_must_be_given_again(train):
    class Private(Letters):
        class Config(gh.EnvConfig):
            cap: int | None = 5
            api_key: str = ""
            words: set[str] = {"b", "a", "c", "d"}

    settings = {"env.cap": None, "env.api_key": "hush"}
    train(Private, out="run", steps=1, settings=settings)
    assert tomllib.loads(Path("run/config.toml").read_text())["env"] == {"words": list("abcd")}
    with pytest.raises(gh.UsageError, match=r"started with env\.api_key, env\.cap, which"):
        train(Private, out="run", steps=2, resume=True)
    assert (
        train(Private, out="run", steps=2, resume=True, settings=settings).metrics[2]["step"] == 2
    )


def test_a_run_whose_checkpoints_are_gone_keeps_its_history(train):
    metrics = (train(out="run").path / "metrics.jsonl").read_text()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(gh.UsageError, match="its checkpoints are gone"):
        train(out="run", resume=True)
    assert Path("run/metrics.jsonl").read_text() == metrics


@pytest.mark.parametrize(
    "envs",
    [
        ["svg", "--reward=env"],
        # With the example, the prompt would fill the tiny model's context.
        ["sec-search", "--set=env.examples=false"],
        ["gym:FrozenLake-v1", "gridworld=2"],
    ],
    ids=str,
)
def test_the_bundled_environments_resume(envs, cli, llama):
    sets = ["eval.every=0", "batch.prompts=2", "batch.group_size=2", "sampling.max_tokens=2"]
    flags = [f"--set={flag}" for flag in (*sets, "rollout.max_turns=1")]
    assert cli("train", *envs, *flags, f"--model={llama}", "--steps=1", "--out=run").code == 0
    for steps, again in ((2, []), (3, [*envs, *flags])):
        done = cli("train", *again, "--resume", "--out=run", f"--steps={steps}")
        assert done.code == 0, done.err


def test_a_run_folder_of_format_1_is_read_and_resumed(cli, install, read_lines):
    """The fixture stands for users' runs, so it must never be made anew."""
    install("tiny-models", "[grpohub.models]\ntiny = tiny:recurrent\n")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", "run")
    old = read_lines(Path("run/metrics.jsonl"))
    assert cli("report", "run").code == 0
    scores = json.loads(cli("eval", "--config=run/config.toml", "--model=run", "--json").out)
    assert scores["reward"] == pytest.approx(old[-1]["eval/reward"])
    assert cli("train", "--resume", "--out=run", "--steps=3").code == 0
    *rows, new = read_lines(Path("run/metrics.jsonl"))
    assert (rows, new["step"], new["staleness/lag"]) == (old, 3, 1)
    assert new["lr"] == pytest.approx(1.5 * old[-1]["lr"]) and new["loss/kl"] > 0
