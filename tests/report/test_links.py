"""The URL of the dialog, and the browser's history."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from grpohub.tools.report import episodes
from grpohub.tools.report import page as report_page
from grpohub.tools.report.loading import load_families
from report.run_folders import new_run, reply, write_evaluations, write_group


def dialog_reply(page):
    return expect(page.locator("dialog[open] [data-role=assistant] pre"))


@pytest.mark.long
def test_back_closes_the_dialog_and_forward_and_reload_open_it_again(report):
    write_group([reply("of another run")], "first")
    write_evaluations({0: {"a": [0]}, 5: {"a": [1]}}, "held", "seed = 1\nlr = 1\n", metrics=False)
    write_group([reply("poor", 0), reply("good", 2), reply("fair", 1)], "a&b #2")
    page = report("first", "a&b #2", "held")
    start = page.url
    page.select_option("#run", "a&b #2")
    page.locator(".open").first.click()
    page.click("#next")
    link = page.url
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    assert page.url == start
    expect(page.locator(".open").first).to_be_focused()
    for reopen in (page.go_forward, page.reload):
        reopen()
        dialog_reply(page).to_have_text("fair")
        assert page.inner_text("#dialog-place") == "2 of 3"
        assert page.inner_text("#dialog-run") == "a&b #2"
    page.click("#close")
    expect(page).to_have_url(start)

    page.select_option("#run", "held")
    page.locator(".task .open").last.click()
    page.reload()
    dialog_reply(page).to_have_text("a at 5")

    # A reader who came by a link stays on the page when the dialog closes.
    page.goto("about:blank")
    page.goto(link)
    dialog_reply(page).to_have_text("fair")
    page.keyboard.press("Escape")
    expect(page).to_have_url(start)
    page.goto(link.replace("step=1", "step=9"))
    expect(page.locator("dialog[open]")).to_contain_text("not in this report")


def test_a_plain_link_opens_an_episode_of_the_first_required_group_whatever_fits(
    report, monkeypatch
):
    with new_run("a b") as folder:
        for step in range(1, 10):
            groups = [
                (env, [reply(f"{step} {env} {place}", place) for place in range(3)])
                for env in ("sea", "sky & co")
            ]
            folder.add_episodes(step, groups, [[{"": 0}] * 3] * 2)

    def choose(runs, transcripts, *_):
        return episodes.choose_episodes(runs, transcripts, {runs[0]: [(99, 0), (4, 1), (9, 0)]})

    monkeypatch.setattr(report_page, "choose_episodes", choose)
    assert report("a b").inner_text("#count") == "54 of 54 training episodes"
    monkeypatch.setattr(episodes, "BYTES", 1)
    page = report("a b")
    assert page.inner_text("#count") == "3 of 3 training episodes"
    assert "1 of its 9 steps" in page.inner_text("#left-out")

    (run,) = load_families([Path("a b")])[0].runs
    add_link = """href => document.querySelector("#episodes").append(
        Object.assign(document.createElement("a"), {href, id: "link", textContent: "Example"}))"""
    page.evaluate(add_link, episodes.episode_link(run, 4, "sky & co", 1, 0))
    page.click("nav >> text=Runs")
    for _ in range(2):
        page.click("#link")
        top = page.evaluate("scrollY")
        dialog_reply(page).to_have_text("4 sky & co 0")
        page.keyboard.press("Escape")
        page.wait_for_url("**#runs")
        expect(page.locator("#link")).to_be_focused()
        assert page.evaluate("scrollY") == top > 0
