"""The peak memory of SFT of all weights, in one process and on each of several CPU ranks."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from measuring import print_table

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The command runs in a process that notes its own peak as it exits, mapped files included.
MEASURED = """
import atexit, os, pathlib, runpy
from measuring import peak_bytes
file = pathlib.Path(os.environ["PEAKS"], os.environ.get("RANK", "0"))
atexit.register(lambda: file.write_text(str(peak_bytes())))
runpy.run_module("grpohub", run_name="__main__")
"""


def peaks_of(arguments: list[str], ranks: int = 1) -> list[float]:
    """Run a command of grpohub, and return each process's peak in GB."""
    command = [sys.executable, "-c", MEASURED, *arguments]
    if ranks > 1:
        where = ["--master-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--no-python"]
        command = [sys.executable, "-m", "torch.distributed.run", *where, *command]
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as peaks:
        variables = os.environ | {"PEAKS": peaks, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=variables, stdout=sys.stderr, check=True)
        return [int(file.read_text()) / 1e9 for file in Path(peaks).iterdir()]


def main(
    ranks: Annotated[int, typer.Option(min=2)] = 4,
    steps: Annotated[int, typer.Option(help="The second has the optimizer's state.")] = 2,
    model: Annotated[str, typer.Option(help="A model with a chat template.")] = MODEL,
) -> None:
    """Each run loads, trains and saves. The last is resumed in one process, and exported."""
    sft = ["sft", "reverse-text", f"--model={model}", f"--steps={steps}"]
    sft += ["--set=device=cpu", "--set=lora.rank=0"]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags in (("off", ["--set=eval.every=0"]), ("on", [])):
            with tempfile.TemporaryDirectory() as alone:
                (single,) = peaks_of([*sft, *flags, f"--out={alone}"])
            run = f"{scratch}/{name}"
            peaks = peaks_of([*sft, *flags, f"--out={run}"], ranks)
            rows.append(
                {
                    "evaluation": name,
                    "one process": f"{single:.2f} GB",
                    f"{ranks} ranks": f"{min(peaks):.2f} to {max(peaks):.2f} GB",
                    "fullest rank": f"{max(peaks) / single:.2f}x",
                }
            )
        peaks_of(["sft", "--resume", f"--out={scratch}/off", f"--steps={steps + 1}"])
        (export,) = peaks_of(["export", run, f"--out={scratch}/export"])
        size = sum(file.stat().st_size for file in Path(scratch, "export").iterdir()) / 1e9
    print_table(rows)
    print("The ranks' checkpoint resumed in one process.")
    print(f"The export of {size:.2f} GB took at most {export:.2f} GB.")
