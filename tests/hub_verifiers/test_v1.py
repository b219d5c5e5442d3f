"""Against verifiers 0.4. The ids that end in -v1 are from the tests in its source distribution."""

import asyncio
import subprocess
import sys

import pytest

import grpohub as gh

pytestmark = pytest.mark.own_venv

BUMP = ("counter_bump", {})


def traces_from_verifiers(env_id, url, agents=("agent",)):
    """The first task's traces, when verifiers runs it with no part of grpohub."""
    import verifiers.v1 as vf
    from verifiers.v1.clients import EvalClientConfig, ModelContext
    from verifiers.v1.utils.loaders import load_environment, resolve_env_config

    async def run(env: vf.Env):
        context = ModelContext("m", EvalClientConfig(base_url=url, api_key_var="NO_KEY"))
        async with env.serving():
            return await env.run_episode(next(iter(env.taskset)), context)

    local = {a: {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}} for a in agents}
    config = resolve_env_config({"taskset": {"id": env_id}, **local})
    episode = asyncio.run(run(load_environment(config)))
    assert episode.ok
    return episode.traces


@pytest.mark.parametrize("env_id", ["echo-v1", "counter-tool-v1", "echo-user-sim-v1"])
def test_an_environment_of_the_distribution_evaluates_and_trains(env_id, evaluate_and_train):
    metrics = evaluate_and_train(f"verifiers:{env_id}")
    assert metrics["episodes/turns"] == (2 if env_id == "echo-user-sim-v1" else 1)


@pytest.mark.parametrize(
    ("env_id", "replies", "label", "expected"),
    [
        ("echo-v1", ["Hello, World!"], "echoed", 1.0),
        ("counter-tool-v1", [BUMP, ("no_such_tool", {}), BUMP, "done"], "counted", 1.0),
        ("echo-user-sim-v1", ["", "goodbye world"], "echoed", 0.5),
    ],
)
def test_rewards_equal_those_of_verifiers(env_id, replies, label, expected, play, serve):
    episode = play(gh.make(f"verifiers:{env_id}"), replies)
    (trace,) = traces_from_verifiers(env_id, serve(replies))
    assert episode.reward == trace.reward == expected
    assert episode.rewards == {label: trace.rewards[label].score, "other": 0}
    assert len(episode.conversations) == 1


def test_weights_are_kept_and_undeclared_rewards_count(play, serve):
    env = gh.make("verifiers:v1-spelling")
    episode = play(env, ["cat"])
    (trace,) = traces_from_verifiers("v1-spelling", serve(["cat"]))
    assert env.rewards["correct"].weight == 2
    assert episode.reward == trace.reward == 2.625
    assert episode.rewards == {"correct": 1, "style": 0, "other": 0.625}
    assert (episode.metrics["short"], episode.metrics["letters"]) == (0.25, 3)


def test_each_agent_is_a_role_with_its_own_reward(play, serve):
    episode = play(gh.make("verifiers:v1-longest"), ["sevenly", "to"])
    traces = traces_from_verifiers("v1-longest", serve(["sevenly", "to"]), ["black", "white"])
    found = {role: episode.reward + extra for role, extra in episode.role_rewards.items()}
    assert found == {t.agent.name: t.reward for t in traces} == {"black": 5, "white": 2}
    assert episode.roles == ["black", "white"]
    assert episode.metrics["black/payoff"] == 5


def test_an_untrained_agent_needs_its_own_model_and_is_left_out(play, serve):
    with pytest.raises(gh.UsageError, match=r"'b' must not be trained.*env.options.b.client"):
        gh.make("verifiers:duet-v1")
    client = {"type": "eval", "base_url": serve(["wrong"])}
    env = gh.make("verifiers:duet-v1", options={"b": {"client": client}})
    episode = play(env, ["hello world"])
    assert (episode.reward, episode.roles, episode.metrics["duet"]) == (1, [""], 0)


def test_the_limit_on_turns_leaves_the_episode_scored(play):
    env = gh.make("verifiers:counter-tool-v1")
    env.max_turns = 2
    episode = play(env, [BUMP] * 3)
    assert (episode.stop, episode.reward) == ("max_turns", 1)


def test_a_full_context_leaves_the_episode_scored(model):
    settings = {"device": "cpu", "sampling.max_tokens": 6, "rollout.max_context": 100}
    (episode,) = gh.evaluate("verifiers:echo-user-sim-v1", model=model, settings=settings).episodes
    assert (episode.metrics["context_exceeded"], episode.reward) == (1, 0)


def test_a_reward_that_fails_leaves_the_episode_unscored(play):
    env = gh.make("verifiers:v1-spelling", options={"taskset": {"words": ["outage"]}})
    episode = play(env, ["outage"])
    assert episode.reward is None and episode.rewards["correct"] is None
    assert "the dictionary is down" in episode.error


def test_a_failed_agent_leaves_the_episode_unscored(play, serve):
    client = {"type": "eval", "base_url": serve([])}
    episode = play(gh.make("verifiers:duet-v1", options={"b": {"client": client}}), ["hello world"])
    assert episode.reward is None and "503" in episode.error


def test_the_splits_share_no_task():
    env = gh.make("verifiers:v1-longest", infinite_tasks=20)
    assert [task.prompt for task in env.tasks("eval")] == ["Say word 0.", "Say word 10."]
    assert len({task.prompt for split in ("train", "eval") for task in env.tasks(split)}) == 20
    env = gh.make("verifiers:v1-spelling", eval_taskset={"words": ["owl"]})
    assert [task.answer for task in env.tasks("train")] == ["cat", "dog"]
    assert [task.answer for task in env.tasks("eval")] == ["owl"]


def judged_by(**judge):
    return {"taskset": {"task": {"judges": [{"id": "reference", **judge}]}}}


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("no-such-env", {}, "Install the environment's package"),
        ("legacy-sums", {}, "install verifiers==0.3.1"),
        ("echo-v1", {"taskset": {"phrase": 1}}, "verifiers refuses 'taskset.phrase'"),
        ("echo-v1", {"agent": {"runtime": {"type": "prime"}}}, "agent.runtime is a hosted runtime"),
        (
            "counter-tool-v1",
            {"taskset": {"task": {"tools": {"runtime": {"type": "modal"}}}}},
            "tools.runtime is a hosted runtime",
        ),
        ("echo-v1", judged_by(), r"judges\[0\] names no endpoint"),
        ("echo-v1", judged_by(base_url="https://judge.invalid/v1"), "env.allow_remote"),
        ("echo-v1", {"agent": {"harness": {"id": "bash"}}}, "harness of 'agent'.*env.allow_code"),
        ("echo-agentic-v1", {}, "the scorer .* can run the model's code"),
    ],
)
def test_a_mistake_or_an_upload_is_refused_before_any_episode(env_id, options, message):
    with pytest.raises(gh.UsageError, match=message):
        gh.make(f"verifiers:{env_id}", options=options)


def test_a_judge_built_in_a_task_has_no_hosted_default():
    import openai
    import verifiers.v1 as vf

    gh.make("verifiers:echo-v1")
    judge = vf.Judge()
    assert judge.config.base_url.startswith("http://127.0.0.1:")
    with pytest.raises(openai.BadRequestError, match="PRIME_INFERENCE_URL"):
        asyncio.run(judge.complete("Is it right?"))


def test_a_shared_tool_server_serves_and_the_environment_stops_at_exit(tmp_path):
    script = """
import grpohub as gh
env = gh.make("verifiers:v1-glossary")
call = gh.ToolEnv.write_call("glossary_define", word="cat")
print(gh.play(env, env.tasks("eval")[0], [call, "done"]).reward)
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600)
    assert (done.stdout, done.stderr) == ("1.0\n", "")
    assert (tmp_path / "stopped").exists()


def test_listing_shows_the_installed_plugin_and_imports_no_verifiers():
    command = [sys.executable, "-X", "importtime", "-m", "grpohub", "list"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "verifiers:" in done.stdout
    assert "pluggy" in imported
    assert not [name for name in imported if "verifiers" in name]
