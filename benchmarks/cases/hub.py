"""Time `grpohub list` among many plugins, and the start of training on a large file."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from measuring import MODEL, in_own_process, peak_bytes, print_table


def save_model(folder: Path) -> None:
    # A command's peak memory starts at that of its parent, so the parent never imports torch.
    import random_models

    random_models.save_tiny_llama(folder, template_of=MODEL)


def measure(label: str, *arguments: str, path: Path | None = None) -> dict[str, str]:
    """Run a grpohub command, and return its time and peak memory as a row of the table."""
    began = time.perf_counter()
    variables = dict(os.environ)
    if path is not None:
        variables["PYTHONPATH"] = str(path)
    words = [sys.executable, "-m", "grpohub", *arguments]
    with subprocess.Popen(
        words, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`grpohub {' '.join(arguments)}` failed:\n{output}")
    return {
        "command": label,
        "s": f"{time.perf_counter() - began:.2f}",
        "peak GB": f"{peak_bytes(usage) / 1e9:.2f}",
    }


def lay_out_plugins(site: Path, count: int) -> None:
    for n in range(count):
        info = site / f"plugin{n}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin{n}\nVersion: 1.0\n")
        points = f"[grpohub.envs]\nenv{n} = p{n}:Env\n[grpohub.rewards]\nreward{n} = p{n}:score\n"
        (info / "entry_points.txt").write_text(points)


def write_tasks(path: Path, count: int) -> None:
    with path.open("w") as file:
        if path.suffix == ".csv":
            file.write("prompt,answer\n")
        for n in range(count):
            row = {
                "prompt": f"A shop has {n} pears and buys 7 more. How many now?",
                "answer": n + 7,
            }
            csv = f"{row['prompt']},{row['answer']}"
            print(csv if path.suffix == ".csv" else json.dumps(row), file=file)


def main(
    plugins: Annotated[int, typer.Option()] = 200,
    tasks: Annotated[int, typer.Option(min=101, help="In the large files.")] = 10**6,
) -> None:
    """Print the time and peak memory of each command, from one run of it."""
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        lay_out_plugins(site, plugins)
        rows = [measure("list", "list"), measure(f"list with {plugins} plugins", "list", path=site)]
        model = Path(scratch, "model")
        in_own_process(save_model, model)
        for count, suffix in ((100, "csv"), (tasks, "csv"), (tasks, "jsonl")):
            file = Path(scratch, f"{count}.{suffix}")
            write_tasks(file, count)
            flags = [f"--set=env.path={file}", "--set=sampling.max_tokens=4", "--steps=1"]
            flags += [f"--model={model}", f"--out={file}-run"]
            label = f"one step on {count:,} tasks, {suffix}"
            rows.append(measure(label, "train", "dataset", *flags))
    print_table(rows)
