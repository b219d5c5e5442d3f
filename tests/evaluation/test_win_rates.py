"""How a pair of episodes is scored under a relative reward, as `grpohub compare` shows it."""

import json
import math
import pickle
import statistics
import threading
from pathlib import Path

import pytest

import truthful_judge
from grpohub.rollout.worker import RolloutWorker

RANKED = """
import grpohub as gh

calls = []

@gh.group_reward
class Higher:
    ranks_within_group = True

    def __call__(self, episodes):
        calls.append(len(episodes))
        replies = [episode.reply for episode in episodes]
        if "down" in replies or ("flaky" in replies and len(calls) == 1):
            return None
        scores = [float(reply.replace("flaky", "9")) for reply in replies]
        return [scores[0] + 100, *scores[1:]]

def length(episode):
    return -len(episode.reply)

class Ranked(gh.AgentEnv):
    class Config(gh.EnvConfig):
        size: int = 8

    rewards = {"higher": gh.Reward(Higher, 2.0), "length": gh.Reward(length, 0.0)}

    def tasks(self, split):
        return [gh.Task(f"q{number}", str(number)) for number in range(self.config.size)]

    async def run(self, policy):
        reply = (await policy.chat([{"role": "user", "content": self.task.prompt}]))["content"]
        self.gave_up = reply == "99"
        if reply == "junk":
            raise ValueError("that is no number")
        if reply == "outage":
            raise ConnectionError("the tool is down")
"""


@pytest.fixture
def compare(cli, endpoint):
    Path("ranked.py").write_text(RANKED)

    def run(a, b, *flags):
        size = f"--set=env.size={len(a.split(','))}"
        models = ["--model", a, "--model", b, "--url", endpoint.url]
        return cli("compare", "ranked.py:Ranked", *models, size, *flags)

    return run


@pytest.fixture
def episodes_of_b(compare, read_lines):
    def run(a, b, *flags):
        compare(a, b, "--out=out", *flags)
        return read_lines(Path("out/b/episodes.jsonl"))

    return run


def test_compare_gives_the_win_rate_with_its_interval_whatever_the_position_bias(compare):
    a, b = "1,1,1,1,1,1,1,2,2,2", "2,2,2,2,2,2,1.0,2,1,3"
    wins = [1, 1, 1, 1, 1, 1, 0.5, 0.5, 0, 1]
    found = json.loads(compare(a, b, "--json").out)
    (rate,) = found["win_rates"]
    half = 2.262157 * statistics.stdev(wins) / math.sqrt(10)
    assert (rate["reward"], rate["tasks"], rate["high"]) == ("higher", 10, 1)
    assert (rate["rate"], rate["low"]) == pytest.approx((0.8, 0.8 - half))
    assert (found["reward_a"], found["reward_b"], found["verdict"]) == (1, 1.6, "better")
    swapped = json.loads(compare(b, a, "--json").out)
    assert (swapped["win_rates"][0]["rate"], swapped["verdict"]) == (0.2, "worse")
    shown = " ".join(compare(a, b).out.split())
    assert "win rate of B against A 0.800 95% interval 0.550 to 1.000" in shown


@pytest.mark.parametrize("name", truthful_judge.NAMES)
def test_a_bundled_judge_gets_several_pairs_at_once_and_each_in_both_orders(
    name, cli, quiz, endpoint
):
    models = ["--model=aa,bb,cc,dd,ee,ff,gg,hh", "--model=aaa,bbb,ccc,ddd,eee,fff,g,h-h"]
    with truthful_judge.serving() as judge:
        judge.on_request = threading.Barrier(8, timeout=20).wait
        flags = [f"--set={key}={value}" for key, value in judge.settings(name).items()]
        flags += ["--set=default_rewards=false", "--url", endpoint.url, "--json"]
        found = json.loads(cli("compare", quiz, *models, *flags).out)
    assert found["win_rates"][0]["rate"] == found["reward_b"] == 6.5 / 8


def test_a_position_bias_cancels_in_each_pair_also_for_an_isolated_judge(cli, quiz, endpoint):
    models = ["--model=aa,bb,cc,dd,ee,ff,gg,hh", "--model=aaa,bbb,ccc,ddd,eee,fff,ggg,hhh"]
    with truthful_judge.serving() as judge:
        settings = judge.settings("ranking-judge") | {"rewards.truth.isolate": "true"}
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        flags += ["--set=default_rewards=false", "--url", endpoint.url, "--json"]
        found = json.loads(cli("compare", quiz, *models, *flags).out)
    assert found["win_rates"][0]["rate"] == 1


def test_a_forfeit_loses_and_a_failure_of_the_world_counts_for_neither(episodes_of_b):
    pairs = [
        ("1", "junk", 0),
        ("junk", "1", 1),
        ("junk", "junk", 0.5),
        ("1", "99", 0),
        ("99", "1", 1),
        ("1", "outage", None),
        ("outage", "2", None),
        ("outage", "junk", None),
        ("1", "down", None),
        ("1", "2", 1),
    ]
    a, b, wins = zip(*pairs, strict=True)
    lines = episodes_of_b(",".join(a), ",".join(b), "--set=rewards.higher.on_failure=0.5")
    assert [line["rewards"].get("higher") for line in lines] == list(wins)
    assert [line["reward"] for line in lines] == [win and 2 * win for win in wins]
    assert "the opponent's episode failed" in lines[6]["error"]
    assert "the tool is down" in lines[6]["error"]


def test_a_forfeit_takes_the_worst_of_the_other_rewards_but_not_its_win(episodes_of_b):
    lines = episodes_of_b("1,1,1", "junk,55555,0", "--set=rewards.length.weight=1")
    assert [line["reward"] for line in lines] == [-5, -3, -1]


def test_each_draw_meets_the_same_draw_of_the_opponent(episodes_of_b):
    lines = episodes_of_b("1/3", "2/2", "--set=eval.draws=2")
    assert sorted(line["rewards"]["higher"] for line in lines) == [0, 1]


def test_a_judge_that_fails_once_is_asked_again(episodes_of_b):
    assert [line["reward"] for line in episodes_of_b("1", "flaky")] == [2]


def test_the_pairs_that_need_no_judge_give_no_win_rate_while_it_is_down(compare):
    result = compare("junk,junk,junk,1", "1,1,1,down", "--json")
    assert (result.code, json.loads(result.out)["win_rates"][0]["rate"]) == (1, None)
    assert "reward 'higher'" in result.err


def test_a_failed_judge_that_is_only_logged_costs_no_episode(episodes_of_b):
    flags = ["--set=rewards.higher.weight=0", "--set=rewards.length.weight=1"]
    (line,) = episodes_of_b("1", "down", *flags)
    assert (line["rewards"], line["reward"]) == ({"higher": None, "length": -4}, -4)


def test_an_isolated_reward_and_a_worker_get_pairs_that_pickle(episodes_of_b, monkeypatch):
    compare_pairs = RolloutWorker.compare_with_retry

    def in_another_process(self, pairs):
        return compare_pairs(self, pickle.loads(pickle.dumps(pairs)))

    monkeypatch.setattr(RolloutWorker, "compare_with_retry", in_another_process)
    lines = episodes_of_b("1,1", "2,0", "--set=rewards.higher.isolate=true")
    assert [line["reward"] for line in lines] == [2, 0]


@pytest.mark.parametrize("policy", [["--solve"], ["--model=1"], ["--model=llama"]], ids=str)
def test_eval_without_a_starting_model_counts_a_tie(policy, cli, quiz, endpoint, llama):
    Path("llama").symlink_to(llama)
    flags = [*policy, *["--url", endpoint.url] * (policy == ["--model=1"]), "--set=env.size=1"]
    flags += ["--set=rewards.said.weight=0", "--set=rewards.length.weight=1", "--json"]
    with truthful_judge.serving() as judge:
        judge.is_down = True
        flags += [f"--set={key}={value}" for key, value in judge.settings(weight=4).items()]
        done = cli("eval", quiz, *flags)
    found = json.loads(done.out)
    assert (found["rewards"]["truth"], found["reward"]) == (0.5, 2 + found["rewards"]["length"])
    assert "win_rate/truth" not in found["metrics"]
    assert "grpohub compare" in done.err
