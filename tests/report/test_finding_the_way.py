"""Where the keyboard's focus goes, and which run an episode belongs to."""

import pytest
from playwright.sync_api import expect

from report.run_folders import new_run, reply, write_group

IS_FOCUS_UNCOVERED = """() => {
    const {left, top} = document.activeElement.getBoundingClientRect();
    return document.activeElement.contains(document.elementFromPoint(left + 4, top + 4));
}"""


@pytest.mark.long
def test_the_focus_follows_the_reader_and_is_never_behind_the_filter_bar(report):
    groups = [("env", [reply("good", 1, str(n)), reply("poor", 0, str(n))]) for n in range(14)]
    with new_run() as folder:
        folder.add_evaluation(1, groups)
        folder.add_episodes(1, groups, [[{}, {}]] * 14)
    page = report("run")
    first_new = {"tasks": page.locator(".task > summary").nth(8)}
    first_new["groups"] = page.locator(".group").nth(12).locator(".open").first
    for noun, control in first_new.items():
        page.locator(f"text=Show more {noun}").press("Enter")
        page.keyboard.press("Tab")
        expect(control).to_be_focused()

    page.keyboard.press("Enter")
    page.locator("#next").press("Enter")
    assert page.inner_text("#dialog-place") == "2 of 2"
    expect(page.locator("#next")).to_be_focused()
    page.keyboard.press("Escape")
    page.wait_for_url("**/page.html")
    expect(first_new["groups"]).to_be_focused()

    # These lead up through the groups and into the held-out tasks.
    for _ in range(34):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(IS_FOCUS_UNCOVERED)

    page.fill("#words", "absent")
    page.locator("#episodes >> text=Clear the filters").press("Enter")
    expect(page.locator("#episodes")).to_be_focused()


def test_an_episode_names_its_run_where_the_filter_bar_scrolls_away(report):
    write_group([reply("a")], "first")
    write_group([reply("b")], "second")
    page = report("first", "second", viewport={"width": 1000, "height": 700})
    page.select_option("#run", "second")
    assert "second" in page.inner_text(".episode")
    assert page.inner_text("#episodes h2") == "Training groups second"
