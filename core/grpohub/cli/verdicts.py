"""Showing what `grpohub check` found."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from grpohub.app.progress import number
from grpohub.cli import terminal
from grpohub.errors import RunError, UsageError
from grpohub.runs.disk import write_whole
from grpohub.tools.check.findings import Learnability, Verdict


def check_out(out: Path, model: str | None) -> None:
    if model is None:
        raise UsageError("--out writes each task's difficulty for a model; give --model too.")
    if out.exists() or not out.parent.is_dir():
        raise UsageError(f"--out must name a new file in a folder that exists, which {out} is not.")


def write_difficulty(found: Learnability, out: Path) -> None:
    try:
        write_whole(out, "".join(json.dumps(row) + "\n" for row in found.difficulty))
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror}.") from error
    terminal.say_to_stderr(f"To train on the tasks in between: --set difficulty.file={out}")


def as_json(verdict: Verdict) -> dict[str, Any]:
    return {"ok": not verdict.faults, **dataclasses.asdict(verdict)}


def show(verdict: Verdict) -> None:
    if verdict.policies:
        rows = [(s.policy, number(s.reward), number(s.solve), s.tasks) for s in verdict.policies]
        terminal.section("Trivial baseline policies", [("", "reward", "solve", "tasks"), *rows])
    if verdict.learnability:
        _show_learnability(verdict.learnability)
    for finding in verdict.findings:
        terminal.say(f"{finding}\n", "red" if finding.severity == "fault" else "yellow")
    if verdict.skipped:
        terminal.say(f"Not checked: {'; '.join(verdict.skipped)}.")
    read = " and ".join(f"{count:,} {split}" for split, count in verdict.tasks_read.items())
    faults = len(verdict.faults)
    warnings = len(verdict.findings) - len(verdict.faults)
    terminal.say(
        f"{verdict.env} {'fails' if faults else 'passes'}: {_counted(faults, 'fault')}, "
        f"{_counted(warnings, 'warning')}; {read or 'no'} tasks read.",
        "bold",
    )


def _show_learnability(found: Learnability) -> None:
    rows = [
        ("reward", ", ".join(f"{name} {value:.3f}" for name, value in found.reward.items())),
        ("groups that vary", f"{found.varied:.0%}"),
        (f"pass@1, pass@{found.k}", f"{found.pass_at_1:.0%}, {found.pass_at_k:.0%}"),
        ("cut off", f"{found.cut_off:.0%}"),
        ("unscored", str(found.unscored)),
        ("verdict", f"{found.verdict}. {found.advice}"),
    ]
    terminal.section(f"The model, on {len(found.difficulty)} tasks x {found.k}", rows)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
