"""The tests' process, which alone knows the tests and writes the verdict.

stdin has two lines of JSON: the task and the code. stdout gets the line "ready" before the code is
run, and then "passed", or "invalid: " with a mistake of the task, or nothing if the code fails.
"""

from __future__ import annotations

import ast
import builtins
import json
import os
import signal
import sys

from grpohub_rewards.harness.messages import Channel, decode, encode
from grpohub_rewards.harness.solution import compile_prompt, new_module, serve

# Importing `typing` would slow every run down.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, NoReturn

ERRORS = {
    name: kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration
}
"""What the reply can raise in the tests. StopIteration would end their loops with no failure."""


class Solution:
    """The tests' connection to the reply's process. Nothing that comes from it is trusted."""

    def __init__(self, channel: Channel, report: int) -> None:
        self._channel = channel
        self._report = report
        self._proxies: dict[int, Proxy] = {}
        self._references: dict[int, int] = {}
        self.was_used = False

    def request(self, operation: str, *arguments: Any) -> Any:
        self.was_used = True
        message = encode([operation, *arguments], self._reference)
        try:
            self._channel.send(message)
            error, encoded = self._channel.receive()
            value = decode(encoded, self._proxy)
        except Exception:
            # Raising would let a test that expects an exception take an exit for one.
            os._exit(1)
        if error is None:
            return value
        raise ERRORS.get(str(error), RuntimeError)(value)

    def _proxy(self, reference: int) -> Proxy:
        if reference not in self._proxies:
            self._proxies[reference] = Proxy(self)
            self._references[id(self._proxies[reference])] = reference
        return self._proxies[reference]

    def _reference(self, value: Any) -> int:
        if id(value) not in self._references:
            reject_task(
                self._report,
                f"its tests pass a {type(value).__name__} to the reply's code, which can "
                "get only plain data and its own objects",
            )
        return self._references[id(value)]


class Proxy:
    """An object in the reply's process. It equals only itself, and has no order or arithmetic."""

    __slots__ = ("__request",)
    __request: Callable[..., Any]

    def __init__(self, solution: Solution) -> None:
        object.__setattr__(self, "_Proxy__request", solution.request)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result, changed = self.__request("call", self, arguments, options)
        # A reply that could both return a value and change the input could make them agree.
        if result is None:
            for argument, new in zip([*arguments, *options.values()], changed):  # noqa: B905
                if isinstance(argument, list):
                    argument[:] = new
                elif isinstance(argument, (dict, set)):
                    argument.clear()
                    argument.update(new)
        return result

    def __getattr__(self, name: str) -> Any:
        return self.__request("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__request("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__request("getitem", self, key)

    def __iter__(self) -> Iterator[Any]:
        return self.__request("iter", self)

    def __next__(self) -> Any:
        return next(iter(self.__request("next", self)))

    def __len__(self) -> int:
        return self.__request("len", self)

    def __bool__(self) -> bool:
        return self.__request("bool", self)


class Builtins(dict[str, object]):
    """The tests' builtins. A name that they lack is a standard module, or else the reply's."""

    def __init__(self, solution: Solution, tests: str) -> None:
        super().__init__(vars(builtins))
        self._solution = solution
        self._tests = tests

    def __missing__(self, name: str) -> Any:
        # MBPP's tests use math.isclose without an import, and the reply must not supply it.
        if name in sys.stdlib_module_names and f"{name}." in self._tests:
            return __import__(name)
        return self._solution.request("global", name)


def reject_task(report: int, mistake: str) -> NoReturn:
    os.write(report, f"invalid: {mistake}\n".encode())
    os._exit(0)


def silence(*descriptors: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(null, descriptor)
    os.close(null)


def run_tests(channel: Channel) -> None:
    report = os.dup(1)
    silence(1)
    task = json.loads(sys.stdin.readline())
    namespace = new_module("tests")
    # What fails up to "ready" is the task's mistake: a syntax error, or a missing package.
    tests = ast.parse(task["tests"], "<tests>")
    code = compile(tests, "<tests>", "exec", dont_inherit=True)
    tests.body = [node for node in tests.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    exec(compile(tests, "<tests>", "exec"), {})
    exec(compile_prompt(task["prompt"]), namespace)
    os.write(report, b"ready\n")

    channel.send([task["prompt"], json.loads(sys.stdin.readline()), task["names"]])
    solution = Solution(channel, report)
    namespace["__builtins__"] = Builtins(solution, task["tests"])
    for name in task["names"]:
        namespace[name] = solution.request("global", name)
        if not isinstance(namespace[name], Proxy):
            raise TypeError(f"{name} is not a function or a class")
    solution.was_used = False
    exec(code, namespace)
    if not solution.was_used:
        reject_task(report, "its tests never use the reply's code")
    os.write(report, b"passed\n")


def main() -> None:
    request_reader, request_writer = os.pipe()
    response_reader, response_writer = os.pipe()
    if (child := os.fork()) == 0:
        silence(0, 1, 2)
        os.close(request_writer)
        os.close(response_reader)
        try:
            serve(Channel(request_reader, response_writer))
        finally:
            os._exit(1)
    os.close(request_reader)
    os.close(response_writer)
    try:
        run_tests(Channel(response_reader, request_writer))
    finally:
        # The jail's end would kill it too, but would leave its CPU time out of the host's count.
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
