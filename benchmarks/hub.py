"""Time `list` among many plugins, `check`, and the start of training on a large file."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from endurance import save_tiny_model

CHECKED = ("reverse-text", "gridworld", "gym:FrozenLake-v1", "gym:Taxi-v4", "sec-search")


def command(*arguments: object, path: Path | None = None) -> str:
    """A command's time and peak memory."""
    began = time.perf_counter()
    variables = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    words = [sys.executable, "-m", "grpohub", *map(str, arguments)]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(words, env=variables, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(words)}")
    return f"{time.perf_counter() - began:.2f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def lay_out_plugins(site: Path, count: int) -> None:
    for n in range(count):
        (info := site / f"plugin{n}-1.0.dist-info").mkdir(parents=True)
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
    plugins: Annotated[int, typer.Option()] = 200, tasks: Annotated[int, typer.Option()] = 10**6
) -> None:
    with tempfile.TemporaryDirectory() as name:
        lay_out_plugins(site := (scratch := Path(name)) / "site", plugins)
        print(f"list: {command('list')}; with {plugins} plugins: {command('list', path=site)}")
        for env in CHECKED:
            print(f"check {env}: {command('check', env)}")
        save_tiny_model(scratch / "model")
        for count, suffix in ((100, "csv"), (tasks, "csv"), (tasks, "jsonl")):
            write_tasks(file := scratch / f"{count}.{suffix}", count)
            flags = [f"--set=env.path={file}", "--set=sampling.max_tokens=4", "--steps=1"]
            flags += [f"--model={scratch / 'model'}", f"--out={file}-run"]
            print(f"one step on {count:,} tasks, {suffix}: {command('train', 'dataset', *flags)}")


if __name__ == "__main__":
    typer.run(main)
