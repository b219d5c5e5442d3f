"""The command `report`."""

from pathlib import Path
from typing import Annotated

import typer

from grpohub.cli import terminal


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished or running.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file.")] = Path("report.html"),
) -> None:
    """Write one HTML file with the curves and episodes of some runs. It works offline."""
    from grpohub.tools.report.page import write_report

    write_report(runs, out)
    terminal.say(f"The report is in {out}.")
