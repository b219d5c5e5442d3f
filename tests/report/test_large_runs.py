"""Runs that do not fit in a report whole."""

import itertools
import random
import re
from pathlib import Path

import pytest

from grpohub.tools.report import episodes
from report.run_folders import new_run, reply, write_run

STEPS = "selection => [...new Set(data.runs[0][selection].episodes.map(each => each.step))]"


def test_a_long_run_is_thinned_evenly_and_the_page_says_so(report, monkeypatch):
    monkeypatch.setattr(episodes, "BYTES", 100_000)
    write_run("run", steps=1000)
    page = report("run")
    steps = sorted(page.evaluate(STEPS, "training"))
    assert (steps[0], steps[-1]) == (1, 1000)
    assert max(b - a for a, b in itertools.pairwise(steps)) < 3 * 1000 / len(steps)
    for place in ("#left-out", "#episodes"):
        assert f"episodes of {len(steps)} of its 1,000 steps" in page.inner_text(place)
    plot = page.wait_for_selector(".js-plotly-plot")
    assert plot.evaluate("plot => plot.data[0].y.slice(0, 2)") == [1.5, 3.5]
    assert "mean of up to 2 steps" in page.inner_text("#runs")


def test_a_large_mix_keeps_the_same_tasks_of_each_environment_at_each_evaluation(
    report, monkeypatch
):
    monkeypatch.setattr(episodes, "BYTES", 20_000)
    with new_run() as folder:
        for step in range(9):
            # Replies that shrink would let more tasks into later evaluations.
            text = "word " * 10 * (9 - step)
            groups = [
                (env, [reply(f"{text} {env} {n}", step, str(n))])
                for env in ("sea", "sky")
                for n in range(50)
            ]
            folder.add_evaluation(step, groups)
            folder.add_episodes(step + 1, groups, [[{"": 0}]] * 100)
    page = report("run")
    shown = page.locator(".task").count()
    assert f"the first {shown} of its 100 tasks and of 4 of its 9 evaluations" in page.inner_text(
        "#held-out"
    )
    assert f"from step 0 to step 8: {shown} better, 0 worse" in page.inner_text(".changes")
    assert "not run" not in page.inner_text("#tasks")
    page.select_option("#env", "sky")
    assert page.locator(".task").count() == shown // 2 > 0
    assert page.locator(".group").count() > 0


@pytest.mark.long
def test_a_run_of_100_000_episodes_makes_a_small_page_that_says_what_it_leaves_out(report):
    rng = random.Random(0)

    def episode(step, task):
        text = f"At step {step}: " + " ".join(str(rng.randrange(10**6)) for _ in range(40))
        return reply(text, rng.random(), str(task))

    with new_run(settings="steps = 1000\n") as folder:
        for step in range(1, 1001):
            groups = [("env", [episode(step, task) for _ in range(10)]) for task in range(10)]
            folder.add_episodes(step, groups, [[{"": 0.0}] * 10] * 10)
            folder.add_metrics({"step": step, "reward/mean": step})
            if step % 10 == 0:
                folder.add_evaluation(step, [("env", [episode(step, n)]) for n in range(200)])
    page = report("run")
    assert Path("page.html").stat().st_size < 20_000_000
    note = page.inner_text("#left-out")
    steps = int(re.search(r"training episodes of (\d+) of its 1,000 steps", note)[1])
    evaluations = int(re.search(r"held-out episodes of (\d+) of its 100 evaluations", note)[1])
    assert steps == len(page.evaluate(STEPS, "training")) > 100
    assert f"{200 * evaluations:,} held-out episodes" in page.inner_text("#count")
    assert "200 tasks, from step 10 to step 1000" in page.inner_text(".changes")
    assert f"12 of {evaluations} evaluations are shown" in page.inner_text("#tasks")

    # The page stays quick because it lays out only a few groups, however many match.
    page.fill("#words", "step")
    assert page.locator(".group").count() == 12
    assert page.locator("body *").count() < 10_000
    page.click("text=Show more groups")
    assert page.locator(".group").count() == 24
    page.fill("#words", '"at step 1:"')
    assert page.inner_text("#count").startswith("100 of ")
