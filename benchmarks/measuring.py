"""What the benchmarks share: the default model, measuring time and memory, and printing tables."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import rich.box
import rich.console
import rich.table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

T = TypeVar("T")


def seconds_of(function: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def peak_bytes(usage: resource.struct_rusage | None = None) -> int:
    """The peak resident size of a process, mapped files included. The default is this process."""
    if usage is None:
        usage = resource.getrusage(resource.RUSAGE_SELF)
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * unit


def measure_python(arguments: Sequence[str], variables: Mapping[str, str]) -> tuple[float, int]:
    """Run Python with these further variables, and return its seconds and its peak memory."""
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`python {' '.join(arguments)}` failed:\n{output}")
    return time.perf_counter() - began, peak_bytes(usage)


def in_own_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function in a new process, so that its peak memory is separate from this one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print a Markdown table, whose headings are the keys of the rows."""
    table = rich.table.Table(*rows[0], box=rich.box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row.values()))
    rich.console.Console(width=170).print(table)
