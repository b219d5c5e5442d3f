"""Time sec-search's index and tools on generated corpora of two sizes.

Building and searching each have a process of their own, so that peak memory is their own.
"""

import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import rich.box
import rich.console
import rich.table
import typer

import grpohub as gh
from memory import peak_bytes

WORDS_IN_A_CHUNK = 300
VOCABULARY = 100_000
# None of these matches, so each reads the whole corpus.
PATTERNS = [
    "goodwill impairment",
    r"revenue.{0,40}\d+ percent",
    r"\b(merger|takeover)s?\b",
    r"\d{3}-\d{5}",
]


def write_corpus(folder: Path, chunks: int) -> None:
    """Random words with Zipf's frequencies, about 2,100 characters to a chunk."""
    random = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlcumwfgypbvk"))
    words = np.array(
        ["".join(random.choice(letters, random.integers(3, 10))) for _ in range(VOCABULARY)],
        dtype=object,
    )
    cumulative = (1 / np.arange(1, VOCABULARY + 1)).cumsum()

    def text(count: int) -> str:
        return " ".join(words[cumulative.searchsorted(random.random(count) * cumulative[-1])])

    (folder / "qrels").mkdir(parents=True)
    with (folder / "corpus.jsonl").open("w") as file:
        for n in range(chunks):
            # Real filings are not pure ASCII, which some patterns find slower.
            row = {"_id": f"c{n}", "title": "ACME 10-K", "text": f"\u2022 {text(WORDS_IN_A_CHUNK)}"}
            print(json.dumps(row), file=file)
    queries = (json.dumps({"_id": f"q{n}", "text": text(8)}) for n in range(100))
    (folder / "queries.jsonl").write_text("\n".join(queries))
    (folder / "qrels/test.tsv").write_text("\n".join(f"q{n}\tc{n}\t1" for n in range(100)))


def _seconds(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _open(folder: Path) -> Any:
    env = gh.make("sec-search", corpus=str(folder), ranker="bm25s")
    env.reset(seed=0)
    return env


def build(folder: Path) -> dict[str, float]:
    return {"build, s": _seconds(_open, folder), "peak while building, GB": peak_bytes() / 1e9}


def use(folder: Path) -> dict[str, float]:
    reopen = _seconds(_open, folder)
    env = _open(folder)
    searches = [_seconds(env.bm25_search, task.data["query"]) for task in env.tasks("train")]
    greps = [_seconds(env.grep_corpus, pattern) for pattern in PATTERNS]
    return {
        "reopen with imports, s": reopen,
        "median search, ms": 1e3 * statistics.median(searches),
        "slowest search, ms": 1e3 * max(searches),
        "median grep, s": statistics.median(greps),
        "slowest grep, s": max(greps),
        "peak while searching, GB": peak_bytes() / 1e9,
    }


def main(
    small: Annotated[int, typer.Option(help="Chunks in the first corpus.")] = 24_000,
    large: Annotated[int, typer.Option(help="Chunks in the second.")] = 240_000,
) -> None:
    columns = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for chunks in (small, large):
            write_corpus(folder := Path(scratch, str(chunks)), chunks)
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                columns.append(
                    pool.submit(build, folder).result() | pool.submit(use, folder).result()
                )
    table = rich.table.Table("chunks", f"{small:,}", f"{large:,}", "ratio", box=rich.box.MARKDOWN)
    for name, first in columns[0].items():
        second = columns[1][name]
        table.add_row(name, f"{first:.2f}", f"{second:.2f}", f"{second / first:.1f}x")
    rich.console.Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
