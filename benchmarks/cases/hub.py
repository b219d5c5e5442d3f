"""Time `grpohub list` among many plugins, and the start of training on a small file."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from measuring import MODEL, in_own_process, measure_python, print_table


def save_model(folder: Path) -> None:
    # A command's peak memory starts at that of its parent, so the parent never imports torch.
    import random_models

    random_models.save_tiny_llama(folder, template_of=MODEL)


def measure(label: str, *arguments: str, path: Path | None = None) -> dict[str, str]:
    """Run a grpohub command, and return its time and peak memory as a row of the table."""
    variables = {} if path is None else {"PYTHONPATH": str(path)}
    seconds, peak = measure_python(["-m", "grpohub", *arguments], variables)
    return {"command": label, "s": f"{seconds:.2f}", "peak GB": f"{peak / 1e9:.2f}"}


def lay_out_plugins(site: Path, count: int) -> None:
    for n in range(count):
        info = site / f"plugin{n}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin{n}\nVersion: 1.0\n")
        points = f"[grpohub.envs]\nenv{n} = p{n}:Env\n[grpohub.rewards]\nreward{n} = p{n}:score\n"
        (info / "entry_points.txt").write_text(points)


def main(plugins: Annotated[int, typer.Option()] = 200) -> None:
    """Print the time and peak memory of each command, from one run of it."""
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        lay_out_plugins(site, plugins)
        rows = [measure("list", "list"), measure(f"list with {plugins} plugins", "list", path=site)]
        model = Path(scratch, "model")
        in_own_process(save_model, model)
        file = Path(scratch, "tasks.csv")
        file.write_text("prompt,answer\n" + "".join(f"{n} + 7?,{n + 7}\n" for n in range(100)))
        flags = [f"--set=env.path={file}", "--set=sampling.max_tokens=4", "--steps=1"]
        flags += [f"--model={model}", f"--out={file}-run"]
        rows.append(measure("one step on 100 tasks", "train", "dataset", *flags))
    print_table(rows)
