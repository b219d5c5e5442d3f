"""The commands `report`, `why` and `export`, which read a run's folder."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from grpohub.cli import options, terminal


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished or running.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file.")] = Path("report.html"),
) -> None:
    """Write one HTML file with the curves and episodes of some runs. It works offline."""
    from grpohub.tools.report.page import write_report

    write_report(runs, out)
    terminal.say(f"The report is in {out}.")


def why(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="Finished or running.")],
    text: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="Measure only this, in what the model wrote."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Find the behaviours that changed in a run, when they began, and which reward paid."""
    from grpohub.cli import explanations
    from grpohub.tools.why.findings import explain

    run = run.expanduser()
    explanation = explain(run, text)
    if json:
        terminal.print_json(explanations.as_json(explanation))
    else:
        explanations.show(run, explanation)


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
