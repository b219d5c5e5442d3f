"""A report of a run that saved secrets, as older versions did."""

from pathlib import Path

import grpohub as gh
from grpohub.runs.changes import Change
from grpohub.tools.report.page import write_report
from grpohub.types.episode import Attachment
from report.run_folders import new_run

SETTINGS = """
[env]
key = "question"
accessToken = "OLD-in-settings"
args = ["--api-key", "OLD-in-a-list"]
"""


def test_a_report_shows_no_secret_of_the_runs_files(monkeypatch):
    messages = [
        {"role": "user", "content": "Use OLD-in-settings, OLD-in-a-list or OLD-replaced."},
        {"role": "assistant", "content": "connect(password='written')"},
        {"role": "tool", "content": "429 for https://host/?token=OLD-never-saved"},
    ]
    episode = gh.Episode(
        gh.Task("1", "?"),
        messages,
        attachments={"log": Attachment(b"sent OLD-in-settings", "text/plain")},
        error="PermissionError: Invalid API key OLD-in-an-error",
    )
    replaced = {"rewards.judge.dsn": {"old": "password=OLD-replaced", "new": "host=db"}}
    with new_run(settings=SETTINGS) as folder:
        folder.set_changes([Change(step=1, settings=replaced, alters_score=False)])
        folder.add_episodes(1, [("env", [episode])], [[{}]])
    assert "OLD-in-settings" in Path("run/episodes/step-000001.jsonl").read_text()
    write_report([Path("run")], Path("report.html"))
    page = Path("report.html").read_text()
    assert "OLD-" not in page
    assert all(text in page for text in ("question", "password='written'", "env.accessToken"))
