"""Showing what `grpohub study` found."""

from pathlib import Path

from grpohub.cli import terminal
from grpohub.tools.study.folder import REPORT
from grpohub.tools.study.outcome import COLUMNS, Outcome


def show(outcome: Outcome, out: Path) -> None:
    rows = [COLUMNS, *outcome.table()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    terminal.say(f"\n{outcome.question}".rstrip(), "bold")
    for row in rows:  # Rows are never wrapped, which would cut numbers in two.
        terminal.say("  ".join(map(str.ljust, row, widths)).rstrip())
    terminal.say("\n".join(["", *outcome.notes()]))
    if outcome.verdict:
        terminal.say(f"Verdict: {outcome.verdict}", "bold")
    if (out / REPORT).exists():
        terminal.say(f"The report is in {out / REPORT}.")
