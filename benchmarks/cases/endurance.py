"""Follow a tiny model's memory over a long run, and time the report on that run."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

import grpohub as gh
import random_models
from measuring import MODEL, print_table, seconds_of

SETTINGS = {
    "device": "cpu",
    "batch.drop": False,
    "optimizer.lr": 1e-4,
    "sampling.lag": 2,
    "kl.weight": 0.01,
    "eval.every": 50,
}


def main(steps: Annotated[int, typer.Option(min=10)] = 1000) -> None:
    """Print the mean resident memory in each tenth of the run, and the report's time and size."""
    resident_mb: list[float] = []

    def record_memory(metrics: dict[str, Any]) -> None:
        resident_mb.append(psutil.Process().memory_info().rss / 1e6)

    with tempfile.TemporaryDirectory() as scratch:
        model, run, page = (Path(scratch, name) for name in ("model", "run", "report.html"))
        random_models.save_tiny_llama(model, template_of=MODEL)
        gh.train(
            "reverse-text",
            model=str(model),
            steps=steps,
            out=run,
            settings=SETTINGS,
            callbacks=[record_memory],
            quiet=True,
        )
        tenths = [resident_mb[n * steps // 10 : (n + 1) * steps // 10] for n in range(10)]
        print_table(
            [
                {"tenth of the run": number, "resident MB": f"{statistics.fmean(tenth):.0f}"}
                for number, tenth in enumerate(tenths, start=1)
            ]
        )
        command = [sys.executable, "-m", "grpohub", "report", run, "--out", page]
        seconds = seconds_of(subprocess.check_call, command)
        size_mb = page.stat().st_size / 1e6
        print_table([{"report, s": f"{seconds:.1f}", "report, MB": f"{size_mb:.1f}"}])
