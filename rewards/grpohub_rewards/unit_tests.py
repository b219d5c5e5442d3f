"""The reward for code that passes its task's tests."""

import json
import os
from dataclasses import asdict

from pydantic import PositiveFloat, PositiveInt

import grpohub as gh
from grpohub_rewards.code_blocks import code_in
from grpohub_rewards.harness import harness_script
from grpohub_rewards.tags import answer_in
from grpohub_rewards.task_tests import Assertions, Pair, tests_of


@gh.reward
class UnitTests:
    """1 if the reply's Python code passes all of the task's tests in the sandbox, and 0 if not.

    `seconds` and `memory` are the limits of one run: all assertions, or one pair of input and
    output.
    """

    def __init__(
        self, seconds: PositiveFloat = 10.0, memory: PositiveInt = 2**29, tag: str = ""
    ) -> None:
        self._sandbox = gh.Sandbox(timeout=seconds, memory=memory)
        # A sandbox that cannot start should stop the run before a model is loaded.
        self._sandbox.run("")
        self._harness = harness_script()
        self._tag = tag
        # The time limit is wall time, so each run needs a core.
        self.concurrency = len(os.sched_getaffinity(0))

    def __call__(self, episode: gh.Episode) -> float:
        # A function's body needs the indentation that `answer_in` would strip.
        reply = (answer_in(episode.reply, self._tag) or "") if self._tag else episode.reply
        try:
            tests = tests_of(episode.task)
            if isinstance(tests, Assertions):
                return float(self._passes(code_in(reply, tests.names), tests))
            code = code_in(reply, [])
            return float(all(self._prints(code, pair) for pair in tests))
        except ValueError as error:
            raise ValueError(f"task {episode.task.id!r} cannot be tested: {error}") from None

    def _passes(self, code: str, tests: Assertions) -> bool:
        stdin = f"{json.dumps(asdict(tests))}\n{json.dumps(code)}"
        result = self._sandbox.run(self._harness, stdin)
        report = result.stdout.splitlines()
        if not report:
            cause = result.stderr.strip().rpartition("\n")[2] or "they passed a limit"
            raise ValueError(f"its tests fail before the reply's code is run: {cause}")
        if report[-1].startswith("invalid: "):
            raise ValueError(report[-1].removeprefix("invalid: "))
        return report[-1] == "passed"

    def _prints(self, code: str, pair: Pair) -> bool:
        result = self._sandbox.run(code, pair.input)
        return result.exit_code == 0 and _lines(result.stdout) == _lines(pair.output)


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]
