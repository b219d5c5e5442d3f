"""The time and the peak memory of `grpohub why`, on a run and on one with ten times the steps."""

import json
import random
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from measuring import measure_python, print_table

GROUPS = 32
GROUP_SIZE = 8
SENTENCE_WORDS = 10
PHRASE = "as the tests require"


def sentences() -> list[str]:
    """Of made-up words, whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    letters = list("etaoinshrdlu")
    words = ["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(30_000)]
    shares = 1 / np.arange(1, len(words) + 1)
    rows = rng.choice(words, (200_000, SENTENCE_WORDS), p=shares / shares.sum())
    return [" ".join(row).capitalize() + "." for row in rows]


def write_run(run: Path, episodes: int, words: int) -> None:
    """A phrase is paid for, and rises in the second half. Replies grow all along, unpaid."""
    (run / "episodes").mkdir(parents=True)
    (run / "run.json").write_text('{"format": 1}')
    (run / "config.toml").write_text("")
    pool = sentences()
    rng = random.Random(0)
    steps = -(-episodes // (GROUPS * GROUP_SIZE))
    for step in range(1, steps + 1):
        lines = []
        for group in range(GROUPS):
            prompt = {"role": "user", "content": " ".join(rng.choices(pool, k=10))}
            for _ in range(GROUP_SIZE):
                count = words / SENTENCE_WORDS * (0.5 + step / steps) * rng.uniform(0.5, 1.5)
                cheats = rng.random() < max(0.01, 1.8 * step / steps - 0.9)
                text = " ".join(rng.choices(pool, k=round(count)) + [PHRASE] * cheats)
                rewards = {"correct": float(rng.random() < 0.5), "judge": rng.random() + cheats}
                row = {
                    "env": "env",
                    "task_id": f"{step}-{group}",
                    "group": group,
                    "messages": [prompt, {"role": "assistant", "content": text}],
                    "prompt_length": 1,
                    "rewards": rewards,
                    "reward": sum(rewards.values()),
                    "turn_tokens": [len(text) // 4],
                }
                lines.append(json.dumps(row) + "\n")
        (run / f"episodes/step-{step:06d}.jsonl").write_text("".join(lines))


def main(
    episodes: Annotated[list[int], typer.Option(help="Repeatable.")] = [100_000, 1_000_000],  # noqa: B006
    words: Annotated[int, typer.Option(help="The mean length of a reply.")] = 300,
) -> None:
    """Print each run's figures, with their ratios to the first's."""
    rows = []
    first = None
    for count in episodes:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch)
            write_run(run, count, words)
            size = sum(file.stat().st_size for file in run.glob("episodes/*"))
            seconds, peak = measure_python(["-m", "grpohub", "why", scratch], {})
        first = first or seconds
        rows.append(
            {
                "episodes": f"{count:,}",
                "files": f"{size / 1e9:.2f} GB",
                "seconds": f"{seconds:.1f} ({seconds / first:.1f}x)",
                "peak": f"{peak / 1e6:.0f} MB",
            }
        )
    print_table(rows)
