import json
import logging
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import grpohub as gh
import letters
from letters import Letters

FILE = f"{letters.__file__}:Letters"


class Capitals(Letters):
    max_turns = 1
    defaults = {**Letters.defaults, "sampling.max_tokens": 6, "chat.system": "Shout."}

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"AND THEN {n} {split}") for n in range(16)]

    def step(self, action):
        return "", sum("A" <= c <= "Z" for c in action) / max(len(action), 1), True, False, {}


def timeless(path, read_lines):
    rows = read_lines(Path(path, "metrics.jsonl"))
    return [{key: value for key, value in row.items() if "time/" not in key} for row in rows]


def test_each_environment_has_its_share_its_settings_and_its_metrics(train, read_lines):
    result = train({Letters: 2, Capitals: 1}, settings={"envs.Letters.sampling.max_tokens": 2})
    lines = [line for path in result.path.glob("episodes/*") for line in read_lines(path)]
    assert Counter(line["env"] for line in lines) == {"Letters": 8 * 8, "Capitals": 4 * 8}
    for label, tokens, role in (("Letters", 2, "user"), ("Capitals", 6, "system")):
        own = [line for line in lines if line["env"] == label]
        assert max(count for line in own for count in line["turn_tokens"]) == tokens
        assert {line["messages"][0]["role"] for line in own} == {role}
    last = result.metrics[-1]
    small, capital = (last[f"env/{label}/eval/reward"] for label in ("Letters", "Capitals"))
    assert last["eval/reward"] == pytest.approx((2 * small + capital) / 3)
    assert result.after.envs["Capitals"].reward == capital
    assert last["env/Letters/episodes/turns"] == 2


def test_labels_let_one_environment_appear_twice_and_the_config_repeats_the_run(
    cli, llama, read_lines
):
    sets = ["envs.a.name=reverse-text", "envs.b.name=reverse-text", "envs.b.env.unit=char"]
    sets += [
        "envs.b.chat.system=007",
        "eval.tasks=2",
        "device=cpu",
        "envs.a.rewards.length.weight=1",
    ]
    flags = ["--model", llama, "--steps=2", *(f"--set={flag}" for flag in sets)]
    done = cli("train", "a=2", "b", f"{FILE}=0", *flags, "--out=first")
    assert done.code == 0 and "b, on 2 held-out tasks" in done.out
    envs = tomllib.loads(Path("first/config.toml").read_text())["envs"]
    assert [(envs[k]["weight"], envs[k]["env"].get("unit")) for k in envs] == [
        (2, "word"),
        (1, "char"),
        (0, None),
    ]
    rows = timeless("first", read_lines)
    assert "env/Letters/eval/reward" in rows[-1] and "env/Letters/reward/mean" not in rows[-1]
    assert cli("train", "--config=first/config.toml", "--out=second").code == 0
    assert timeless("second", read_lines) == rows
    picked = cli("eval", "b", "--config=first/config.toml", "--model=first", "--json")
    assert json.loads(picked.out)["reward"] == rows[-1]["env/b/eval/reward"]


def test_where_defaults_disagree_the_cores_holds_and_the_log_says_so(train, caplog):
    other = type("Other", (Letters,), {"defaults": {"optimizer.lr": 0.5, "batch.prompts": 2}})
    with caplog.at_level(logging.INFO, "grpohub"):
        result = train([Letters, other], settings={"eval.every": 0, "sampling.max_tokens": 2})
    config = tomllib.loads((result.path / "config.toml").read_text())
    assert (config["optimizer"]["lr"], config["batch"]["prompts"], config["steps"]) == (2e-4, 2, 3)
    assert "optimizer.lr disagree (Letters 0.02, Other 0.5)" in caplog.text


@pytest.mark.long
def test_experts_trained_apart_are_merged_by_a_teacher_for_each(train):
    settings = {
        "eval.every": 0,
        "teacher.reward_weight": 0,
        "batch": {"prompts": 16, "group_size": 2},
    }
    for env in (Letters, Capitals):
        expert = train(env, steps=25, settings={"eval.every": 0})
        settings[f"envs.{env.__name__}.teacher.model"] = str(expert.path)
    rows = train([Letters, Capitals], steps=30, seed=1, settings=settings).metrics
    for key in ("env/Letters/reward/mean", "env/Capitals/reward/mean"):
        assert sum(row[key] for row in rows[-3:]) / 3 > rows[0][key] + 0.15


def test_sft_takes_a_mix_too(llama, read_lines):
    settings = {"eval.every": 0, "device": "cpu", "batch.prompts": 4}
    run = gh.sft(["reverse-text", "gridworld"], model=llama, steps=1, settings=settings, quiet=True)
    lines = read_lines(run.path / "episodes/step-000001.jsonl")
    assert Counter(line["env"] for line in lines) == {"reverse-text": 2, "gridworld": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gridworld gridworld", "give it labels"),
        ("gridworld=x svg", "envs.gridworld.weight"),
        ("gridworld=-1 svg", "greater than or equal to 0"),
        ("gridworld=0", "weight 0"),
        ("gridworld svg --set env.size=5", "envs.LABEL.env.size"),
        ("gridworld svg --set envs.gridwrld.env.size=5", "did you mean 'gridworld'"),
        ("gridworld svg --set envs.svg.env.sise=5", "in envs.svg: unknown setting 'env.sise'"),
        ("gridworld svg --set envs.svg.sampling.lag=1", "not a setting of one environment"),
    ],
)
def test_mistakes_get_one_message(arguments, message, cli):
    done = cli("train", *arguments.split())
    assert (done.code, message in done.err) == (2, True), done.err


def test_flags_win_over_a_saved_mix_and_a_preset_cannot_lose_to_it(train, cli):
    config = train([Letters, Capitals], steps=1, settings={"eval.every": 0}).path / "config.toml"
    again = train(None, config=config, rewards=["length"], settings={"sampling.max_tokens": 2})
    for table in tomllib.loads((again.path / "config.toml").read_text())["envs"].values():
        assert (table["sampling"]["max_tokens"], list(table["rewards"])) == (2, ["length"])
    refused = cli("train", "--config", config, "--preset=dr-grpo")
    assert refused.code == 2 and "overrides algorithm.advantage, algorithm.average" in refused.err


def test_an_environment_of_weight_0_changes_nothing_and_can_be_evaluated_alone(train, llama):
    other = type("Other", (Letters,), {"defaults": {"batch.prompts": 1, "sampling.max_tokens": 2}})
    result = train({other: 0, Letters: 1}, steps=1)
    assert result.metrics[1]["groups/played"] == 4
    alone = gh.evaluate(other, config=result.path / "config.toml", model=result.path)
    assert alone.reward == result.after.envs["Other"].reward
