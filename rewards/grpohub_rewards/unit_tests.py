"""The reward for code that passes its task's tests."""

import functools
import importlib.util
import json
import logging
import re
import sys
from dataclasses import asdict

import loky
from pydantic import PositiveFloat, PositiveInt

import grpohub as gh
from grpohub_rewards import harness
from grpohub_rewards.cases import Call, Pair
from grpohub_rewards.code_blocks import READS_INPUT, code_in, definition_of
from grpohub_rewards.outputs import is_same_output, is_same_result
from grpohub_rewards.prompts import prompt_texts
from grpohub_rewards.tags import answer_in
from grpohub_rewards.task_tests import Assertions, tests_of

log = logging.getLogger("grpohub.rewards")

_IMPORT = re.compile(r"^[ \t]*(?:import|from(?= +[\w.]+ +import\b)) +(\w+)", re.MULTILINE)


@gh.reward
class UnitTests:
    """1 if the reply's Python code passes all of the task's tests in the sandbox, and 0 if not.

    `seconds` and `memory` are the limits of one run: all assertions, or one input with its output.
    `packages` are what the code may import beyond the standard library and the common libraries.
    """

    def __init__(
        self,
        seconds: PositiveFloat = 10.0,
        memory: PositiveInt = 2**29,
        tag: str = "",
        packages: list[str] | None = None,
    ) -> None:
        self._sandbox = gh.Sandbox(timeout=seconds, memory=memory, packages=packages or ())
        # A sandbox that cannot start should stop the run before a model is loaded.
        self._sandbox.run("")
        self._assertions_script = harness.harness_script(harness.ASSERTIONS)
        self._call_script = harness.harness_script(harness.CALL)
        self._tag = tag
        self.concurrency = loky.cpu_count()

    def __call__(self, episode: gh.Episode) -> float:
        # A function's body needs the indentation that `answer_in` would strip.
        reply = (answer_in(episode.reply, self._tag) or "") if self._tag else episode.reply
        try:
            tests = tests_of(episode.task)
            code = code_in(reply, _mark_of_solution(tests))
            if isinstance(tests, Assertions):
                has_passed = self._passes(code, tests)
            else:
                has_passed = all(self._passes_case(code, case) for case in tests)
            if not has_passed:
                self._check_packages(code, episode.task)
        except ValueError as error:
            # A plain ValueError would be laid on the reply if another one fails before it shows.
            raise gh.UsageError(f"task {episode.task.id!r} cannot be tested: {error}") from None
        return float(has_passed)

    def _passes(self, code: str, tests: Assertions) -> bool:
        stdin = f"{json.dumps(asdict(tests))}\n{json.dumps(code)}"
        result = self._sandbox.run(self._assertions_script, stdin)
        report = result.stdout.splitlines()
        if not report:
            cause = result.stderr.strip().rpartition("\n")[2] or "they passed a limit"
            if cause.startswith("ModuleNotFoundError"):
                cause += "; name the package in the reward's option `packages`"
            raise ValueError(f"its tests fail before the reply's code is run: {cause}")
        if report[-1].startswith("invalid: "):
            raise ValueError(report[-1].removeprefix("invalid: "))
        return report[-1] == "passed"

    def _passes_case(self, code: str, case: Pair | Call) -> bool:
        if isinstance(case, Pair):
            result = self._sandbox.run(code, case.input)
            return result.exit_code == 0 and is_same_output(result.stdout, case.output)
        result = self._sandbox.run(self._call_script, json.dumps([code, case.name, case.arguments]))
        return result.exit_code == 0 and is_same_result(result.stdout, case.accepted)

    def _check_packages(self, code: str, task: gh.Task) -> None:
        """A missing package is the set-up's fault only if the task imports it too.

        Otherwise the reply keeps its 0, or importing such a package would be a way to avoid one.
        """
        missing = set(_IMPORT.findall(code)) - sys.stdlib_module_names - {*self._sandbox.packages}
        if missing and (needed := missing & _imported_by(task)):
            raise ValueError(
                f"it imports {min(needed)}, which the sandbox does not offer; name the package in "
                "the reward's option `packages`"
            )
        for name in missing:
            if name in sys.modules or importlib.util.find_spec(name) is not None:
                _warn_of_missing_package(name)


def _imported_by(task: gh.Task) -> set[str]:
    """The packages that the task's prompt or its own solution imports."""
    texts = [*prompt_texts(task.prompt), task.answer]
    return {name for text in texts if isinstance(text, str) for name in _IMPORT.findall(text)}


def _mark_of_solution(tests: Assertions | list[Pair | Call]) -> str:
    """A pattern that tells the solution from the other blocks of a reply."""
    if isinstance(tests, Assertions):
        return definition_of(tests.called_names)
    if isinstance(tests[0], Call):
        return definition_of(["Solution", tests[0].name])
    return READS_INPUT


@functools.cache
def _warn_of_missing_package(name: str) -> None:
    log.warning(
        "A reply failed that imports %s, which the sandbox does not offer. To allow it, name it "
        "in the option `packages` of the reward unit-tests.",
        name,
    )
