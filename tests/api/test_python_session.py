"""The interpreter for a model's code: its results, its limits and its workers."""

import asyncio
import subprocess
import sys

import pytest

import grpohub as gh

DOUBLING = "c = [1]\nfor _ in range(80): c = [c, c]\n"


def run(session, *snippets):
    async def in_order():
        return [await session.run(code) for code in snippets]

    return asyncio.run(in_order())


def test_variables_last_even_through_an_error():
    session = gh.PythonSession({"n": 20})
    results = run(session, "x = (", "m = n + 1\nprint('a')\nm / 0", "print('b')\n[m * 2]")
    assert [result.failed for result in results] == [True, True, False]
    assert results[1].text == "a\nZeroDivisionError: division by zero (line 3)"
    assert results[2].text == "b\n[42]"


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("while True: pass", "TimeoutError: the code ran for more than 0.2 s"),
        ("import re\nre.match(r'(a+)+\\1b', 'a' * 10**6)", "TimeoutError: the code ran for more"),
        ("x = 'a' * 10**9", "MemoryError: the code needs more than 64 MB"),
        ("x = []\nwhile True: x.append('a' * 100_000)", "MemoryError: the code needs more"),
    ],
    ids=["loop", "native loop", "one allocation", "many allocations"],
)
def test_past_a_limit_the_variables_are_as_before(code, complaint):
    session = gh.PythonSession(timeout=0.2 if "Timeout" in complaint else 5)
    _, stopped, after = run(session, "x = 1", f"x = 2\n{code}", "x")
    assert stopped.failed and stopped.text.startswith(complaint)
    assert after.text == "1"


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("def f(): f()\nf()", "RecursionError"),
        ("raise SystemExit", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise ValueError('a' * 10**6)", "ValueError"),
        ("open('notes.txt')", "PermissionError"),
        ("import numpy", "ModuleNotFoundError"),
        ("nope", "NameError"),
        ("nope(1)", "NameError"),
        ("'\ud800'", "SyntaxError"),
        ("(" * 5000, "SyntaxError"),
        ("echo()", "TypeError: echo(): missing"),
        ("echo(b'bytes')", "TypeError: echo(): arguments must be"),
        ("echo(float('nan'))", "TypeError: echo()"),
        ("echo(10**5000)", "TypeError: echo()"),
        ("echo('a' * 2_000_000)", "exceed 1,000,000 characters"),
        (DOUBLING + "echo(c)", "exceed 1,000,000 characters"),
        ("await echo(1)", "TypeError"),
        ("while True: echo(1)", "RuntimeError"),
    ],
    ids=range(18),
)
def test_a_mistake_is_a_short_result_and_the_session_goes_on(code, complaint):
    session = gh.PythonSession(functions={"echo": lambda value: value}, max_host_calls=20)
    mistake, after = run(session, code, "echo((1, {2}))")
    assert mistake.failed and complaint in mistake.text and len(mistake.text) < 600
    assert after.text == "[1, [2]]"


@pytest.mark.parametrize(
    "code", [DOUBLING + "c", DOUBLING + "class A: pass\na = A()\na.c = c\na", "10**5000"]
)
def test_a_huge_value_is_not_written_out(code):
    assert run(gh.PythonSession(), code)[0].text == "[the value is too large to show]"


def test_output_is_cut_and_the_error_still_shows():
    (result,) = run(gh.PythonSession(max_output_chars=4), "for _ in range(500): print('a')\n1 / 0")
    assert result.text.startswith("a\na\n\n[996 more characters cut]\nZeroDivisionError")


def test_the_clock_and_random_numbers_repeat():
    code = "import random, time\ntime.sleep(1000)\nprint(random.random(), time.time())"
    first, second = (run(gh.PythonSession(), code)[0] for _ in range(2))
    assert first == second and not first.failed


def test_a_cancelled_run_leaves_the_session_as_it_was():
    async def main():
        called = asyncio.Event()
        session = gh.PythonSession({"x": 1}, {"tell": called.set}, timeout=0.2)
        running = asyncio.create_task(session.run("x = 2\ntell()\nwhile True: pass"))
        await called.wait()
        running.cancel()
        await asyncio.wait([running])
        return running.cancelled(), (await session.run("x")).text

    assert asyncio.run(main()) == (True, "1")


def test_monty_is_not_imported_until_code_runs():
    code = (
        "import sys, grpohub as gh; gh.ToolEnv; gh.PythonSession();"
        "sys.exit('pydantic_monty' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
