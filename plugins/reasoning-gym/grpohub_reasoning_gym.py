"""`reasoning-gym:TASK`: the generators and scorers of reasoning-gym."""

import difflib
import functools
import json
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import loky
import reasoning_gym
from reasoning_gym.factory import DATASETS

import grpohub as gh

RUN_THE_REPLY = {
    *("binary_matrix", "countdown", "intermediate_integration", "n_queens", "puzzle24"),
    *("polynomial_multiplication", "simple_integration", "spiral_matrix", "string_insertion"),
}
ORDERED_BY_HASH = {
    *("isomorphic_strings", "knight_swap", "list_functions", "polynomial_multiplication"),
    *("ransom_note", "word_ladder"),
}
TASKS = {"train": 100_000, "eval": 256}
TRIES = 200
LONGEST_ANSWER = 20_000
ASK = "Put your final answer between <answer> and </answer>."

Entry = dict[str, Any]

_NAN = re.compile(r"\bnanj?\b", re.IGNORECASE)


@dataclass(frozen=True)
class _Shared:
    entry: Callable[[str, int], Entry]
    score: Callable[[str, Entry], float]


class ReasoningGym(gh.SingleTurnEnv):
    """A task of reasoning-gym. A hash of each question decides its split, so the two share none."""

    class Config(gh.EnvConfig):
        options: dict[str, Any] = {}
        """The task's own settings, as in --set env.options.max_animals=3."""
        partial: bool = False
        """Whether the scorer's partial credit counts. Much of it pays for any reply at all."""
        allow_code: bool = False
        """Whether to accept a scorer that runs the reply as Python. It is not sandboxed."""

    name: ClassVar[str]
    config: Config
    rewards = {"env": 1.0}

    @classmethod
    def load(cls, config: Config) -> _Shared:
        if cls.name in RUN_THE_REPLY and not config.allow_code:
            raise gh.UsageError(
                f"the scorer of {cls.name} runs the model's reply as Python. To accept that, add "
                "--set env.allow_code=true. It then runs in a worker process, which is no sandbox: "
                "the reply has your rights, your files and your network."
            )
        recipe = cls.name, json.dumps(config.options)
        try:
            _dataset(*recipe)
        except (AssertionError, TypeError, ValueError) as error:
            known = ", ".join(
                sorted(DATASETS[cls.name][1].__dataclass_fields__.keys() - {"seed", "size"})
            )
            raise gh.UsageError(f"setting 'env.options': {error}. Its keys: {known}.") from error
        entry = functools.partial(_entry, *recipe)
        score = functools.partial(_score, *recipe)
        return _Shared(
            _with_fixed_hashes(entry) if cls.name in ORDERED_BY_HASH else entry,
            gh.isolated(score, timeout=5, memory=2**30) if cls.name in RUN_THE_REPLY else score,
        )

    def tasks(self, split: str) -> Sequence[gh.Task]:
        def task(number: int) -> gh.Task:
            entry = self.shared.entry(split, number)
            prompt = f"{entry['question'].strip()}\n\n{ASK}"
            return gh.Task(f"{split}-{number}", prompt, entry["answer"], {"entry": entry})

        return gh.LazyTasks(TASKS[split], task)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        answer = _answer_in(action)
        score = 0.0
        try:
            # Scorers that test whether an error is too large accept NaN as correct.
            if answer and (_NAN.search(str(self.task.answer)) or not _NAN.search(answer)):
                score = float(self.shared.score(answer, self.task.data["entry"]))
        except gh.RunError:  # the worker did not start, which is not the reply's doing
            raise
        except Exception:  # scorers raise on much of what they cannot parse
            score = 0.0
        self.metrics = {"score": score}
        return "", score if self.config.partial else float(score >= 1 - 1e-9), True, False, {}

    def solve(self) -> str | None:
        return None if self.task.answer is None else f"<answer>{self.task.answer}</answer>"


@functools.cache
def family(name: str) -> type[ReasoningGym]:
    """The environment for the name reasoning-gym:TASK."""
    if name == "composite":
        raise gh.UsageError("to mix tasks, name several: reasoning-gym:gcd reasoning-gym:lcm")
    if name not in DATASETS:
        close = difflib.get_close_matches(name, DATASETS, 3) or sorted(DATASETS)
        raise gh.UsageError(f"reasoning-gym has no task {name!r}; try {', '.join(close)}.")
    members = {"name": name, "__doc__": ReasoningGym.__doc__, "__module__": __name__}
    return type("ReasoningGym", (ReasoningGym,), members)


def _answer_in(reply: str) -> str:
    """The text in the one pair of tags, or a reply that has none. Several answers are no answer."""
    parts = re.split("</?answer>", reply)
    answer = {1: parts[0], 3: parts[len(parts) // 2]}.get(len(parts), "")
    return answer.strip() if len(answer) <= LONGEST_ANSWER else ""


@functools.cache
def _dataset(name: str, options: str) -> Any:
    return reasoning_gym.create_dataset(name, seed=1, size=500, **json.loads(options))


def _entry(name: str, options: str, split: str, number: int) -> Entry:
    """Seeds alone would not keep the splits apart: many tasks have few questions."""
    for index in range(number * TRIES, (number + 1) * TRIES):
        entry = _dataset(name, options)[index]
        held_out = zlib.crc32(" ".join(entry["question"].split()).encode()) % 4 == 0
        if held_out == (split == "eval"):
            return entry
    raise gh.UsageError(f"{name} has too few questions for a {split} split; widen env.options.")


def _score(name: str, options: str, answer: str, entry: Entry) -> float:
    if name == "game_of_life_halting":  # its own scorer reads every reply as True
        return float(answer.casefold() == entry["answer"].casefold())
    return _dataset(name, options).score_answer(answer, entry)


def _with_fixed_hashes(entry: Callable[[str, int], Entry]) -> Callable[[str, int], Entry]:
    """These generators loop over sets of strings, whose order differs in each process."""
    worker = loky.ProcessPoolExecutor(1, env={"PYTHONHASHSEED": "0"})
    return lambda split, number: worker.submit(entry, split, number).result()
