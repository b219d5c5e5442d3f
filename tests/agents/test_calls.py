"""An agent's calls: branches, limits and faults, with scripted replies."""

import asyncio
import json
import threading
import time

import pytest

import grpohub as gh
from calculator import Calculator

TASK = gh.Task("1", "Add 1 and 2.", "3")
TOOLS = Calculator().tool_schemas
CALL = Calculator.write_call("add", numbers=[1, 2], note="x")


def user(text):
    return {"role": "user", "content": text}


def agent(program, **attributes):
    def tasks(self, split):
        return [TASK]

    members = {"tasks": tasks, "run": program, "rewards": {"exact-match": 1.0}, **attributes}
    return type("Agent", (gh.AgentEnv,), members)


def texts(episode):
    return [[message["content"] for message in branch] for branch in episode.conversations]


@pytest.mark.parametrize(("result", "reply"), [(None, "2"), ("3", "3"), ("", "")])
def test_the_result_is_the_reply_and_none_means_the_last_calls_text(result, reply):
    async def run(self, policy):
        await policy.chat([user(self.task.prompt)])
        self.info["seen"] = True
        return result

    episode = gh.play(agent(run), TASK, ["2"])
    assert (episode.reply, episode.reward, episode.stop) == (reply, reply == "3", "terminated")
    assert episode.info == {"seen": True}


def test_a_summary_and_sub_agents_are_branches_and_the_last_call_has_the_messages():
    async def run(self, policy):
        messages = [user("a")]
        messages += [await policy.chat(messages), user("b")]
        await policy.chat(messages)
        await asyncio.gather(policy.chat([user("sub 1")]), policy.chat([user("sub 2")]))
        await policy.chat([user("summary")])

    episode = gh.play(agent(run), TASK, ["A", "B", "S1", "S2", "3"])
    assert texts(episode) == [
        ["a", "A", "b", "B"],
        ["sub 1", "S1"],
        ["sub 2", "S2"],
        ["summary", "3"],
    ]
    assert episode.messages == episode.conversations[-1]
    assert (episode.reward, episode.metrics["branches"]) == (1, 4)


def with_arguments(message, arguments, **changes):
    (call,) = message["tool_calls"]
    call = call | {"function": {"name": "add", "arguments": arguments}} | changes
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("rewrite", "branches"),
    [
        (lambda m: m, 1),
        (lambda m: with_arguments(m, '{"note":"x","numbers":[1,2]}'), 1),
        (lambda m: with_arguments(m, {"numbers": [1, 2], "note": "x"}, id="call_7"), 1),
        (lambda m: with_arguments(m, '{"numbers":[1,2],"note":"x","base":10}'), 1),
        (lambda m: with_arguments(m, '{"numbers":[5]}', id="call_7"), 2),
        (lambda m: {"role": "assistant", "content": json.dumps(m["tool_calls"])}, 2),
        (lambda m: m | {"content": "<think>\nHm.\n</think>"}, 1),
    ],
    ids=["as-given", "compact", "new-id", "defaults-added", "another-call", "as-text", "tags"],
)
def test_a_turn_is_matched_by_its_calls_and_not_by_their_text(rewrite, branches):
    async def run(self, policy):
        messages = [user("Add.")]
        for _ in range(2):
            reply = await policy.chat(messages, tools=TOOLS)
            result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "3"}
            messages += [rewrite(reply) if len(messages) == 1 else reply, result]
        await policy.chat(messages, tools=TOOLS)

    episode = gh.play(agent(run), TASK, [f"<think>Hm.</think>{CALL}", CALL, "3"])
    assert len(episode.conversations) == branches
    assert episode.conversations[0][1]["reasoning_content"] == "Hm."


def test_a_reply_may_be_serialised_anew_in_each_later_call():
    async def run(self, policy):
        first = await policy.chat([user("a")], tools=TOOLS)
        second = await policy.chat([user("a"), first, user("b")], tools=TOOLS)
        reordered = with_arguments(first, '{"note":"x","numbers":[1,2]}')
        await policy.chat([user("a"), reordered, user("b"), second, user("c")], tools=TOOLS)

    assert texts(gh.play(agent(run), TASK, [CALL, "B", "C"])) == [["a", "", "b", "B", "c", "C"]]


@pytest.mark.parametrize("is_async", [True, False])
def test_an_agent_that_passes_max_turns_is_ended_and_scored_even_if_it_retries(is_async):
    async def program(self, policy):
        while True:
            try:
                await policy.chat([user("again")])
            except gh.Endpoint.Error:
                continue

    run = program if is_async else lambda self, policy: asyncio.run(program(self, policy))
    ending = lambda self, stop: self.info.update(stop=stop)  # noqa: E731
    episode = gh.play(agent(run, max_turns=3, on_end=ending), TASK, ["3"] * 9)
    assert (episode.stop, episode.reward, len(episode.conversations)) == ("max_turns", 1, 3)
    assert episode.info == {"stop": "max_turns"}


def test_overlapping_calls_within_the_limit_are_answered():
    async def run(self, policy):
        await asyncio.gather(*(policy.chat([user(str(n))]) for n in range(5)))

    episode = gh.play(agent(run, max_turns=3), TASK, list("abcde"))
    assert texts(episode) == [["0", "a"], ["1", "b"], ["2", "c"]]
    assert (episode.stop, episode.reply) == ("max_turns", "c")


async def raises(self, policy):
    await policy.chat([user("a")])
    raise ConnectionError("lost")


async def sleeps(self, policy):
    await policy.chat([user("a")])
    await asyncio.sleep(60)


def spins(self, policy):
    while True:
        pass


@pytest.mark.parametrize(
    ("run", "stop", "cause"),
    [
        (raises, "error", "run: ConnectionError: lost"),
        (sleeps, "timeout", "no answer within 0.3 s"),
        (spins, "timeout", "no answer within 0.3 s"),
        (lambda self, policy: 3, "error", "returned 3, not a string"),
        (lambda self, policy: self.role_rewards.update(blakc=1), "error", "'blakc', which was"),
    ],
)
def test_an_agent_that_fails_ends_its_own_episode_with_the_cause(run, stop, cause):
    episode = gh.play(agent(run, defaults={"rollout.timeout": 0.3}), TASK, ["3"])
    assert (episode.stop, episode.reward) == (stop, None)
    assert cause in episode.error


def test_the_time_limit_is_for_the_agents_own_work_between_two_calls():
    async def run(self, policy):
        for _ in range(4):
            await asyncio.sleep(0.4)
            await policy.chat([user("a")])

    def solve(self):
        time.sleep(0.1)
        return "3"

    env = agent(run, solve=solve)
    assert gh.evaluate(env, solve=True, settings={"rollout.timeout": 1.2}).reward == 1


def test_a_blocking_agent_has_one_thread_and_solve_sees_each_call():
    threads = set()

    def note(self, **_):
        threads.add(threading.get_ident())

    def run(self, policy):
        note(self)
        return asyncio.run(policy.chat([user("3")]))["content"]

    def reset(self, **options):
        note(self)
        return gh.AgentEnv.reset(self, **options)

    env = agent(run, reset=reset, solve=lambda self, messages: messages[-1]["content"])
    assert gh.evaluate(env, solve=True).reward == 1
    assert len(threads) == 1


def test_a_missing_solution_stops_the_command_although_the_agent_swallows_errors():
    async def run(self, policy):
        try:
            await policy.chat([user("a")])
        except Exception:
            return "3"

    with pytest.raises(gh.UsageError, match="gives no reply"):
        gh.evaluate(agent(run, solve=lambda self: None), solve=True)
