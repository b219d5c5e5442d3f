"""Running a model's Python in pydantic-monty, with functions of the host and lasting variables."""

import asyncio
import datetime
import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from grpohub.errors import ToolError
from grpohub.isolation.call_context import current_call
from grpohub.isolation.open_files import max_connections
from grpohub.isolation.python_values import as_json_data, as_output, as_return_value

MAX_HOST_CALLS = 1000
MAX_RECURSION = 200
MAX_ERROR_CHARS = 500
MAX_WORKERS = 1_000_000
"""In effect no limit. Code keeps its worker while it waits for a function, which may in turn wait
for other episodes, so waiting for a free worker could deadlock."""
STALLED_SECONDS = 3600
"""When a worker that uses no CPU time and does not answer is killed."""
_REPEATABLE = {
    "datetime": datetime.datetime(2025, 1, 1),
    "random_start": {"seed": 0},
    "sleep": "zero",
}


class PythonSession:
    """A sandboxed interpreter for a subset of Python, with no access to files or the network.

    Between runs it is only a snapshot of its variables, so there is nothing to close.
    """

    @dataclass(frozen=True)
    class Result:
        text: str
        """What the code printed, followed by its last expression's value or by its error."""
        failed: bool

    def __init__(
        self,
        variables: Mapping[str, Any] | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        *,
        timeout: float = 2.0,
        memory: int = 64 * 2**20,
        max_output_chars: int = 8000,
        max_host_calls: int = MAX_HOST_CALLS,
    ) -> None:
        """`memory` is in bytes. The other limits are for each run, and `timeout` is in seconds.

        A function may be `async def`. Its `ToolError` is a `ValueError` in the code, and `run`
        raises any other exception that it has.
        """
        self._functions = dict(functions or {})
        # Monty reports a call by the callable's `__name__`, and never calls the object itself.
        self._globals = {
            **(variables or {}),
            **{name: _placeholder(name) for name in self._functions},
        }
        self._limits = {
            "max_feed_duration_secs": timeout,
            "max_memory": memory,
            "max_suspensions": max_host_calls,
            "max_recursion_depth": MAX_RECURSION,
        }
        self._max_output_chars = max_output_chars
        self._snapshot: bytes | None = None

    async def run(
        self, code: str, *, until: Callable[[], bool] | None = None, blocking: bool = False
    ) -> Result:
        """Run the code. Whatever it does wrong is in the result, and is not raised.

        The code is stopped after a function's call that makes `until()` true. With `blocking`, the
        calling thread waits for the interpreter, and no event loop is needed.
        """
        import pydantic_monty as monty

        output = _Output(self._max_output_chars)
        checkout = _pool(os.getpid()).checkout(limits=self._limits, os_policy=_REPEATABLE)
        worker = _Worker(checkout, blocking)
        try:
            await worker.call(checkout.__enter__)
            if self._snapshot is None:
                await worker.call(checkout.feed_run, "pass", inputs=self._globals)
            try:
                error = await self._run_and_save(worker, code, output, until)
            except monty.MontyError as fatal:
                reason = self._exceeded_limit(fatal) or "RuntimeError: the interpreter crashed"
                error = f"{reason}. The variables are as they were before this code."
        finally:
            worker.release()
        text = "\n".join(filter(None, [output.text(), error]))
        return self.Result(text, failed=error is not None)

    async def _run_and_save(
        self, worker: "_Worker", code: str, output: "_Output", until: Callable[[], bool] | None
    ) -> str | None:
        """The code's error, if any. One that leaves the interpreter unusable is raised."""
        import pydantic_monty as monty

        if self._snapshot is not None:
            await worker.call(worker.checkout.load_session, self._snapshot)
        message = None
        try:
            state = await worker.call(worker.checkout.feed_start, code, print_callback=output.write)
            while not isinstance(state, monty.MontyComplete):
                resume = await self._answer(state)
                if until is not None and until():
                    return None
                state = await worker.call(resume)
            output.write("stdout", await worker.call(lambda: as_output(state.output)))
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            if self._exceeded_limit(error):
                raise
            message = error.display("type-msg")[:MAX_ERROR_CHARS]
            if frames := error.traceback():
                message += f" (line {frames[-1].line})"
        self._snapshot = await worker.call(worker.checkout.dump)
        return message

    async def _answer(self, state: Any) -> Callable[[], Any]:
        """Do what the paused code asks for, and return the call that resumes it."""
        import pydantic_monty as monty

        if isinstance(state, monty.NameLookupSnapshot):
            return state.resume
        if state.is_os_function:
            return state.resume_not_handled
        return functools.partial(state.resume, await self._call_function(state))

    async def _call_function(self, call: Any) -> dict[str, Any]:
        name = call.function_name
        if name not in self._functions:
            return {"exception": NameError(f"name {name!r} is not defined")}
        function = self._functions[name]
        try:
            positional, named = as_json_data([call.args, call.kwargs])
            inspect.signature(function).bind(*positional, **named)
        except (TypeError, ValueError) as error:
            return {"exception": TypeError(f"{name}(): {error}")}
        try:
            result = function(*positional, **named)
            if inspect.isawaitable(result):
                result = await result
        except ToolError as error:
            return {"exception": ValueError(str(error))}
        return {"return_value": as_return_value(name, result)}

    def _exceeded_limit(self, error: Exception) -> str | None:
        """The message for the limit that the error is about, if any.

        Monty's own messages hold measurements, which would make episodes differ by chance.
        """
        message = str(error)
        if getattr(error, "timed_out", False) or message.startswith("TimeoutError: feed time"):
            seconds = self._limits["max_feed_duration_secs"]
            return f"TimeoutError: the code ran for more than {seconds:g} s"
        if message.startswith("MemoryError"):
            megabytes = self._limits["max_memory"] / 2**20
            return f"MemoryError: the code needs more than {megabytes:.0f} MB"
        return None


class _Worker:
    """The Monty process that one run uses. Calls go in order, on a thread unless `blocking`."""

    def __init__(self, checkout: Any, blocking: bool) -> None:
        self.checkout = checkout
        self._thread = None if blocking else ThreadPoolExecutor(1, "grpohub-python")

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        # The code has its own time limit, which must not cost the episode its score.
        with current_call.get().pause_time_limit():
            if self._thread is None:
                return function(*arguments, **named)
            return await asyncio.wrap_future(self._thread.submit(function, *arguments, **named))

    def release(self) -> None:
        if self._thread is None:
            self.checkout.__exit__(None, None, None)
        else:
            # A cancelled run's code may still be going, and the event loop must not wait for it.
            self._thread.submit(self.checkout.__exit__, None, None, None)
            self._thread.shutdown(wait=False)


class _Output:
    """Keeps the start of what is printed, and counts the rest."""

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._kept = ""
        self._total = 0

    def write(self, stream: str, text: str) -> None:
        self._kept += text[: self._max_chars - len(self._kept)]
        self._total += len(text)

    def text(self) -> str:
        if extra := self._total - len(self._kept):
            return f"{self._kept}\n[{extra:,} more characters cut]"
        return self._kept.removesuffix("\n")


@functools.cache
def _pool(pid: int) -> Any:
    import pydantic_monty

    # Each worker takes three file descriptors, and this raises the limit on them.
    max_connections()
    pool = pydantic_monty.Monty(
        min_processes=0,
        max_processes=MAX_WORKERS,
        # By the wall clock, good code would time out whenever the machine is busy.
        execution_clock="cpu" if sys.platform == "linux" else "wall",
        request_timeout=STALLED_SECONDS,
    )
    return pool.__enter__()


def _placeholder(name: str) -> Callable[[], None]:
    def placeholder() -> None: ...

    placeholder.__name__ = name
    return placeholder
