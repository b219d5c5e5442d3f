"""Time sec-search's index and tools on generated corpora of two sizes.

Building and searching each have a process of their own, so that peak memory is their own.
"""

import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import grpohub as gh
from measuring import in_own_process, peak_bytes, print_table, seconds_of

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


def _open(folder: Path) -> Any:
    env = gh.make("sec-search", corpus=str(folder), ranker="bm25s")
    env.reset(seed=0)
    return env


def build(folder: Path) -> dict[str, float]:
    return {"build, s": seconds_of(_open, folder), "peak while building, GB": peak_bytes() / 1e9}


def use(folder: Path) -> dict[str, float]:
    reopen = seconds_of(_open, folder)
    env = _open(folder)
    searches = [seconds_of(env.bm25_search, task.data["query"]) for task in env.tasks("train")]
    greps = [seconds_of(env.grep_corpus, pattern) for pattern in PATTERNS]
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
    """Print each figure at both sizes, and their ratio."""
    columns = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for chunks in (small, large):
            folder = Path(scratch, str(chunks))
            write_corpus(folder, chunks)
            columns.append(in_own_process(build, folder) | in_own_process(use, folder))
    of_small, of_large = columns
    print_table(
        [
            {
                "figure": name,
                f"{small:,} chunks": f"{of_small[name]:.2f}",
                f"{large:,} chunks": f"{of_large[name]:.2f}",
                "ratio": f"{of_large[name] / of_small[name]:.1f}x",
            }
            for name in of_small
        ]
    )
