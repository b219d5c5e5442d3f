"""Tools that the model calls from Python."""

import asyncio
import contextlib
import threading
import time
from typing import Literal

import pytest

import grpohub as gh

call = gh.ToolEnv.write_call
TASK = gh.Task("1", "?")


def python(code):
    return call("python", code=code)


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


class Shop(gh.ToolEnv):
    programmatic = True
    max_calls = 20
    max_result_chars = 200

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", "?") for n in range(4)]

    def reset(self, **arguments):
        self.threads = {threading.get_ident()}
        return super().reset(**arguments)

    @gh.tool
    def prices(self, count: int, unit: Literal["usd", "eur"] = "usd") -> list[dict[str, int]]:
        """List the prices.

        Args:
            count: How many.

        Returns:
            One dict for each item.
        """
        self.threads.add(threading.get_ident())
        if count < 0:
            raise gh.ToolError("count is negative")
        return [{unit: n} for n in range(count)]

    @gh.tool
    def max(self, total: int) -> None:
        """A tool with a builtin's name."""
        self.end(reward=total)

    @gh.tool
    def broken(self):
        raise KeyError("a bug")

    def on_end(self, stop):
        return -1.0


class AsyncShop(Shop):
    programmatic = False

    def __init__(self, config=None):
        super().__init__(config)
        self.programmatic = True

    @gh.tool
    async def max(self, total: int) -> None:
        await asyncio.sleep(0)
        self.end(reward=total)


both = pytest.mark.parametrize("cls", [Shop, AsyncShop])


def test_the_one_tool_shows_the_functions_signatures_and_docs():
    (schema,) = Shop().tool_schemas
    assert schema["function"]["name"] == "python"
    assert schema["function"]["description"].splitlines()[1:] == [
        "prices(count: int, unit: 'usd' | 'eur' = 'usd') -> list[dict[str, int]]: List the prices.",
        "  count: How many.",
        "  Returns: One dict for each item.",
        "max(total: int) -> None: A tool with a builtin's name.",
        "broken()",
    ]


@both
def test_bulky_results_stay_in_variables_and_end_stops_the_code(cls):
    env = cls()
    last = python("print('a')\nmax(sum(r['eur'] for r in rows))\nbroken()") + python("broken()")
    episode = gh.play(env, TASK, [python("rows = prices(1000, unit='eur')\nlen(rows)"), last])
    assert results(episode) == ["1000", "a"]
    assert (episode.stop, episode.reward) == ("terminated", 499_500)
    counts = {"tool_calls": 2, "tool_errors": 0, "python_calls": 2, "python_errors": 0}
    assert episode.metrics == counts
    assert len(env.threads) == 1


def test_variables_do_not_reach_the_next_episode():
    env = Shop()
    gh.play(env, TASK, [python("x = 1")])
    assert "NameError" in results(gh.play(env, TASK, [python("x")]))[0]


@pytest.mark.parametrize(
    ("reply", "complaint", "tool_errors", "python_errors"),
    [
        (python("prices(-1)"), "ValueError: count is negative (line 1)", 1, 1),
        (python("prices('many')"), "invalid arguments for prices: count", 1, 1),
        (python("prices(1, 'usd', 3)"), "at most 2 arguments", 1, 1),
        (python("prices(1, count=1)"), "two values for 'count'", 1, 1),
        (python("prices(1, name=1, run=2, self=3)"), "invalid arguments", 1, 1),
        (python("try: prices(-1)\nexcept ValueError: print('caught')"), "caught", 1, 0),
        (python("1 / 0"), "ZeroDivisionError", 0, 1),
        (python("print(prices(1000))"), "more characters cut]", 0, 0),
        (call("python", source="1"), "Error: invalid arguments for python", 1, 0),
        (call("prices", count=1), "call it in the code of the tool python", 1, 0),
    ],
    ids=range(10),
)
def test_a_mistake_is_a_tool_result(reply, complaint, tool_errors, python_errors):
    episode = gh.play(Shop, TASK, [reply, python("max(1)")])
    assert complaint in results(episode)[0] and episode.reward == 1
    assert episode.metrics["tool_errors"] == tool_errors
    assert episode.metrics["python_errors"] == python_errors


@both
def test_a_tools_bug_leaves_the_episode_unscored_even_if_the_code_catches_everything(cls):
    episode = gh.play(cls, TASK, [python("try: broken()\nexcept BaseException: max(1)")])
    assert (episode.stop, episode.reward) == ("error", None)
    assert "a bug" in episode.error


@both
def test_max_calls_counts_the_calls_in_the_code(cls):
    episode = gh.play(cls, TASK, [python("while True: prices(1)") + python("max(1)")])
    assert (episode.stop, episode.reward, episode.metrics["tool_calls"]) == ("truncated", -1, 20)


class Hurried(Shop):
    defaults = {"rollout.timeout": 1}

    @gh.tool
    def hang(self) -> None:
        with contextlib.suppress(BaseException):
            while True:
                time.sleep(0.01)


def test_the_codes_endless_loop_is_scored_but_a_tools_is_not():
    episode = gh.play(Hurried, TASK, [python("while True: pass"), python("max(1)")])
    assert results(episode)[0].startswith("TimeoutError") and episode.reward == 1
    episode = gh.play(Hurried, TASK, [python("hang()\nmax(1)")])
    assert (episode.stop, episode.reward) == ("timeout", None)


def test_256_episodes_can_all_be_inside_a_tool_at_once():
    barrier = asyncio.Barrier(256)

    class Crowd(AsyncShop):
        defaults = {"rollout.timeout": 60}

        def tasks(self, split):
            return [gh.Task(f"{split}{n}", "?") for n in range(256)]

        @gh.tool
        async def meet(self) -> None:
            await barrier.wait()

        def solve(self):
            return python("meet()\nmax(1)")

    assert gh.evaluate(Crowd, solve=True, settings={"eval.tasks": 256}).reward == 1


def test_a_tool_cannot_be_called_programmatic():
    class Clashing(gh.ToolEnv):
        @gh.tool
        def programmatic(self) -> str:  # type: ignore[override]
            return "mine"

    with pytest.raises(gh.UsageError, match="cannot be called 'programmatic'"):
        Clashing()
