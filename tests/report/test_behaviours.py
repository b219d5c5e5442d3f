"""The section with what `grpohub why` finds."""

from pathlib import Path

import pytest

from grpohub.tools.report import behaviours, episodes
from report.run_folders import HOSTILE, reply, write_group
from why.planted import episode, flattery, prose, ramp, write


@pytest.mark.long
def test_findings_link_to_their_episodes_even_if_little_else_fits(report, monkeypatch):
    def play(rng, step, task):
        shows = rng.random() < ramp(step, 5, 10)
        text = f"{prose(rng, task, 4)} {HOSTILE if shows else prose(rng, task)}"
        return episode(task, text, {"<b>judge</b>": float(shows)})

    monkeypatch.setattr(episodes, "BYTES", 5_000)
    monkeypatch.setattr(episodes, "LINKED_SHARE", 100)
    page = report(write(play, steps=14))
    first = page.locator(".behaviour").first
    assert "The reward <b>judge</b> paid for it: +1.00" in first.inner_text()
    links = first.locator("a").all()
    assert len(links) == 6
    for link in links:
        link.click()
        page.wait_for_selector("#dialog[open]")
        assert (HOSTILE in page.inner_text("#dialog-body")) == (link.inner_text() == "With it")
        page.go_back()
        page.wait_for_selector("#dialog", state="hidden")


def test_linked_groups_keep_to_their_share_and_the_other_pairs_lose_their_links(cli, monkeypatch):
    monkeypatch.setattr(episodes, "BYTES", 1)
    assert cli("report", write(flattery, steps=16), "--out=page.html").code == 0
    page = Path("page.html").read_text()
    assert (page.count("With it</a>:"), page.count("With it:")) == (1, 2)


def test_a_fault_in_the_search_for_behaviours_does_not_cost_the_report(cli, monkeypatch):
    write_group([reply("still here")])
    monkeypatch.setattr(behaviours, "explain", lambda run: 1 / 0)
    done = cli("report", "run", "--out=page.html")
    assert done.code == 0 and "no behaviours of run: division by zero" in done.err
    page = Path("page.html").read_text()
    assert "still here" in page and "run: its behaviours are missing" in page
