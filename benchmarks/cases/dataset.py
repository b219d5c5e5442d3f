"""The peak memory and the time of a whole command, on a small and on a large dataset."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from cases.hub import save_model
from measuring import in_own_process, measure_python, print_table

SOURCES = ["parquet", "jsonl", "csv", "hub", "object"]
"""`hub` is a folder in the hub's layout, and `object` a shuffled `datasets.Dataset`."""
PHRASES = 100_000
HUB_ROW_GROUP = 1000
"""Many datasets on the hub have such row groups, which are the worst case for `datasets`."""

FROM_PYTHON = """\
import sys, datasets, grpohub as gh
folder, model, out = sys.argv[1:]
rows = datasets.load_from_disk(folder).shuffle(seed=0, keep_in_memory=True)
gh.train(rows, model=model, out=out, steps=1, settings={"sampling.max_tokens": 4})
"""


def random_table(rows: int) -> Any:
    """Prompts of 48 random words, which come to about 310 bytes."""
    import numpy as np
    import polars as pl

    random = np.random.default_rng(0)
    letters = list("etaoinshrdlu")
    words = ["".join(random.choice(letters, random.integers(3, 9))) for _ in range(20_000)]
    phrases = pl.Series(map(" ".join, random.choice(words, (PHRASES, 8))))
    parts = pl.DataFrame({str(n): phrases[random.integers(PHRASES, size=rows)] for n in range(6)})
    prompt = pl.concat_str(pl.all(), separator=" ")
    return parts.select(prompt=prompt, answer=pl.int_range(rows).cast(pl.String))


def write(source: str, rows: int, folder: Path) -> Path:
    import datasets
    import pyarrow.parquet

    table = random_table(rows)
    path = folder / ("data" if source in ("hub", "object") else f"data.{source}")
    if source == "jsonl":
        table.write_ndjson(path)
    elif source == "csv":
        table.write_csv(path)
    elif source == "parquet":
        # Like pandas, this puts a million rows into a row group.
        pyarrow.parquet.write_table(table.to_arrow(), path)
    elif source == "hub":
        path.mkdir()
        table.write_parquet(path / "train.parquet", row_group_size=HUB_ROW_GROUP)
    else:
        datasets.disable_progress_bars()
        datasets.Dataset(table.to_arrow(), fingerprint="0").save_to_disk(path)
    return path


def arguments(command: str, source: str, path: Path, model: Path, out: Path) -> list[str]:
    if source == "object":
        return ["-c", FROM_PYTHON, str(path), str(model), str(out)]
    words = ["-m", "grpohub", command, "dataset", f"--set=env.path={path}"]
    if command == "check":
        return words
    words += [f"--model={model}", "--set=sampling.max_tokens=4"]
    if command == "eval":
        return words
    data = [f"--data={path}"] if command == "sft" else []
    return [*words, *data, "--steps=1", f"--out={out}"]


def main(
    source: Annotated[list[str], typer.Option(help="Repeatable.")] = SOURCES,
    command: Annotated[str, typer.Option(help="Or sft, eval or check, on a file.")] = "train",
    rows: Annotated[list[int], typer.Option(help="Repeatable.")] = [500_000, 5_000_000],  # noqa: B006
    again: Annotated[bool, typer.Option(help="Also run each with its rows kept.")] = True,
    scratch: Annotated[Path, typer.Option(help="A folder on a disk.")] = Path("/var/tmp"),
) -> None:
    """Print each command's time and peak memory, and that peak's rise from the first size."""
    table = []
    with tempfile.TemporaryDirectory(dir=scratch) as top:
        model = Path(top, "model")
        in_own_process(save_model, model)
        for kind in source:
            peaks = []
            for count in rows:
                (folder := Path(top, "work")).mkdir()
                path = in_own_process(write, kind, count, folder)
                caches = {"XDG_CACHE_HOME": str(folder), "HF_HOME": str(folder / "huggingface")}
                row = {"source": kind, "rows": f"{count:,}"}
                for start in ("first", "next")[: 1 + again]:
                    words = arguments(command, kind, path, model, folder / start)
                    seconds, peak = measure_python(words, caches)
                    row |= {f"{start}, s": f"{seconds:.1f}", f"{start}, MB": f"{peak / 1e6:.0f}"}
                    if start == "first":
                        peaks.append(peak)
                table.append(row | {"rise, MB": f"{(peaks[-1] - peaks[0]) / 1e6:+.0f}"})
                shutil.rmtree(folder)
    print_table(table)
