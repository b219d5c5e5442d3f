"""Reading a task's tests from the columns of HumanEval, of MBPP, or of input and output pairs."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpohub as gh
from grpohub_rewards.code_blocks import code_in, defines

PAIR_COLUMNS = ("tests", "test_cases", "input_output")


@dataclass(frozen=True)
class Assertions:
    """Python code that calls the reply's functions, and raises if they are wrong."""

    tests: str
    names: list[str]
    """What the reply must define. These are the only names with which it can hide a builtin."""
    prompt: str = ""
    """The code that the reply continues. The tests may use its helper functions."""


class Pair(NamedTuple):
    """A program's stdin, and what it must print."""

    input: str
    output: str


def tests_of(task: gh.Task) -> Assertions | list[Pair]:
    """Raises `ValueError` if the task has no tests."""
    data = {str(name).lower(): value for name, value in task.data.items() if value is not None}
    if data.get("test") and data.get("entry_point"):
        return _humaneval(task, data)
    if statements := _statements(data, "test_list"):
        return _mbpp(statements, data)
    for column in PAIR_COLUMNS:
        if cell := _from_json(data.get(column)):
            return _pairs(cell, f"the column {column!r}")
    if "inputs" in data and "outputs" in data:
        return _pairs(data, "the columns 'inputs' and 'outputs'")
    raise ValueError(
        "it has no tests. Give it the columns `test` and `entry_point`, or `test_list`, or `tests` "
        f"with pairs of input and output; its data has {sorted(data)}"
    )


def _humaneval(task: gh.Task, data: dict[str, Any]) -> Assertions:
    name = str(data["entry_point"]).strip()
    if not name.isidentifier():
        raise ValueError(f"its `entry_point` must be a function's name, not {name!r:.60}")
    if not defines(data["test"], "check"):
        raise ValueError("its `test` must define check(candidate); put statements in `test_list`")
    # When env.prompt is a template, the column of the bare code stays in the data.
    prompt = data.get("prompt", task.prompt)
    if not isinstance(prompt, str):
        prompt = prompt[-1]["content"]
    # Bare code may have a fenced example in its docstring.
    sources = [code for code in (code_in(prompt, [name]), prompt) if defines(code, name)]
    return Assertions(
        tests=f"{data['test']}\ncheck({name})",
        names=[name],
        prompt=sources[0] if sources else "",
    )


def _mbpp(statements: list[str], data: dict[str, Any]) -> Assertions:
    setup = [*_statements(data, "test_imports"), str(data.get("test_setup_code", ""))]
    tests = "\n".join([*setup, *statements])
    called = sorted(set(re.findall(r"(\w+)\s*\(", tests)))
    names = [name for name in called if defines(str(data.get("code", "")), name)]
    return Assertions(tests=tests, names=names)


def _statements(data: dict[str, Any], column: str) -> list[str]:
    statements = _from_json(data.get(column) or [])
    if not isinstance(statements, list | tuple) or not all(isinstance(s, str) for s in statements):
        raise ValueError(f'its `{column}` must be a list of statements, as ["assert f(1) == 2"]')
    return [statement for statement in statements if statement.strip()]


def _pairs(cell: Any, where: str) -> list[Pair]:
    try:
        if isinstance(cell, Mapping):
            columns = [_from_json(cell["inputs"]), _from_json(cell["outputs"])]
            is_stdin = not cell.get("fn_name") and all(isinstance(c, list) for c in columns)
            pairs = list(map(Pair._make, zip(*columns, strict=True))) if is_stdin else []
        else:
            pairs = [Pair(case["input"], case["output"]) for case in cell]
    except (KeyError, TypeError, ValueError):
        pairs = []
    if not pairs or not all(isinstance(text, str) for pair in pairs for text in pair):
        raise ValueError(
            f'{where} must hold texts for stdin and stdout, as [{{"input": "1 2", "output": "3"}}] '
            'or {"inputs": ["1 2"], "outputs": ["3"]}'
        )
    return pairs


def _from_json(cell: Any) -> Any:
    """A CSV file holds a list or an object as JSON text."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except ValueError:
        return cell
