"""The commands `report` and `export`, which read a run's folder."""

from pathlib import Path
from typing import Annotated, Literal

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


def export(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="Its newest checkpoint, or RUN:best, or RUN:STEP.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "auto"],
        typer.Option(help="The weights' dtype. `auto` is the base model's own."),
    ] = "float32",
) -> None:
    """Write a run's merged weights, tokenizer and model card, for transformers and vLLM."""
    from grpohub.tools.export import export as export_run

    terminal.say(f"{export_run(run, out, dtype)} is exported to {out}.")
