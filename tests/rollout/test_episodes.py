"""Running and scoring episodes, with scripted replies or an environment's own."""

import asyncio
import math
import pickle
import sqlite3
import threading

import pytest

import grpohub as gh
from countup import Countup, distinct

TASK = gh.Task("5", "What follows 5?", data={"start": 5})


def run_replies(replies, **attributes):
    return gh.play(type("Variant", (Countup,), attributes)(), TASK, replies)


def solve(env, **settings):
    return gh.evaluate(
        env, solve=True, settings={k.replace("__", "."): v for k, v in settings.items()}
    )


def test_an_episode_records_what_happened():
    episode = gh.play(Countup(), TASK, ["6", "<think>hm</think> seven, surely"])
    assert [m["content"] for m in episode.messages] == [
        TASK.prompt,
        "6",
        "And then?",
        "seven, surely",
    ]
    assert (episode.reply, episode.reasoning, episode.stop) == ("seven, surely", "hm", "terminated")
    assert (episode.step_rewards, episode.rewards) == ([1, 0], {"env": 1, "terse": 0})
    assert pickle.loads(pickle.dumps(episode)) == episode


def test_an_unclosed_thinking_block_leaves_the_reply_empty():
    episode = run_replies(["<think>6"])
    assert (episode.reply, episode.reasoning, episode.step_rewards) == ("", "6", [0])


def test_the_limit_on_turns_is_recorded_and_scored_with_on_end():
    episode = run_replies(
        ["6", "7", "8", "9"], on_end=lambda self, stop: -0.5 * (stop == "max_turns")
    )
    assert (episode.stop, episode.step_rewards) == ("max_turns", [1, 1, 1, -0.5])
    assert episode.reward == pytest.approx(2.6)


def test_metrics_info_and_attachments_reach_the_rewards():
    def step(self, action):
        self.metrics["found"] = True
        self.attach("picture", b"png", "image/png")
        return "", 0, False, True, {"size": 2}

    def look(episode):
        return len(episode.attachments["picture"].data) * episode.info["size"]

    episode = run_replies(["6"], step=step, rewards={"look": gh.Reward(look, weight=0.5)})
    assert (episode.stop, episode.metrics, episode.reward) == ("truncated", {"found": 1}, 3)


def raises(error):
    def method(*arguments, **options):
        raise error

    return method


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"reset": raises(KeyError("start"))}, "reset: KeyError: 'start'"),
        ({"reset": lambda self, **options: "text"}, "must return (observation, info)"),
        ({"step": raises(SystemExit(3))}, "SystemExit"),
        ({"step": raises(StopIteration())}, "StopIteration"),
        ({"step": raises(TimeoutError("its own"))}, "TimeoutError: its own"),
        ({"step": lambda self, action: ("", 0, False, {})}, "must return (observation, reward"),
        ({"step": lambda self, action: ("", math.nan, True, False, {})}, "nan, not a finite"),
        ({"step": lambda self, action: (7, 0, False, False, {})}, "must be a string"),
        ({"step": lambda self, action: ("\ud800", 0, False, False, {})}, "surrogates"),
    ],
)
def test_a_faulty_environment_costs_its_episode_and_is_closed(attributes, cause):
    closed = []
    episode = run_replies(["6", "7"], close=lambda self: closed.append(1), **attributes)
    assert (episode.stop, episode.reward, closed) == ("error", None, [1])
    assert cause in episode.error


@pytest.mark.parametrize(
    "failure", [raises(ValueError()), *(lambda e, v=v: v for v in (None, math.inf, "1"))]
)
def test_a_reward_that_fails_is_never_zero(failure):
    def total(**options):
        return run_replies(
            ["6", "x"], rewards={"env": 1, "bad": gh.Reward(failure, **options)}
        ).reward

    assert (total(), total(weight=0), total(weight=2, on_failure=-1)) == (None, 1, -1)


def test_a_fault_is_counted_each_time_and_logged_once_with_its_traceback(caplog):
    class Flaky(Countup):
        def step(self, action):
            1 / (self.task.data["start"] % 4)
            return super().step(action)

    evaluation = solve(Flaky)
    assert (evaluation.unscored, evaluation.reward) == (5, pytest.approx(3.1))
    assert (len(caplog.records), caplog.text.count("Traceback")) == (1, 1)


def test_calls_that_hang_time_out_and_the_rest_go_on():
    release = threading.Event()

    def slow(episode):
        return release.wait() if episode.task.id == "81" else 1

    class Hangs(Countup):
        rewards = {"slow": gh.Reward(slow, timeout=1.5)}

        def step(self, action):
            self.task.id == "80" and release.wait()
            return super().step(action)

    try:
        first, second, *others = solve(Hangs, rollout__timeout=2).episodes
    finally:
        release.set()
    assert (first.stop, first.reward, second.reward) == ("timeout", None, None)
    assert "rewards.slow.timeout" in second.error
    assert {episode.reward for episode in others} == {1}


def test_environments_step_at_the_same_time_each_on_one_thread():
    everyone = threading.Barrier(20)

    class Waits(Countup):
        def reset(self, **arguments):
            self.database = sqlite3.connect(":memory:")
            return super().reset(**arguments)

        def step(self, action):
            everyone.wait(timeout=30)
            self.database.execute("select 1")
            return super().step(action)

    assert solve(Waits).unscored == 0


def test_without_lockstep_a_slow_environment_holds_no_other_up():
    finished = threading.Event()

    class Uneven(Countup):
        def step(self, action):
            if self.task.id == "80":
                assert finished.wait(timeout=30)
            return super().step(action)

        def close(self):
            finished.set()

    assert solve(Uneven, rollout__lockstep=False).unscored == 0


def test_everything_may_be_async_even_inside_a_running_loop():
    closed = []

    class Tally:
        def __init__(self, worth: int = 1):
            self.worth = worth

        async def __call__(self, episode):
            return self.worth * len(episode.step_rewards)

    class Async(Countup):
        rewards = {"tally": gh.Reward(Tally, worth=2)}

        async def reset(self, **arguments):
            return super().reset(**arguments)

        async def step(self, action):
            await asyncio.sleep(0)
            return super().step(action)

        async def close(self):
            closed.append(self)

    async def notebook():
        return solve(Async, rollout__concurrency=3)

    assert (asyncio.run(notebook()).reward, len(closed)) == (6, 21)  # one gave the tasks


def test_a_group_shares_task_and_seed_but_no_state():
    class Dice(Countup):
        rewards = {"distinct": gh.Reward(distinct)}

        def reset(self, **arguments):
            super().reset(**arguments)
            self.task.data["start"] += 1
            return f"{self.task.data} {self.np_random.random()}", {}

    evaluation = solve(Dice, eval__draws=4)
    openings = [episode.messages[0]["content"] for episode in evaluation.episodes]
    assert [len(set(openings[n : n + 4])) for n in range(0, 80, 4)] == [1] * 20
    assert len({opening.split()[-1] for opening in openings}) == 20
    assert evaluation.reward == 0.25


def test_the_system_message_goes_before_the_environments_own():
    class Briefed(Countup):
        def reset(self, **arguments):
            prompt, info = super().reset(**arguments)
            return [
                {"role": "system", "content": "Count."},
                {"role": "user", "content": prompt},
            ], info

    messages = solve(Briefed, chat__system="Be brief.").episodes[0].messages
    assert messages[0] == {"role": "system", "content": "Be brief.\n\nCount."}
    assert messages[1]["role"] == "user"


def test_environments_are_closed_when_the_policy_fails():
    closed = []
    attributes = {"solve": lambda self: None, "close": lambda self: closed.append(self)}
    with pytest.raises(gh.UsageError, match="solve gives no reply"):
        solve(type("Clueless", (Countup,), attributes))
    assert len(closed) == 21  # one gave the tasks


def test_a_metric_that_is_no_number_is_dropped_and_the_episode_kept():
    def step(self, action):
        self.metrics = {"precision": math.nan, "fine": 1}
        return "", 1, True, False, {}

    episode = run_replies(["6"], step=step)
    assert (episode.metrics, episode.rewards["env"]) == ({"fine": 1}, 1)


def test_a_class_reward_is_built_and_called_on_one_thread():
    class Stored:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def __call__(self, episode):
            return self.database.execute("select 2").fetchone()[0]

    assert run_replies(["6"], rewards={"stored": gh.Reward(Stored)}).reward == 2
