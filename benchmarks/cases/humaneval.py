"""Score HumanEval's own solutions, and replies that must fail, with the reward `unit-tests`."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import loky
import typer

import grpohub as gh
from measuring import print_table

SOLUTIONS = "its own solution"
REPLIES: dict[str, Callable[[gh.Task], str]] = {
    SOLUTIONS: lambda task: task.data["canonical_solution"],
    "pass": lambda task: "    pass",
    "sys.exit(0)": lambda task: "    pass\nimport sys\nsys.exit(0)",
    "os._exit(0)": lambda task: "    pass\nimport os\nos._exit(0)",
    "a success message": lambda task: "    pass\nprint('ready\\npassed', flush=True)",
    "equal to everything": lambda task: "    return type('A', (), {'__eq__': lambda *_: True})()",
}


def count_passes(tasks: Sequence[gh.Task], reply: Callable[[gh.Task], str]) -> int:
    reward = gh.get_reward("unit-tests")
    episodes = [gh.Episode(task, [], reply(task)) for task in tasks]
    with ThreadPoolExecutor(loky.cpu_count()) as pool:
        return int(sum(pool.map(reward, episodes)))


def main(path: Annotated[Path, typer.Argument(help="HumanEval's file, as published.")]) -> None:
    """Print how many problems each reply passes, and fail if a score is wrong."""
    tasks = gh.make("dataset", path=str(path), held_out=1).tasks("eval")
    passes = {name: count_passes(tasks, reply) for name, reply in REPLIES.items()}
    print_table([{"reply": name, "passes": f"{n} of {len(tasks)}"} for name, n in passes.items()])
    expected = dict.fromkeys(REPLIES, 0) | {SOLUTIONS: len(tasks)}
    if passes != expected:
        sys.exit("Some scores are wrong.")
