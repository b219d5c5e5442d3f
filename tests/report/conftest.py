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


@pytest.fixture(scope="module")
def desktop(browser):
    """One tab for a module's tests, because a new window costs more than most of them do."""
    return browser.new_context(offline=True).new_page()


@pytest.fixture
def report(browser, desktop, cli):
    """Opens a report. It may fetch nothing, log no error, and run none of a model's text."""
    pages = []
    troubles = []
    listeners = {
        "pageerror": lambda error: troubles.append(error),
        "console": lambda note: note.type == "error" and troubles.append(note.text),
        "request": lambda sent: sent.is_navigation_request() or troubles.append(sent.url),
    }

    def show(*runs, **device):
        page = browser.new_context(offline=True, **device).new_page() if device else desktop
        pages.append(page)
        for event, listener in listeners.items():
            page.on(event, listener)
        assert cli("report", *runs, "--out=page.html").code == 0
        page.goto(Path("page.html").resolve().as_uri())
        return page

    yield show
    for page in pages:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        assert (troubles, page.evaluate("window.hit")) == ([], None)
