"""A CPU training step alone, and beside one busy process. The two cases take turns in one run."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

import with_grpohub
from grpohub.types.tokens import Sample
from measuring import MODEL, print_table
from workloads import WORKLOADS


def main(
    steps: Annotated[int, typer.Option(help="Timed steps of each kind.")] = 3,
    model: Annotated[str, typer.Option(help="A model with the ChatML template.")] = MODEL,
) -> None:
    """Print the median step of the workload `short` in each case, and their ratio."""
    busy = psutil.Popen([sys.executable, "-c", "while True: pass"], stdin=subprocess.DEVNULL)
    seconds: list[float] = []

    def on_step(metrics: dict[str, Any], samples: Sequence[Sample]) -> None:
        seconds.append(metrics["time/step"])
        if len(seconds) % 2 == 0:
            busy.resume()
        else:
            busy.suspend()

    try:
        busy.suspend()
        with tempfile.TemporaryDirectory() as scratch:
            with_grpohub.train(WORKLOADS["short"], model, 1 + 2 * steps, Path(scratch), on_step)
    finally:
        busy.kill()
    # The first step warms up.
    alone = statistics.median(seconds[1::2])
    beside = statistics.median(seconds[2::2])
    row = {
        "alone, s": f"{alone:.1f}",
        "beside a busy process, s": f"{beside:.1f}",
        "ratio": f"{beside / alone:.2f}x",
    }
    print_table([row])
