"""Who caused a failure, and what its episode scores, with scripted replies."""

import asyncio
import errno
import itertools
import json
import urllib.error

import httpx
import openai
import pytest

import grpohub as gh
from grpohub.rollout import agent_rollout as rollout
from grpohub.rollout import scoring

TASK = gh.Task("1", "What is 1 + 2?", "3")
ASK = [{"role": "user", "content": TASK.prompt}]
REQUEST = httpx.Request("POST", "http://127.0.0.1/v1")


def env_class(base, **members):
    defaults = {"tasks": lambda self, split: [TASK], "rewards": {"exact-match": 1.0}}
    return type("Sum", (base,), defaults | members)


def evaluate(env, replies, **settings):
    """One group, whose episodes give these replies."""
    remaining = iter(replies)
    scripted = type("Scripted", (env,), {"solve": lambda self: next(remaining)})
    settings = {"eval.draws": len(replies), "rollout.concurrency": 1} | settings
    return gh.evaluate(scripted, solve=True, settings=settings)


def rewards(evaluation):
    return [episode.reward for episode in evaluation.episodes]


def status_error(status, **body):
    return openai.APIStatusError("no", response=httpx.Response(status, request=REQUEST), body=body)


class FrameworkError(Exception):
    pass


def wrapped(error):
    outer = FrameworkError("the step failed")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    ("error", "reward"),
    [
        (json.JSONDecodeError("no JSON", "", 0), 0),
        (FrameworkError("the output is invalid"), 0),
        (FileNotFoundError("the path that the model named"), 0),
        (UnboundLocalError("no branch matched"), 0),
        (status_error(404), 0),
        (gh.ChatClient.Error("too long for the critic", cause="messages"), 0),
        (gh.ChatClient.Error("the critic is down", cause="transient"), None),
        (ConnectionResetError(), None),
        (OSError(errno.ENOSPC, "the disk is full"), None),
        (urllib.error.URLError("no route"), None),
        (wrapped(httpx.ReadTimeout("slow")), None),
        (ExceptionGroup("tools", [ValueError(), openai.APITimeoutError(REQUEST)]), None),
        (status_error(429), None),
        (wrapped(status_error(503)), None),
        (status_error(401), None),
        (status_error(400, code="invalid_request"), None),
        (ModuleNotFoundError("a tool's package"), None),
    ],
    ids=repr,
)
def test_an_agent_that_raises_is_scored_only_if_the_reply_can_be_the_cause(error, reward):
    async def run(self, policy):
        if (await policy.chat(ASK))["content"] == "junk":
            raise error

    episode = gh.play(env_class(gh.AgentEnv, run=run), TASK, ["junk"])
    assert (episode.stop, episode.reward) == ("error", reward)
    assert type(error).__name__ in episode.error


def test_an_agent_that_raises_before_any_reply_is_unscored():
    assert (
        gh.play(env_class(gh.AgentEnv, run=lambda self, policy: {}["x"]), TASK, []).reward is None
    )


async def parse_reply(self, policy):
    return str(int((await policy.chat(ASK))["content"]))


def test_an_agents_crashes_count_in_each_mean():
    evaluation = evaluate(env_class(gh.AgentEnv, run=parse_reply), ["3", "x", "y", "z"])
    assert (evaluation.reward, evaluation.rewards) == (0.25, {"exact-match": 0.25})
    assert evaluation.unscored == 0


COST = {"cost": gh.Reward(lambda episode: -float(episode.reply))}


@pytest.mark.parametrize(
    "env",
    [
        env_class(gh.AgentEnv, run=parse_reply, rewards=COST),
        env_class(
            gh.Env,
            step=lambda self, action: ("", -int(action), True, False, {}),
            rewards={"env": 1},
        ),
        env_class(gh.SingleTurnEnv, rewards=COST),
    ],
    ids=["agent", "step", "reward"],
)
def test_a_reply_that_cannot_be_read_never_beats_a_try_that_costs_reward(env):
    assert rewards(evaluate(env, ["2", "junk", "5"])) == [-2, -5, -5]


def test_with_one_episode_a_task_a_crash_is_compared_with_the_other_tasks():
    tasks = [gh.Task(str(number), "Say a number.") for number in range(3)]
    env = env_class(gh.AgentEnv, run=parse_reply, rewards=COST, tasks=lambda self, split: tasks)
    assert rewards(evaluate(env, ["2", "junk", "5"], **{"eval.draws": 1})) == [-2, -5, -5]


@pytest.mark.parametrize(("answer", "reward"), [("3", 0), ("three", None), (None, None)])
def test_if_a_whole_group_fails_the_solution_tells_a_bad_reply_from_a_bad_task(answer, reward):
    env = env_class(gh.SingleTurnEnv, rewards=COST)
    assert gh.play(env, gh.Task("1", "Say a number.", answer), ["junk"]).reward == reward


def test_an_episode_that_gave_up_keeps_its_score_only_if_that_is_the_lowest():
    async def run(self, policy):
        reply = (await policy.chat(ASK))["content"]
        self.gave_up = reply.startswith("quit")
        return reply.split()[-1]

    env = env_class(gh.AgentEnv, run=run, rewards=COST)
    assert rewards(evaluate(env, ["3", "quit 1", "quit 7"])) == [-3, -3, -7]


def test_a_role_cannot_escape_a_loss_by_crashing_the_game():
    async def run(self, policy):
        policy.as_role("white")
        lead = int((await policy.as_role("black").chat(ASK))["content"])
        self.role_rewards.update(black=lead, white=-lead)

    _, crashed = evaluate(env_class(gh.AgentEnv, run=run), ["-2", "junk"]).episodes
    assert crashed.role_rewards == {"black": -2}


def test_a_reward_that_loses_its_connection_is_called_again(monkeypatch):
    monkeypatch.setattr(scoring, "RETRY_SECONDS", 0)
    calls = itertools.count()

    def remote(episode):
        if next(calls) == 0:
            raise ConnectionError
        return 1.0

    env = env_class(gh.SingleTurnEnv, rewards={"remote": gh.Reward(remote)})
    assert gh.play(env, TASK, ["3"]).reward == 1


@pytest.mark.parametrize(
    ("error", "reward"),
    [(ConnectionError, 1), (RuntimeError, 1), (ImportError, None), (KeyError, 0)],
)
def test_an_evaluation_runs_a_task_again_only_after_an_outage(error, reward):
    errors = [error]

    def step(self, action):
        if errors:
            raise errors.pop()
        return "", 0, True, False, {}

    assert gh.evaluate(env_class(gh.SingleTurnEnv, step=step), solve=True).reward == reward


@pytest.mark.parametrize("catches", [False, True])
def test_an_agent_whose_first_call_does_not_fit_is_unscored(catches):
    async def run(self, policy):
        try:
            await policy.chat([{"role": "user", "content": "x" * 9_000_000}])
        except gh.Endpoint.Error:
            if not catches:
                raise

    episode = gh.play(env_class(gh.AgentEnv, run=run), TASK, ["3"])
    assert (episode.stop, episode.reward) == ("max_context", None)


def impatient_agent(dropped_calls):
    """It drops this many calls as soon as the policy works on them, and then makes two."""

    async def run(self, policy):
        self.dropping = True
        for _ in range(dropped_calls):
            self.asked = asyncio.Event()
            call = asyncio.create_task(policy.chat(ASK))
            try:
                await self.asked.wait()
            finally:
                call.cancel()
        self.dropping = False
        await policy.chat(ASK)
        await policy.chat(ASK)

    async def solve(self):
        if self.dropping:
            self.asked.set()
            await asyncio.Event().wait()
        return "3"

    return env_class(gh.AgentEnv, run=run, solve=solve, max_turns=2)


def test_calls_that_the_client_dropped_cost_no_turn():
    (episode,) = gh.evaluate(impatient_agent(3), solve=True).episodes
    assert (episode.stop, episode.reward, len(episode.conversations)) == ("terminated", 1, 2)


def test_a_client_that_never_waits_long_enough_leaves_its_episode_unscored(monkeypatch):
    monkeypatch.setattr(rollout, "MAX_ABANDONED_IN_A_ROW", 4)
    (episode,) = gh.evaluate(impatient_agent(100), solve=True).episodes
    assert (episode.stop, episode.reward) == ("timeout", None)
    assert "longer timeout" in episode.error
