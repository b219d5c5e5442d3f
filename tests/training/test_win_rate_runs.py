"""A run's held-out win rate: it follows the policy, picks the best step, and survives a resume."""

import dataclasses
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest

import grpohub as gh
import letters
import torchrun
import truthful_judge
from grpohub.tools.report.loading import load_families
from grpohub.tools.report.summary import summarise
from letters import Letters
from truthful_judge import letters_in
from vision import picture, png, user

FILE = f"{letters.__file__}:Letters"
SMALL = {
    "rollout.max_turns": 1,
    "batch.prompts": 2,
    "eval.tasks": 8,
    "eval.every": 1,
    "eval.temperature": 1.0,
    "optimizer.warmup": 0,
    "optimizer.lr": 0.1,
}
"""The environment's own reward trains the model, so the judge only has to evaluate."""


@pytest.fixture
def judge():
    with truthful_judge.serving() as server:
        yield server


@pytest.fixture
def start(train, judge):
    def run(settings=(), out="run", steps=1, **arguments):
        settings = SMALL | {"rewards.env.weight": 1, "batch.group_size": 3} | dict(settings)
        return train(FILE, judge.settings() | settings, out=out, steps=steps, **arguments)

    return run


def resume(settings=(), steps=2):
    return gh.train(out="run", resume=True, quiet=True, steps=steps, settings=dict(settings))


def replies(file, env=None):
    lines = map(json.loads, Path(file).read_text().splitlines())
    return [line["messages"][-1]["content"] for line in lines if env in (None, line["env"])]


def true_rate(own, others):
    pairs = zip(map(letters_in, own), map(letters_in, others), strict=True)
    return statistics.fmean((np.sign(a - b) + 1) / 2 for a, b in pairs)


def held_out(step, run="run", env=None):
    return replies(f"{run}/eval/step-{step:06d}.jsonl", env)


def rates(result):
    return [row["eval/win_rate/truth"] for row in result.metrics if "eval/reward" in row]


def as_of_an_earlier_release(best):
    """Its relative rewards had no opponent, and its best score may lie above any win rate's."""
    shutil.rmtree("run/opponent")
    for file in Path("run/checkpoints").glob("*/state.json"):
        state = json.loads(file.read_text())
        del state["training"]["opponent_step"]
        state["training"]["best"] = best
        file.write_text(json.dumps(state))


@pytest.mark.long
@pytest.mark.parametrize("name", truthful_judge.NAMES)
@pytest.mark.parametrize("gets_better", [True, False], ids=["better", "worse"])
def test_the_win_rate_follows_the_policy(gets_better, name, train, judge):
    settings = SMALL | {"batch.prompts": 4, "eval.tasks": 16, "eval.every": 4, "optimizer.lr": 0.03}
    settings |= {"sampling.max_tokens": 8, "default_rewards": False}
    settings |= judge.settings(name, weight=2.0 if gets_better else 0.0)
    if not gets_better:
        settings["rewards.env.weight"] = -1
    result = train(FILE, settings, out="run", steps=12)
    assert rates(result) == [true_rate(held_out(step), held_out(0)) for step in (0, 4, 8, 12)]
    first, *_, last = rates(result)
    assert first == 0.5
    if gets_better:
        assert last > 0.8
        assert result.after.reward == 2 * last
        assert result.best_step == 4 * rates(result).index(max(rates(result)))
        assert result.best.is_dir()
    else:
        assert last < 0.25


def test_a_resumed_run_has_the_win_rates_of_one_that_never_stopped(start, cli):
    whole = start(out="whole", steps=2)
    start()
    shutil.rmtree("run/eval")
    done = cli("train", "--resume", "--out=run", "--steps=2")
    result = resume()
    assert rates(result) == rates(whole)
    assert rates(result)[-1] == true_rate(held_out(2), held_out(0, "whole")) != 0.5
    assert (result.best_step, result.scored_since) == (whole.best_step, 0)
    assert f"win rate {rates(result)[-1]:.3f} against step 0 (truth)" in done.err
    assert "truth (weight 1), win rate against step 0" in done.out


def test_new_rewards_keep_the_starting_model_as_the_opponent(train, judge):
    train(FILE, SMALL, out="run", steps=1)
    result = resume(judge.settings())
    assert result.before.rewards["truth"] == true_rate(held_out(1), held_out(0)) != 0.5
    result = resume({"rewards.truth.weight": 3}, steps=3)
    assert result.after.rewards["truth"] == true_rate(held_out(3), held_out(0))
    assert (result.after.metrics["opponent_step"], result.scored_since) == (0, 2)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"eval.every": 0}, {"eval.every": 5}),
        ({}, {"eval.tasks": 5}),
        ({}, {"eval.draws": 2}),
        ({}, {"sampling.max_tokens": 6}),
        ({}, {}),
    ],
    ids=str,
)
def test_without_fitting_episodes_the_resumed_step_is_the_opponent(first, later, start, caplog):
    start(first)
    if not later:
        for file in Path("run").glob("*/step-000000.jsonl"):
            file.write_text(file.read_text().replace('"messages"', '"massages"'))
    result = resume(later)
    assert "win rates are against step 1" in caplog.text
    assert (result.before.rewards["truth"], result.scored_since) == (0.5, 1)
    result = resume(steps=3)
    opponent = replies("run/opponent/step-000001.jsonl")
    assert result.after.rewards["truth"] == true_rate(held_out(3), opponent)
    assert (result.after.metrics["opponent_step"], result.scored_since) == (1, 1)


def test_new_settings_while_evaluation_is_off_still_end_the_old_opponent(start):
    start()
    resume({"eval.every": 0, "sampling.max_tokens": 6})
    assert resume({"eval.every": 1}, steps=3).after.metrics["opponent_step"] == 2


def test_an_older_run_gets_win_rates_against_its_start_and_drops_its_old_best(start):
    start()
    as_of_an_earlier_release(best={"step": 0, "reward": 99})
    result = resume()
    assert result.before.rewards["truth"] == true_rate(held_out(1), held_out(0))
    assert result.after.rewards["truth"] == true_rate(held_out(2), held_out(0))
    assert result.scored_since == 1 <= result.best_step
    assert [step for step, _ in summarise(load_families([Path("run")])[0].runs[0]).scores] == [2]
    assert resume(steps=3).scored_since == 1


def test_a_judges_outage_decides_no_best_checkpoint(start, judge):
    def break_the_judge(metrics):
        judge.is_down = metrics["step"] == 1

    result = start({"rewards.truth.on_failure": 50}, steps=3, callbacks=[break_the_judge])
    assert (rates(result)[2], result.metrics[2]["eval/unscored"]) == (None, 8)
    assert rates(result)[3] == true_rate(held_out(3), held_out(0))
    assert result.best_step != 2


@pytest.mark.parametrize(("failing", "opponent_step"), [(2, 0), (5, 1)])
def test_failed_starting_episodes_are_left_out_and_said(
    failing, opponent_step, train, judge, caplog
):
    failed = set()

    class FailsAtFirst(Letters):
        def step(self, action):
            if self.task.id.startswith("eval") and len(failed) < failing:
                failed.add(self.task.id)
                raise ImportError("not yet installed")
            return super().step(action)

    result = train(FailsAtFirst, SMALL | judge.settings(), out="run", steps=2)
    kept = [e.task.id not in failed or opponent_step for e in result.after.episodes]
    own, others = (np.array(held_out(step), object)[np.bool_(kept)] for step in (2, opponent_step))
    assert result.after.rewards["truth"] == true_rate(own, others)
    assert result.after.unscored == 8 - len(own)
    assert ("against step 1" if opponent_step else "2 held-out episodes of step 0") in caplog.text


def test_only_the_environment_of_a_mix_that_has_a_relative_reward_gets_a_win_rate(train, judge):
    envs = {"envs.a.name": FILE, "envs.b.name": FILE, "envs.b.weight": 3}
    train(None, SMALL | envs | judge.settings(table="envs.b.rewards"), out="run", steps=1)
    result = resume()
    a, b = result.after.envs.values()
    rate = true_rate(held_out(2, env="b"), held_out(0, env="b"))
    assert (result.metrics[-1]["env/b/eval/win_rate/truth"], list(a.metrics)) == (rate, ["share"])
    assert result.after.reward == pytest.approx(a.reward / 4 + 0.75 * (b.rewards["env"] + rate))


def test_a_resume_gives_a_reward_the_starting_episodes_whole(vision_folder_of, train):
    alone, pairs = [], []

    @gh.group_reward
    def ranked(episodes):
        pairs.extend([episodes] * episodes[0].task.id.startswith("eval"))
        return [len(episode.reply) for episode in episodes]

    ranked.ranks_within_group = True

    class Agent(gh.AgentEnv):
        rewards = {"ranked": gh.Reward(ranked), "seen": gh.Reward(lambda e: alone.append(e) or 0)}

        def tasks(self, split):
            return [gh.Task(split, [user(picture(0), "What?")])]

        async def run(self, policy):
            await policy.chat(self.task.prompt)
            await policy.as_role("critic").chat([user("And", picture(1))])
            self.attach("drawing", png(picture(2)), "image/png")
            self.info["found"] = {"count": np.int64(3)}
            return f"Done after {len(alone)}"

    settings = {"sampling.max_tokens": 3, "batch.prompts": 1, "batch.group_size": 2}
    arguments = {"model": vision_folder_of("qwen3-vl"), "out": "run"}
    train(Agent, settings, steps=1, **arguments)
    Path("run").rename("moved")
    pairs.clear()
    train(Agent, settings, steps=2, resume=True, **arguments | {"out": "moved"})
    (own, opponent), swapped = pairs
    assert swapped == [opponent, own]
    assert len(opponent.conversations) == 2
    assert opponent == dataclasses.replace(alone[0], task=own.task, step_weight=own.step_weight)


def test_eval_of_a_run_is_against_its_own_start_which_may_be_a_warm_up(start, judge, llama, cli):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "abc"}]
    Path("data.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    settings = SMALL | judge.settings() | {"device": "cpu"}
    warm_up = gh.sft(FILE, data="data.jsonl", model=llama, steps=1, out="sft", settings=settings)
    assert rates(warm_up) == [0.5, true_rate(held_out(1, "sft"), held_out(0, "sft"))]
    result = start({"chat.system": "Be brief.", "chat.template": "plain"}, model="sft")
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    found = json.loads(cli("eval", FILE, *flags, "--model=run", "--json").out)
    assert found["metrics"]["win_rate/truth"] == rates(result)[-1] != 0.5
    assert found["reward"] == pytest.approx(result.after.reward)
    shutil.rmtree("sft")
    done = cli("eval", FILE, *flags, "--model=run")
    assert (done.code, "cannot be loaded" in done.err, "win rate" in done.out) == (0, True, False)


def test_eval_has_no_win_rate_against_a_starting_model_whose_weights_have_changed(
    start, llama, cli
):
    shutil.copytree(llama, "base")
    result = start({"lora.rank": 0}, model="base")
    shutil.copy(result.checkpoint / "model.safetensors", "base")
    done = cli("eval", "--config=run/config.toml", "--model=run")
    assert (done.code, "other weights" in done.err, "win rate" in done.out) == (0, True, False)


@pytest.mark.long
def test_a_run_keeps_its_opponent_on_two_ranks(start):
    start()
    torchrun.finish(torchrun.start("-m", "grpohub", "train", "--resume", "--out=run", "--steps=2"))
    assert rates(resume())[-1] == true_rate(held_out(2), held_out(0)) != 0.5
