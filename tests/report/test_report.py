"""In a real browser: Chromium or Chrome, from the PATH."""

import io
import itertools
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import grpohub as gh
from grpohub.api.values import Attachment
from grpohub.report import episodes
from grpohub.runs.folder import locked

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), 0
)
HOSTILE = "</script><script>window.hit = 1</script><img src=x onerror='window.hit = 2'><!--"
CALL = {"function": {"name": "look", "arguments": '{"at": "<b>sky</b>"}'}}


def png(shade):
    file = io.BytesIO()
    Image.new("RGB", (20, 20), (shade, 0, 0)).save(file, "PNG")
    return file.getvalue()


def episode(step, member):
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "Hm."},
        {"role": "tool", "content": "Blue."},
        {"role": "assistant", "content": f"{HOSTILE} {step} {member}"},
    ]
    attachments = {
        "drawing": Attachment(png(step % 256), "image/png"),
        "source": Attachment(b"<svg onload='window.hit = 3'/>", "image/svg+xml"),
    }
    reward = None if member == 2 else member + step / 100
    return gh.Episode(gh.Task(HOSTILE, "?"), messages, attachments=attachments, reward=reward)


def write_run(name, steps=3, seed=0, lr=0.1, level=0.0):
    with locked(Path(name)) as folder:
        folder.start({}, {"command": "train"})
        settings = f"seed = {seed}\nsteps = 3\nenvironment = {json.dumps(HOSTILE)}\nlr = {lr}\n"
        folder.set_config(settings)
        for step in range(1, steps + 1):
            folder.add_metrics({"step": step, "reward/mean": level + step, f"metrics/{HOSTILE}": 1})
            groups = [(env, [episode(step, n) for n in range(3)]) for env in ("sea", "sky")]
            folder.add_episodes(step, groups, [[{"": -0.5}, {"": 0.5}, {}]] * 2)


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def report(browser, cli):
    """Opens a report. It may fetch nothing, log no error, and run none of a model's text."""
    page, troubles = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda note: note.type == "error" and troubles.append(note.text))
    page.on("request", lambda sent: sent.is_navigation_request() or troubles.append(sent.url))

    def show(*runs):
        assert cli("report", *runs, "--out=page.html").code == 0
        page.goto(Path("page.html").resolve().as_uri())
        page.wait_for_selector("#filters")
        return page

    yield show
    assert (troubles, page.evaluate("window.hit")) == ([], None)
    page.close()


def curve(page):
    page.wait_for_selector(".js-plotly-plot .scatterlayer path", state="attached")
    return page.locator(".js-plotly-plot").first.evaluate("plot => plot.data.map(trace => trace.y)")


def test_conversations_are_shown_as_text_and_drawings_as_pixels(report):
    write_run("run")
    page = report("run")
    best = page.locator(".group").first.locator(".episode").first
    assert best.locator(".message").all_inner_texts() == [
        "thinking\nHm.",
        'tool call\nlook({"at": "<b>sky</b>"})',
        "tool\nBlue.",
        f"assistant\n{HOSTILE} 3 1",
    ]
    assert "reward 1.03 advantage +0.5" in best.inner_text()
    assert "source: image/svg+xml (not shown)" in best.inner_text()
    assert best.locator("img").evaluate("image => image.naturalWidth") == 20
    assert page.locator(".strip > button").all_inner_texts() == ["Step 1", "Step 2", "Step 3"]
    assert curve(page) == [[1, 2, 3]]


def test_filters(report):
    write_run("run")
    page = report("run")
    counts = [page.locator(".episode").count()]
    for narrow in (
        lambda: page.select_option("#env", "sky"),
        lambda: page.fill("#least", "0.015"),
        lambda: page.click("text=Step 2 >> nth=0"),
        lambda: page.fill("#most", "1"),
        lambda: page.fill("#words", "absent"),
    ):
        narrow()
        counts.append(page.locator(".episode").count())
    assert counts == [18, 9, 5, 2, 1, 0]


def test_seeds_show_as_a_mean_in_a_band_and_other_runs_beside_them(report):
    write_run("a", seed=0)
    write_run("b", seed=1, level=4)
    write_run("c", lr=0.2, level=10)
    page = report("a", "b", "c")
    assert curve(page) == [[1, 2, 3], [5, 6, 7], [3, 4, 5], [11, 12, 13]]
    rows = page.locator("#differences tr").all_inner_texts()
    assert rows == ["\ta and 1 more seed\tc", "seed\t0, 1\t0", "lr\t0.1\t0.2"]


def test_a_running_run_and_one_that_has_only_begun(report):
    write_run("run", steps=2)
    write_run("new", steps=0, lr=1)
    with locked(Path("run")), Path("run/metrics.jsonl").open("a") as file:
        print('{"step": 3, "reward/me', end="", file=file, flush=True)
        page = report("run", "new")
    assert curve(page) == [[1, 2]] and "2 of 3, unfinished" in page.inner_text("#runs")


def test_a_long_run_is_thinned_evenly_and_the_page_says_so(report, monkeypatch):
    monkeypatch.setattr(episodes, "BYTES", 100_000)
    write_run("run", steps=1000)
    page = report("run")
    steps = list(map(int, page.locator("#step option").all_inner_texts()[1:]))
    assert (steps[0], steps[-1]) == (1, 1000)
    assert max(b - a for a, b in itertools.pairwise(steps)) < 3 * 1000 / len(steps)
    assert f"episodes of {len(steps)} of its 1,000 steps" in page.inner_text("#left-out")
    assert curve(page)[0][:2] == [1.5, 3.5] and "mean of up to 2 steps" in page.inner_text("#runs")


def test_mistakes_get_one_message_and_nothing_is_overwritten(cli):
    write_run("run")
    assert "is not a run folder" in cli("report", "absent").err
    assert "is not a report" in cli("report", "run", "--out=run/config.toml").err
    assert [cli("report", "run").code for _ in range(2)] == [0, 0]
    Path("run/episodes/step-000002.jsonl").write_text('{"group": 0}\n')
    assert "step-000002.jsonl is damaged" in cli("report", "run").err
    Path("run/metrics.jsonl").write_text('{"step": 1}\nnonsense\n')
    assert "metrics.jsonl is damaged at line 2" in cli("report", "run").err


def test_an_agents_branches_are_shown_with_their_roles_and_can_be_searched(report):
    branches = [
        [{"role": "user", "content": "Move."}, {"role": "assistant", "content": move}]
        for move in ("knight", "bishop")
    ]
    game = {"conversations": branches, "roles": ["black", "white"], "reply": "1-0", "reward": 0}
    with locked(Path("run")) as folder:
        folder.start({}, {"command": "train"})
        folder.set_config("seed = 0\n")
        folder.add_metrics({"step": 1, "reward/mean": 0})
        group = [gh.Episode(gh.Task("1", "?"), branches[-1], **game)]
        folder.add_episodes(1, [("game", group)], [[{"black": 0.5, "white": -0.5}]])
    page = report("run")
    assert page.locator(".branch > summary").all_inner_texts() == [
        "Branch 1 of 2, black, advantage 0.5",
        "Branch 2 of 2, white, advantage -0.5",
    ]
    assert page.locator(".episode .message:visible").all_inner_texts() == [
        "assistant\nbishop",
        "result\n1-0",
    ]
    page.fill("#words", "knight")
    page.locator(".branch > summary").first.click()
    assert "knight" in page.locator(".episode").inner_text()
