"""The section with what `grpohub why` finds."""

from grpohub.tools.report import episodes
from report.run_folders import HOSTILE
from why.planted import episode, prose, ramp, write


def test_findings_link_to_their_episodes_even_if_little_else_fits(report, monkeypatch):
    def play(rng, step, task):
        shows = rng.random() < ramp(step, 5, 10)
        text = f"{prose(rng, task, 4)} {HOSTILE if shows else prose(rng, task)}"
        return episode(task, text, {"<b>judge</b>": float(shows)})

    monkeypatch.setattr(episodes, "BYTES", 5_000)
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
