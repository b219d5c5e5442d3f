"""The Countdown numbers game: an example of an environment and a reward."""

import ast
import operator
import random
from fractions import Fraction

import pydantic

import grpohub as gh

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
LONGEST_EXPRESSION = 200


class Countdown(gh.SingleTurnEnv):
    """Reach a target with + - * / and the given numbers, using each once."""

    class Config(gh.EnvConfig):
        numbers: int = pydantic.Field(3, ge=2, le=6)
        """How many numbers a puzzle has."""
        largest: int = pydantic.Field(20, ge=5, le=1000)
        """The largest of them."""

    rewards = {"reaches-target": 1.0}
    defaults = {"sampling.max_tokens": 24, "optimizer.lr": 3e-4, "optimizer.schedule": "constant"}

    @classmethod
    def load(cls, config: Config) -> list[gh.Task]:
        # Keyed by the numbers, so that no two puzzles, and so no two splits, share them.
        puzzles = (_puzzle(random.Random(seed), config) for seed in range(5000))
        return list({task.id: task for task in puzzles}.values())

    def tasks(self, split: str) -> list[gh.Task]:
        held_out = len(self.shared) // 5
        return self.shared[:held_out] if split == "eval" else self.shared[held_out:]


def _puzzle(rng: random.Random, config: Countdown.Config) -> gh.Task:
    numbers = [rng.randint(1, config.largest) for _ in range(config.numbers)]
    answer = str(numbers[0]) + "".join(f" {rng.choice('+-*')} {n}" for n in numbers[1:])
    target = int(_value(ast.parse(answer, mode="eval").body, []))
    numbers.sort()
    listed = ", ".join(map(str, numbers))
    prompt = f"Use {listed} once each, with + - * /, to make {target}. Write only the expression."
    return gh.Task(listed, prompt, answer, {"numbers": numbers, "target": target})


@gh.reward
def reaches_target(episode: gh.Episode, near_miss: float = 0.3) -> float:
    """1 for the target; up to `near_miss` for another value from the right numbers; else 0."""
    expression = episode.reply.partition("=")[0].strip()
    used = list[int]()
    if len(expression) > LONGEST_EXPRESSION:
        return 0.0
    try:
        value = _value(ast.parse(expression, mode="eval").body, used)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return 0.0  # not None: that would let a policy escape its score by writing nonsense
    if sorted(used) != episode.task.data["numbers"]:
        return 0.0
    miss = abs(value - episode.task.data["target"])
    return 1.0 if miss == 0 else near_miss / (1 + float(miss) / 10)


def _value(node: ast.expr, used: list[int]) -> Fraction:
    """Work out an arithmetic expression, and note its numbers in `used`. No code is run."""
    match node:
        case ast.Constant(value=int() as number) if not isinstance(number, bool):
            used.append(number)
            return Fraction(number)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(left, used), _value(right, used))
    raise ValueError("not plain arithmetic")
