"""What the page shows of one episode."""

from pathlib import Path

import grpohub as gh
from report.run_folders import HOSTILE, new_run, reply, write_group, write_run

RELEASED_RUN = Path(__file__).parents[1] / "fixtures/format-1"


def test_thinking_and_tool_calls_are_shown_as_text_and_drawings_as_pixels(report):
    write_run("run", metrics=False)
    page = report("run")
    best = page.locator(".group").first.locator(".episode").first
    messages = [
        "thinking\nHm.",
        'tool call\nlook({"at": "<b>sky</b>"})',
        "tool\nBlue.",
        f"assistant\n{HOSTILE} 3 1",
    ]
    assert best.locator(".message").all_inner_texts() == messages
    assert "reward 1.03 advantage +0.5" in best.inner_text()
    assert "source: image/svg+xml (not shown)" in best.inner_text()
    assert best.locator("img").evaluate("image => image.naturalWidth") == 20
    assert page.locator(".strip > button").all_inner_texts() == ["Step 1", "Step 2", "Step 3"]

    page.fill("#words", "<img src=x")
    page.locator(".strip").last.locator("img").click()
    assert page.locator("dialog .message").all_inner_texts() == ["user\nLook.", *messages]
    assert page.inner_text("#dialog-title") == f"Step 3 sea · {HOSTILE}"


def test_an_episode_that_ran_into_the_token_limit_says_cut_off(report, read_lines):
    write_group([reply("a", 1, cut_off=True, stop="max_turns"), reply("b", 0, stop="max_context")])
    page = report(RELEASED_RUN, "run")
    expected = []
    for file in sorted(RELEASED_RUN.glob("episodes/*"), reverse=True):
        lines = sorted(read_lines(file), key=lambda line: -line["reward"])
        expected += ["cut off" if line["cut_off"] else "terminated" for line in lines]
    assert set(expected) == {"cut off", "terminated"}
    assert page.locator(".ending").all_inner_texts() == expected
    assert "has no held-out episodes" in page.inner_text("#held-out")
    page.select_option("#outcome", "cut off")
    assert page.locator(".episode").count() == expected.count("cut off")

    page.click("#clear")
    page.select_option("#run", index=1)
    endings = page.locator(".ending").all_inner_texts()
    assert endings == ["cut off", "out of turns", "out of context"]


def test_a_conversation_opens_whole_at_full_width_and_leads_to_its_neighbours(report):
    long = "\n".join(f"Line {n}" for n in range(200))
    write_group([reply("short", 0), reply(long, 1)])
    page = report("run")
    page.locator(".episode .open").first.click()
    texts = page.locator("dialog pre")
    assert texts.all_inner_texts() == ["Question 1?", long]
    assert texts.last.bounding_box()["width"] > 0.85 * page.viewport_size["width"]
    assert texts.last.evaluate("text => text.scrollHeight <= text.clientHeight")
    page.click("#next")
    assert (texts.last.inner_text(), page.is_disabled("#next")) == ("short", True)
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#dialog-place") == "1 of 2"
    page.keyboard.press("Escape")
    page.wait_for_url("**/page.html")
    assert not page.is_visible("dialog")


def test_an_agents_branches_are_shown_with_their_roles_and_can_be_searched(report):
    branches = [
        [{"role": "user", "content": "Move."}, {"role": "assistant", "content": move}]
        for move in ("knight", "bishop")
    ]
    game = {"conversations": branches, "roles": ["black", "white"], "reply": "1-0", "reward": 0}
    summarised = [branches[0], reply("done", task="summary").messages]
    agent = gh.Episode(
        gh.Task("2", "?"), summarised[-1], "done", conversations=summarised, roles=["", ""]
    )
    with new_run("summarising") as folder:
        folder.add_episodes(1, [("research", [agent])], [[{}]])
    with new_run() as folder:
        group = [gh.Episode(gh.Task("1", "?"), branches[-1], role_rewards={"black": 1}, **game)]
        folder.add_episodes(1, [("game", group)], [[{"black": 0.5, "white": -0.5}]])
        folder.add_evaluation(1, [("game", group)])
    page = report("run", "summarising")
    assert page.locator(".group .branch > summary").all_inner_texts() == [
        "Branch 1 of 2, black, advantage 0.5",
        "Branch 2 of 2, white, advantage -0.5",
    ]
    held_out = page.locator(".task .branch > summary").all_inner_texts()
    assert held_out == ["Branch 1 of 2, black", "Branch 2 of 2, white"]
    assert "black gets +1" in page.inner_text(".group .facts")
    visible = page.locator(".group .message:visible")
    assert visible.all_inner_texts() == ["user\nMove.", "assistant\nbishop", "result\n1-0"]

    page.click(".group .open")
    whole = page.locator("dialog pre:visible").all_inner_texts()
    assert whole == ["Move.", "knight", "Move.", "bishop", "1-0"]
    page.click("#close")
    page.wait_for_url("**/page.html")
    page.fill("#words", "knight")
    assert "assistant\nknight" in visible.all_inner_texts()

    page.click("#clear")
    page.select_option("#run", "summarising")
    assert page.inner_text(".group .preview") == "Move."
    assert visible.all_inner_texts() == ["user\nQuestion summary?", "assistant\ndone"]
