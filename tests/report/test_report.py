"""The table of runs, the curves, and the command."""

import io
import math
import re
from pathlib import Path

import pytest
from PIL import Image, ImageColor
from playwright.sync_api import expect

from grpohub.runs.folder import locked
from report.run_folders import new_run, reply, write_evaluations, write_run

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def curve(page):
    page.wait_for_selector(".js-plotly-plot .scatterlayer path", state="attached")
    return page.locator(".js-plotly-plot").first.evaluate("plot => plot.data.map(trace => trace.y)")


def test_seeds_show_as_a_mean_in_a_band_and_the_legend_hides_a_run(report):
    write_run("a", seed=0)
    write_run("b", seed=1, level=4)
    write_run("c", lr=0.2, level=10)
    page = report("a", "b", "c")
    assert curve(page) == [[1, 2, 3], [5, 6, 7], [3, 4, 5], [11, 12, 13]]
    rows = page.locator("#differences tr").all_inner_texts()
    assert rows == ["\ta and 1 more seed\tc", "seed\t0, 1\t0", "lr\t0.1\t0.2"]

    legend = page.locator("#legend button", has_text="a and 1 more seed")
    legend.click()
    expect(page.locator(".plot .trace")).to_have_count(page.locator(".plot").count())
    assert curve(page) == [[11, 12, 13]]
    legend.click()
    expect(page.locator(".plot").first.locator(".trace")).to_have_count(4)


@pytest.mark.long
def test_equal_curves_all_show_on_an_axis_of_steps_and_a_hover_rounds_once(report):
    names = [f"a-sweep-over-the-rate-{number}" for number in range(3)]
    for number, name in enumerate(names):
        with new_run(name, f"lr = {number}\n") as folder:
            folder.add_metrics({"step": 0, "eval/reward": 0.5})
            for step in range(1, 21):
                folder.add_metrics({"step": step, "reward/mean": 0.1, "reward/std": 0.123549})
    page = report(*names)
    lines, points, _ = plots = page.locator(".plot").all()
    for plot in plots:
        expect(plot.locator(".xtitle")).to_have_text("step")
    for plot in (lines, points):
        image = Image.open(io.BytesIO(plot.screenshot())).convert("RGB")
        pixels = [pixel for _, pixel in image.getcolors(100_000)]
        for colour in ("#2563eb", "#ea580c", "#16a34a"):
            assert min(math.dist(pixel, ImageColor.getrgb(colour)) for pixel in pixels) < 60

    plots[2].locator(".nsewdrag").hover(force=True)
    label = re.compile(r"step \d+a-sw…the-rate-0 : 0\.12355a-sw…the-rate-1")
    expect(plots[2].locator(".hoverlayer")).to_contain_text(label)
    assert lines.evaluate("plot => plot.layout.yaxis.range") == [0, 0.2]


def test_a_running_run_and_one_that_has_only_begun(report):
    write_run("run", steps=2)
    write_run("new", steps=0, lr=1)
    Path("run/episodes/step-000003.jsonl").write_text('{"group": 0, "mess')
    with locked(Path("run")), Path("run/metrics.jsonl").open("a") as file:
        print('{"step": 3, "reward/me', end="", file=file, flush=True)
        page = report("run", "new")
    assert curve(page) == [[1, 2]]
    steps = page.locator("[data-label=Steps]").all_inner_texts()
    assert steps == ["2 of 3, unfinished", "0 of 3, unfinished"]
    assert page.inner_text("#count") == "12 of 12 training episodes"
    page.select_option("#run", "new")
    assert "This run has no training episodes." in page.inner_text("#episodes")


def test_a_run_is_said_to_have_got_worse_only_beyond_the_standard_error(report):
    tasks = [0.2, 0.4, 0.6, 0.8]

    def shifted(*shifts):
        return [[reward + shift for reward in tasks] for shift in shifts]

    runs = {
        "worse": shifted(0, -0.1, -0.3),
        "barely-worse": shifted(0, -0.0002),
        "one-task-lower": [tasks, [0.1996, *tasks[1:]]],
        "noisy": [tasks, [0.9, 0.4, 0.9, 0.2], [0.7, 0.1, 0.1, 0.7]],
        "peak": shifted(0, 0.4, -0.1),
        "better": shifted(0, -0.1, 0.1),
        "begun": [tasks],
        "constant": [tasks, tasks],
    }
    for name, evaluations in runs.items():
        rewards = {
            10 * n: {str(task): [reward] for task, reward in enumerate(evaluation)}
            for n, evaluation in enumerate(evaluations)
        }
        write_evaluations(rewards, name, settings="steps = 90\n")
    # Older runs have no held-out episodes to pair.
    for name, stderr in (("old-worse", 0.02), ("old-noisy", 0.05)):
        with new_run(name) as folder:
            for step, reward in enumerate((0.5, 0.4)):
                folder.add_metrics({"step": step, "eval/reward": reward, "eval/stderr": stderr})
    with new_run("hacked", 'checkpoint.metric = "eval/rewards/exact"\n') as folder:
        for step, exact in enumerate((0.0, 1.0, 0.25)):
            folder.add_metrics({"step": step, "eval/reward": step, "eval/rewards/exact": exact})
            episodes = [reply("", step, str(n), rewards={"exact": exact}) for n in range(3)]
            folder.add_evaluation(step, [("env", [episode]) for episode in episodes])
    page = report(*runs, "old-worse", "old-noisy", "hacked")
    worse = "This run only got worse: its held-out reward is clearly below that of step 0."
    noise = "The change in held-out reward since step 0 is within the noise."
    constant = "The held-out reward never changed, so it does not show whether the run learned."
    assert page.locator(".score").all_inner_texts() == [
        f"0.500 → 0.200\n{worse}",
        f"0.5000 → 0.4998\n{worse}",
        f"0.500 → 0.500\n{noise}",
        f"0.500 → 0.400\n{noise}\nThe best is 0.600, at step 10.",
        "0.500 → 0.400\nThe best is 0.900, at step 10.",
        "0.500 → 0.600",
        "0.500 at step 0",
        f"0.500 → 0.500\n{constant}",
        f"0.500 → 0.400\n{worse}",
        f"0.500 → 0.400\n{noise}",
        "0.000 → 2.000\nThe best eval/rewards/exact is 1.000, at step 1. The last is 0.250.",
    ]
    assert page.locator(".score .error").all_inner_texts() == [worse, worse, constant, worse]


def swipe_up(page, x, y):
    session = page.context.new_cdp_session(page)
    events = [("touchStart", 0), *(("touchMove", 20 * n) for n in range(1, 6))]
    for kind, distance in events:
        points = [{"x": x, "y": y - distance}]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_on_a_phone_all_figures_are_in_view_nothing_is_covered_and_a_swipe_scrolls(report):
    name = "a-run-with-a-long-name-" * 3
    write_evaluations({step: {"a": [step / 7]} for step in range(9)}, name)
    write_run("other")
    page = report(name, "other", **PHONE)
    assert "0.000 → 1.143" in page.inner_text("#runs")
    figures = page.locator("#runs td, .cell, .episode, .plot, #filters input, nav a")
    edges = figures.evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")
    assert max(edges) <= 390
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    plot = page.locator(".plot").first
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    area = plot.locator(".nsewdrag").bounding_box()
    axes = "plot => [plot.layout.xaxis.range, plot.layout.yaxis.range]"
    ranges = plot.evaluate(axes)
    top = page.evaluate("scrollY")
    swipe_up(page, area["x"] + 100, area["y"] + area["height"] - 20)
    for _ in range(100):
        if page.evaluate("scrollY") > top + 50:
            break
        page.wait_for_timeout(50)
    assert page.evaluate("scrollY") > top + 50
    assert plot.evaluate(axes) == ranges

    page.select_option("#run", "other")
    group = page.locator(".group").nth(1)
    is_uncovered = """group => {
        group.scrollIntoView();
        return [5, 50, 100, 200].every(y => group.contains(document.elementFromPoint(195, y)));
    }"""
    assert group.evaluate(is_uncovered)


def test_mistakes_get_one_message_and_nothing_is_overwritten(cli):
    write_run("run")
    assert "is not a run folder" in cli("report", "absent").err
    assert "is not a report" in cli("report", "run", "--out=run/config.toml").err
    assert [cli("report", "run").code for _ in range(2)] == [0, 0]
    Path("run/episodes/step-000002.jsonl").write_text('{"group": 0}\n')
    assert "episodes/step-000002.jsonl is damaged" in cli("report", "run").err
    Path("run/eval").mkdir()
    Path("run/eval/step-000002.jsonl").write_text('{"group": 0}\n')
    assert "eval/step-000002.jsonl is damaged" in cli("report", "run").err
    Path("run/changes.jsonl").write_text('{"step": 2}\n')
    assert "changes.jsonl is damaged" in cli("report", "run").err
    Path("run/metrics.jsonl").write_text('{"step": 1}\nnonsense\n')
    assert "metrics.jsonl is damaged at line 2" in cli("report", "run").err
