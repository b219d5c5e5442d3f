"""Held-out tasks, followed through a run."""

import json
from pathlib import Path

import pytest

import grpohub as gh
from letters import Letters
from report.run_folders import HOSTILE, write_evaluations


def task_names(page):
    return [text.removeprefix("env · ") for text in page.locator(".name .quiet").all_inner_texts()]


def test_each_task_shows_its_reward_and_its_episodes_at_each_evaluation(report):
    write_evaluations(
        {
            0: {"same": [1], "gain": [0, 0.5], "loss": [1], HOSTILE: [None]},
            10: {"same": [0], "gain": [0.5, None], "loss": [1], HOSTILE: [0]},
            20: {"same": [1], "gain": [0.5, 1], "loss": [0], HOSTILE: [0.5], "new": [0.25]},
        },
        metrics=False,
    )
    page = report("run")
    assert page.inner_text(".changes") == (
        "5 tasks, from step 0 to step 20: 1 better, 1 worse, 1 the same, "
        "2 without a score at both steps."
    )
    assert task_names(page) == ["loss", "gain", "same", HOSTILE, "new"]
    cells = "cells => cells.map(cell => cell.lastChild.textContent)"
    assert [task.locator(".cell").evaluate_all(cells) for task in page.locator(".task").all()] == [
        ["1", "1", "0", "-1"],
        ["0.25", "0.5", "0.75", "+0.5"],
        ["1", "0", "1", "0"],
        ["unscored", "0", "0.5", "none"],
        ["not run", "not run", "0.25", "none"],
    ]
    same = page.locator(".task").nth(2)
    same.locator("summary").click()
    same.locator(".open").first.click()
    page.click("#next")
    assert page.inner_text("#dialog-title") == "Held-out, step 10 env · same"
    page.click("#close")
    page.wait_for_url("**/page.html")
    texts = same.locator("pre").all_inner_texts()
    assert texts == ["Question same?", "same at 0", "same at 10", "same at 20"]

    page.select_option("#order", "better")
    assert task_names(page)[:3] == ["gain", "same", "loss"]
    page.fill("#last-step", "10")
    assert "from step 0 to step 10: 1 better, 1 worse, 1 the same" in page.inner_text(".changes")
    assert task_names(page)[:3] == ["gain", "loss", "same"]
    page.fill("#words", '"loss at 10"')
    assert task_names(page) == ["loss"]
    assert (page.locator(".episode").count(), page.locator(".filtered").count()) == (1, 1)


def test_scores_are_not_compared_across_a_resume_that_changed_the_reward(report):
    rewards = {0: {"a": [0.6]}, 10: {"a": [0.8]}, 20: {"a": [0.42]}, 30: {"a": [0.45]}}
    write_evaluations(rewards)
    write_evaluations(rewards, "unchanged", settings="seed = 1\n")
    settings = {"rewards.score.weight": {"old": 1.0, "new": 0.5}}
    change = {"step": 10, "settings": settings, "alters_score": True}
    Path("run/changes.jsonl").write_text(json.dumps(change) + "\n")
    page = report("run", "unchanged")
    changed, unchanged = page.locator(".score").all_inner_texts()
    assert changed == "0.420 → 0.450\nFrom step 20 on. Earlier evaluations had other settings."
    assert unchanged.startswith("0.600 → 0.450")
    assert "After step 10: rewards.score.weight 1.0 → 0.5." in page.inner_text("#runs")
    assert page.locator("#legend button").all_inner_texts() == ["run", "unchanged"]
    assert "changed after step 10" in page.inner_text("#held-out .note")
    page.fill("#first-step", "20")
    assert page.locator("#held-out .note").count() == 0


def test_a_new_number_of_held_out_tasks_pairs_only_the_tasks_that_both_sets_have(report):
    # A larger sample need not hold a smaller one.
    rewards = {0: {"a": [0], "b": [1]}, 10: {"b": [0], "c": [1], "d": [1]}}
    write_evaluations(rewards, metrics=False)
    settings = {"eval.tasks": {"old": 2, "new": 3}}
    change = {"step": 10, "settings": settings, "alters_score": True, "before_evaluation": True}
    Path("run/changes.jsonl").write_text(json.dumps(change) + "\n")
    page = report("run")
    assert "0 better, 1 worse, 0 the same, 3 without a score" in page.inner_text(".changes")
    assert "changed after step 10" in page.inner_text("#held-out .note")


def test_tasks_that_share_an_id_are_not_averaged_into_one(report):
    write_evaluations({0: {"a": [0, 0], "b": [1]}, 10: {"a": [1, 1], "b": [0]}}, metrics=False)
    for file in Path("run/eval").iterdir():
        file.write_text(file.read_text().replace('"task_id": "b"', '"task_id": "a"'))
    assert report("run").inner_text(".changes") == (
        "2 tasks, from step 0 to step 10: 1 better, 1 worse, 0 the same."
    )


@pytest.mark.long
def test_a_trained_runs_task_rewards_add_up_to_its_held_out_reward(report, llama):
    settings = {"device": "cpu", "batch.prompts": 1, "batch.group_size": 2, "eval.every": 1}
    result = gh.train(Letters, model=llama, steps=1, settings=settings, quiet=True)
    page = report(result.path)
    for step, evaluation in enumerate((result.before, result.after)):
        cells = page.locator(".cell", has_text=f"step {step}").all_inner_texts()
        rewards = [float(cell.split()[-1]) for cell in cells]
        assert len(rewards) == evaluation.tasks
        assert abs(sum(rewards) / len(rewards) - evaluation.reward) < 0.001
    assert result.before.reward > 0
