"""Reports open in a real browser: Chromium or Chrome, from the PATH."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def report(browser, cli):
    """Opens a report. It may fetch nothing, log no error, and run none of a model's text."""
    pages = []
    troubles = []

    def show(*runs, **device):
        page = browser.new_context(offline=True, **device).new_page()
        pages.append(page)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda note: note.type == "error" and troubles.append(note.text))
        page.on("request", lambda sent: sent.is_navigation_request() or troubles.append(sent.url))
        assert cli("report", *runs, "--out=page.html").code == 0
        page.goto(Path("page.html").resolve().as_uri())
        return page

    yield show
    hits = [page.evaluate("window.hit") for page in pages]
    for page in pages:
        page.context.close()
    assert (troubles, hits) == ([], [None] * len(pages))
