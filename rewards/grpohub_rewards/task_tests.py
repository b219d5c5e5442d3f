"""Reading a task's tests, which are assertions or else inputs with their outputs."""

import re
from dataclasses import dataclass
from typing import Any

import grpohub as gh
from grpohub_rewards.cases import Call, Pair, cases_of, from_json
from grpohub_rewards.code_blocks import code_in, defines, definition_of
from grpohub_rewards.prompts import prompt_texts

_ENTRY_POINT = re.compile(r"(?P<name>\w+)(?:\(\)\.(?P<method>\w+))?")


@dataclass(frozen=True)
class Assertions:
    """Python code that calls the reply's functions, and raises if they are wrong."""

    tests: str
    names: list[str]
    """What the reply must define. These are the only names with which it can hide a builtin."""
    prompt: str = ""
    """The code that the reply continues. The tests may use its helper functions."""
    method: str = ""
    """The method of the class `names[0]` that the tests' `check` takes, as on LeetCode."""

    @property
    def called_names(self) -> list[str]:
        return self.names or _called_in(self.tests)


def tests_of(task: gh.Task) -> Assertions | list[Pair | Call]:
    """Raises `ValueError` if the task has no tests."""
    data = {str(name).lower(): value for name, value in task.data.items() if value is not None}
    if data.get("test") and data.get("entry_point"):
        return _humaneval(task, data)
    if statements := _statements(data, "test_list"):
        return _mbpp(statements, data)
    if cases := cases_of(data):
        return cases
    raise ValueError(
        "it has no tests. Give it the columns `test` and `entry_point`, or `test_list`, or `tests` "
        f"with pairs of input and output; its data has {sorted(data)}"
    )


def _humaneval(task: gh.Task, data: dict[str, Any]) -> Assertions:
    written = str(data["entry_point"]).strip()
    if not (entry_point := _ENTRY_POINT.fullmatch(written)):
        raise ValueError(
            f"its `entry_point` must be a function's name or like Solution().f, not {written!r:.60}"
        )
    name = entry_point["name"]
    if not defines(data["test"], "check"):
        raise ValueError("its `test` must define check(candidate); put statements in `test_list`")
    # When env.prompt is a template, the column of the bare code stays in the data.
    prompt = prompt_texts(data.get("prompt", task.prompt))[-1]
    # Bare code may have a fenced example in its docstring.
    fenced = code_in(prompt, definition_of([name]))
    sources = [code for code in (fenced, prompt) if defines(code, name)]
    if method := entry_point["method"]:
        # LeetCodeDataset's prompt has only imports and helpers, such as the class ListNode.
        return Assertions(data["test"], [name], sources[0] if sources else prompt, method)
    return Assertions(
        tests=f"{data['test']}\ncheck({name})",
        names=[name],
        prompt=sources[0] if sources else "",
    )


def _mbpp(statements: list[str], data: dict[str, Any]) -> Assertions:
    setup = [*_statements(data, "test_imports"), str(data.get("test_setup_code", ""))]
    tests = "\n".join([*setup, *statements])
    names = [name for name in _called_in(tests) if defines(str(data.get("code", "")), name)]
    return Assertions(tests=tests, names=names)


def _called_in(code: str) -> list[str]:
    return sorted(set(re.findall(r"\b(\w+)\s*\(", code)))


def _statements(data: dict[str, Any], column: str) -> list[str]:
    statements = from_json(data.get(column) or [])
    if not isinstance(statements, list | tuple) or not all(isinstance(s, str) for s in statements):
        raise ValueError(f'its `{column}` must be a list of statements, as ["assert f(1) == 2"]')
    return [statement for statement in statements if statement.strip()]
