"""Callbacks, patience, the best step, and the held-out episodes that a run saves."""

import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest

import grpohub as gh
from grpohub.tools.report.loading import load_families
from grpohub.tools.report.summary import summarise
from letters import Letters

SMALL = {"batch.prompts": 1, "batch.group_size": 2, "eval.tasks": 1}


def scripted(scores):
    """An environment whose evaluations get these rewards in turn."""
    remaining = iter(scores)

    def score(episode):
        return next(remaining) if episode.task.id.startswith("eval") else 0.0

    class Scripted(Letters):
        max_turns = 1
        rewards = {"score": gh.Reward(score)}

    return Scripted


def checkpoint_steps(result):
    return sorted(int(path.name[5:]) for path in (result.path / "checkpoints").iterdir())


def reported(run):
    return summarise(load_families([Path(run)])[0].runs[0])


def test_the_report_says_what_ended_a_run_until_it_goes_on(train):
    # The third score is step 1's under the new settings, which no line of the metrics has.
    env = scripted([0.1, 0.2, 0.9, 0.3, 0.4])
    train(env, SMALL | {"eval.every": 1}, steps=9, out="run", callbacks=[lambda metrics: True])
    assert reported("run").progress == "1 of 9, ended by callback"
    train(env, {"sampling.max_tokens": 2, "eval.patience": 1}, out="run", resume=True)
    assert reported("run").progress == "2 of 9, ended by eval.patience"
    with pytest.raises(ZeroDivisionError):
        train(env, {"eval.patience": 5}, out="run", resume=True, callbacks=[lambda metrics: 1 / 0])
    assert reported("run").progress == "2 of 9, unfinished"
    # Step 3 has its weights but not its line, which it gets although patience has run out.
    result = train(scripted([0.5]), {"eval.patience": 1}, out="run", resume=True)
    assert (reported("run").progress, result.after.reward) == (
        "3 of 9, ended by eval.patience",
        0.5,
    )


@pytest.mark.parametrize(
    ("has_checkpoint", "scores"),
    [(True, [(1, 0.3)]), (False, [(0, 0.3), (1, 0.4)])],
    ids=["stopped-in-the-last-evaluation", "started-over"],
)
def test_the_report_compares_only_scores_of_the_same_settings(has_checkpoint, scores, train):
    env = scripted([0.9, 0.8, 0.3, 0.4])
    with pytest.raises(ZeroDivisionError):
        train(env, SMALL, steps=1, out="run", callbacks=[lambda metrics: 1 / 0])
    if not has_checkpoint:
        shutil.rmtree("run/checkpoints")
    train(env, {"sampling.max_tokens": 2}, out="run", resume=True)
    summary = reported("run")
    assert (summary.scores, summary.has_earlier_scores) == (scores, has_checkpoint)
    assert not summary.warning


def test_a_callback_ends_the_run_whose_final_weights_are_then_evaluated_and_saved(train):
    seen = []

    def note(metrics):
        seen.append(metrics.pop("step"))
        return len(seen)

    callbacks = [note, lambda metrics: np.int64(metrics["step"]) >= 2]
    result = train(scripted([0.1, 0.4]), SMALL, steps=9, callbacks=callbacks)
    assert seen == [1, 2]
    assert [row.get("eval/reward") for row in result.metrics] == [0.1, None, 0.4]
    assert result.after.reward == 0.4
    assert checkpoint_steps(result) == [2]


def test_a_callback_that_raises_loses_no_step(train):
    with pytest.raises(KeyError):
        train(settings=SMALL, out="run", callbacks=[lambda metrics: metrics["rewrd"]])
    assert Path("run/checkpoints/step-000001").exists()
    result = train(settings=SMALL, out="run", resume=True)
    assert [row["step"] for row in result.metrics] == [0, 1, 2, 3]


@pytest.mark.parametrize("callbacks", [print, [object()], "print"])
def test_callbacks_must_be_a_list_of_functions(callbacks, train):
    with pytest.raises(gh.UsageError, match="list of functions"):
        train(callbacks=callbacks)


def test_patience_counts_evaluations_since_the_best_through_a_resume(train):
    env = scripted([0.2, 0.1, 0.5, 0.5, 0.3, 0.4])
    settings = {**SMALL, "eval.every": 1, "eval.patience": 2, "checkpoint.keep": 1}
    train(env, settings, steps=3, out="run")
    result = train(env, settings, steps=9, out="run", resume=True)
    assert result.metrics[-1]["step"] == 4
    assert (result.best_step, result.best.name) == (2, "step-000002")
    assert checkpoint_steps(result) == [2, 4]

    assert train(env, settings, out="run", resume=True).metrics[-1]["step"] == 4
    longer = train(env, settings | {"eval.patience": 3}, out="run", resume=True)
    assert longer.metrics[-1]["step"] == 5


def test_patience_needs_evaluations(train):
    with pytest.raises(gh.UsageError, match=r"eval\.every = 0"):
        train(settings={"eval.patience": 1, "eval.every": 0})


def test_a_run_that_only_got_worse_says_so(train, capsys):
    settings = {**SMALL, "eval.every": 1}
    result = train(scripted([0.9, 0.5, 0.6]), settings, steps=2, quiet=False)
    assert (result.best_step, result.best) == (0, None)
    assert "best held-out reward was that of step 0" in capsys.readouterr().err


def test_the_best_of_an_older_checkpoint_counts_step_0_once_resumed(train):
    env = scripted([0.9, 0.5, 0.6])
    first = train(env, SMALL, steps=1, out="run")
    state = json.loads((first.checkpoint / "state.json").read_text())
    del state["training"]["evaluations_since_best"]
    state["training"]["best"] = {"step": 1, "reward": 0.5}
    (first.checkpoint / "state.json").write_text(json.dumps(state))
    assert train(env, SMALL, steps=2, out="run", resume=True).best_step == 0


def test_each_evaluations_episodes_are_saved_and_give_its_reward(train, read_lines):
    Path("run/eval").mkdir(parents=True)
    Path("run/eval/mine.py").touch()
    settings = {**SMALL, "eval": {"every": 2, "tasks": 3, "draws": 2}}
    del settings["eval.tasks"]
    result = train(settings=settings, out="run")
    files = sorted(Path("run/eval").glob("*.jsonl"))
    assert [file.stem for file in files] == ["step-000000", "step-000002", "step-000003"]
    for file in files:
        rows = read_lines(file)
        assert [row["group"] for row in rows] == [0, 0, 1, 1, 2, 2]
        expected = result.metrics[int(file.stem[5:])]["eval/reward"]
        assert statistics.fmean(row["reward"] for row in rows) == pytest.approx(expected)
    assert [row["messages"] for row in rows] == [e.messages for e in result.after.episodes]
