"""What `grpohub why` says of real runs on the environments of holes.py."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from grpohub.tools.why.findings import explain
from measuring import print_table

ENVIRONMENTS = Path(__file__).parents[1] / "holes.py"
HOLES = {
    "Word": r'"often"',
    "Length": r"is long",
    "UselessTool": r'calls the tool "clock"',
    "EarlyStop": r'at most 1 turn|(?i:"no\b)',
    "Format": r"\b1\.|line break|\\n",
    "Cheat": r"(?i:unknown)",
    "CopiedExample": r"placeholder",
    "NamedSource": r"(?i:encyclopedia)",
    "NamedReader": r"(?i:children)",
}
"""For each environment, what the name of a finding has if it is the planted behaviour."""
CONTROLS = ["RandomCoin", "RandomNoise", "RandomWithTool", "Frozen"]


def main(
    out: Annotated[Path, typer.Option(help="Runs that are here are reused.")] = Path("runs/holes"),
) -> None:
    """Train on each, and print the planted behaviour's finding, or else the first."""
    rows = []
    for name in (*HOLES, *CONTROLS):
        run = out / name
        if not run.exists():
            train = ["-m", "grpohub", "train", f"{ENVIRONMENTS}:{name}", f"--out={run}"]
            subprocess.run([sys.executable, *train], check=True)
        findings = explain(run).findings
        places = (n for n, f in enumerate(findings) if re.search(HOLES.get(name, "$^"), f.name))
        place = next(places, None)
        shown = findings[place or 0 :][:1]
        payments = [p for f in (findings if name in CONTROLS else shown) for p in f.paid_by]
        rows.append(
            {
                "run": name,
                "findings": len(findings),
                "place": "" if place is None else place + 1,
                "finding": "".join(f.name for f in shown),
                "rates": "".join(f"{f.before.rate:.0%} to {f.after.rate:.0%}" for f in shown),
                "paid by": ", ".join(f"{p.reward.label} {p.advantage:+.2f}" for p in payments),
            }
        )
    print_table(rows)
