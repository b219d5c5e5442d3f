"""The command `export`."""

from pathlib import Path
from typing import Annotated

import typer

from grpohub.cli import terminal


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, or one of its checkpoints.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a run's merged weights, tokenizer and model card, for transformers and vLLM."""
    from grpohub.export import export as export_run

    terminal.say(f"{export_run(run, out)} is exported to {out}.")
