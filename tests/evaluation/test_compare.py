"""`grpohub compare`."""

import gc
import json
import shlex
import shutil
from pathlib import Path

import pytest

import grpohub as gh

COUNTED = """
import sys
import weakref
import tiny
import transformers

weights = []

def model():
    print("weights still in memory:", sum(ref() is not None for ref in weights), file=sys.stderr)
    built = transformers.AutoModelForCausalLM.from_pretrained({folder!r})
    weights.extend(map(weakref.ref, built.parameters()))
    # Hooks and patched layers make reference cycles like this one.
    built.call = built.forward
    return built, tiny.tokenizer()
"""
AGENT = """
import openai
import grpohub as gh

class Agent(gh.AgentEnv):
    rewards = {"exact-match": 1}
    defaults = {"sampling.max_tokens": 2}

    def tasks(self, split):
        return [gh.Task("1", "hello", "yes")]

    def run(self, policy):
        client = openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key)
        messages = [{"role": "user", "content": self.task.prompt}]
        client.chat.completions.create(model=policy.model, messages=messages)
"""
RESTLESS = """
import itertools
import grpohub as gh

calls = itertools.count()

class Restless(gh.SingleTurnEnv):
    rewards = {"exact-match": 1}

    def tasks(self, split):
        return [gh.Task("\\x1b[2J[bold]", str(next(calls)), "1")]
"""


@pytest.fixture
def compare(cli, quiz, endpoint):
    """Compare two scripted models, with as many tasks as they have replies."""

    def run(a, b, *flags):
        models = ["--model", a, "--model", b, "--url", endpoint.url]
        return cli("compare", quiz, *models, "--set", f"env.size={a.count(',') + 1}", *flags)

    return run


@pytest.mark.parametrize("sampling", ["eval.temperature=0", "eval.temperature=1", "eval.draws=3"])
def test_a_model_differs_from_itself_by_exactly_0(sampling, cli, letters, llama):
    models = ["--model", llama] * 2
    result = cli("compare", letters, *models, "--set", sampling, "--json", "--out", "out")
    found = json.loads(result.out)
    assert (found["difference"], found["low"], found["high"], found["changed"]) == (0, 0, 0, [])
    assert found["a"]["stderr"] > 0
    assert Path("out/a/episodes.jsonl").read_text() == Path("out/b/episodes.jsonl").read_text()
    assert json.loads(Path("out/summary.json").read_text()) == found


def test_with_a_runs_settings_the_difference_is_the_runs_own_gain(cli, llama, trained):
    config = trained.path / "config.toml"
    result = cli("compare", "--config", config, "--model", llama, "--model", trained.path, "--json")
    found = json.loads(result.out)
    assert found["changed"]
    assert found["difference"] == pytest.approx(trained.after.reward - trained.before.reward)
    assert (found["a"]["model"], found["b"]["model"]) == (llama, str(trained.checkpoint))
    assert "warning" not in result.err


def test_a_runs_saved_settings_apply_to_neither_model_and_a_warning_names_them(
    cli, letters, llama, trained, read_lines
):
    models = ["--model", llama, "--model", trained.checkpoint]
    result = cli("compare", letters, *models, "--out", "out")
    a, b = (read_lines(Path("out", side, "episodes.jsonl")) for side in "ab")
    assert [line["messages"][0] for line in a] == [line["messages"][0] for line in b]
    assert max(tokens for line in b for tokens in line["turn_tokens"]) == 4
    (warning,) = (line for line in result.err.splitlines() if line.startswith("warning"))
    assert ": sampling.max_tokens = 6 (here 4). " in warning
    assert shlex.split(warning.rpartition(": ")[2]) == ["--config", f"{trained.path}/config.toml"]
    assert "warning" not in cli("compare", letters, *models, "--set", "sampling.max_tokens=2").err


def test_eval_names_a_runs_other_settings_too(cli, letters, trained):
    result = cli("eval", letters, "--model", trained.path, "--set", "eval.tasks=1")
    assert "sampling.max_tokens = 6 (here 4)" in result.err


def test_the_options_of_an_environment_in_a_runs_mix_are_named_too(cli, llama):
    settings = {"envs.x.name": "reverse-text", "envs.x.env.unit": "letter", "eval.every": 0}
    run = gh.train(model=llama, steps=1, settings=settings, quiet=True).path
    models = ["--model", llama, "--model", run]
    result = cli("compare", "reverse-text", *models, "--set", "eval.tasks=1")
    assert "env.unit = 'letter' (here 'word')" in result.err


def test_a_warning_says_when_only_one_model_is_quantised(cli, letters, llama, trained):
    pytest.importorskip("bitsandbytes")
    state = Path(shutil.copytree(trained.checkpoint, "qlora"), "state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"quantization": "nf4"}))
    models = ["--model", llama, "--model", "qlora"]
    result = cli("compare", letters, *models, "--set", "eval.tasks=1")
    assert "A has quantization = none and B has nf4" in result.err


@pytest.mark.parametrize("is_agent", [False, True])
def test_the_first_model_is_freed_before_the_second_loads(is_agent, cli, letters, llama):
    Path("agent.py").write_text(AGENT)
    env = "agent.py:Agent" if is_agent else letters
    Path("counted.py").write_text(COUNTED.format(folder=llama))
    gc.disable()
    try:
        result = cli("compare", env, *["--model", "counted.py:model"] * 2)
    finally:
        gc.enable()
    assert result.code == 0
    assert result.err.count("weights still in memory: 0\n") == 2


@pytest.mark.parametrize(
    ("a", "b", "conclusion"),
    [
        ("0,0,0,0,0,0,0,1", "1,1,1,1,1,1,0,1", "B is better than A."),
        ("1,1,1,1,1,1,0,1", "0,0,0,0,0,0,0,1", "B is worse than A."),
        ("0,0,0,0,1,1,1", "1,1,1,1,0,0,0", "not shown to differ from A: the interval includes 0"),
        ("0,1", "0,1", "not shown to differ from A: their rewards are the same"),
        ("0,0", "1,1", "not shown to differ from A: only 2 tasks changed"),
        ("0", "1", "not shown to differ from A: an interval needs at least 2"),
    ],
)
def test_the_last_line_says_whether_b_is_better(a, b, conclusion, compare):
    result = compare(a, b)
    assert result.code == 0
    assert conclusion in result.out.splitlines()[-1]


def test_one_task_gives_a_difference_and_no_interval(compare):
    found = json.loads(compare("0/0.5", "1/0.5", "--set", "eval.draws=2", "--json").out)
    assert (found["difference"], found["low"], found["high"]) == (0.5, None, None)


def test_the_tasks_that_changed_are_listed_by_size_and_found_in_the_saved_episodes(
    compare, read_lines
):
    models = ("0,1,0.5,0", "0.25,0,0.5,1")
    changed = json.loads(compare(*models, "--json", "--out", "out").out)["changed"]
    rows = [(task["task_id"], task["a"], task["b"], task["difference"]) for task in changed]
    assert rows == [("q3", 0, 1, 1), ("q0", 0, 0.25, 0.25), ("q1", 1, 0, -1)]
    saved = {line["group"]: line for line in read_lines(Path("out/b/episodes.jsonl"))}
    assert [saved[task["group"]]["messages"][-1]["content"] for task in changed] == [
        *("1", "0.25", "0")
    ]
    higher, _, lower = compare(*models).out.partition("lower on 1 task")
    assert "q3  0.000 to 1.000" in higher and "q1  1.000 to 0.000" in lower


def test_the_interval_is_over_tasks_and_not_over_their_samples(compare):
    """The tasks gain 0.5, 0 and 1: 0.5 +- 4.3027 * 0.5 / sqrt(3)."""
    found = json.loads(compare("0,0/1,0", "0/1,1/0,1", "--set", "eval.draws=4", "--json").out)
    assert (found["low"], found["high"]) == pytest.approx((-0.742069, 1.742069), abs=1e-6)


def test_an_unscored_episode_is_never_0(compare):
    models = ("1,1/fail,1,fail", "1,1,fail,0.5", "--set", "eval.draws=2")
    found = json.loads(compare(*models, "--json").out)
    assert (found["difference"], found["tasks"], found["left_out"]) == (0, 2, 2)
    assert (found["reward_a"], found["reward_b"], found["changed"]) == (1, 1, [])
    assert "3 of A and 2 of B" in compare(*models).out


def test_nothing_to_compare_is_an_error_with_its_cause(compare):
    result = compare("1,fail", "fail,1", "--json")
    assert (result.code, json.loads(result.out)["difference"]) == (1, None)
    assert "the grader is down" in result.err.splitlines()[-1]


def test_a_mix_counts_each_environment_by_its_weight(cli, quiz, endpoint):
    arguments = ["few=3", "many=1", "watched=0", "--url", endpoint.url]
    for label, size in {"few": 2, "many": 4, "watched": 5}.items():
        arguments += [f"--set=envs.{label}.name={quiz}", f"--set=envs.{label}.env.size={size}"]
    arguments += ["--model", "0,0,0,0,0", "--model", "1,1,0,0,8"]
    found = json.loads(cli("compare", *arguments, "--json").out)
    by_env = {label: env["difference"] for label, env in found["envs"].items()}
    assert by_env == {"few": 1, "many": 0.5, "watched": 2}
    assert (found["difference"], found["tasks"]) == (0.75 * 1 + 0.25 * 0.5, 6)
    assert "watched q4" in cli("compare", *arguments).out


def test_each_model_is_asked_at_its_own_endpoint_with_the_same_requests(compare, endpoint):
    compare("0,0", "1,1", "--url", f"{endpoint.url}/second", "--set", "eval.draws=2")
    asked = {}
    for request in endpoint.requests:
        asked.setdefault((request.pop("model"), request.pop("path")), []).append(request)
    assert list(asked) == [("0,0", "/v1/chat/completions"), ("1,1", "/v1/second/chat/completions")]
    first, second = ({r["seed"]: r for r in requests} for requests in asked.values())
    assert first == second and len(first) == 4


@pytest.mark.parametrize(
    ("second_host", "flags", "keys"),
    [
        ("127.0.0.1", [], ["openai"]),
        ("localhost", [], ["none", "none"]),
        ("localhost", ["--key-variable=", "--key-variable=B_KEY"], ["none", "second"]),
        ("localhost", ["--key-variable=B_KEY"], []),
    ],
)
def test_a_key_goes_to_one_server_at_most(
    second_host, flags, keys, cli, quiz, endpoint, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("B_KEY", "second")
    urls = ["--url", endpoint.url, "--url", endpoint.url.replace("127.0.0.1", second_host)]
    result = cli("compare", quiz, "--model=0", "--model=1", *urls, "--set=env.size=1", *flags)
    assert result.code == (0 if keys else 2), result.err
    assert list(endpoint.keys.values()) == [f"Bearer {key}" for key in keys]


def test_a_local_model_is_compared_with_one_at_an_endpoint(cli, quiz, llama, endpoint):
    flags = ["--reward", "exact-match", "--set", "env.size=2", "--set", "sampling.max_tokens=2"]
    models = ["--model", llama, "--url", "local", "--model", "1,1", "--url", endpoint.url]
    result = cli("compare", quiz, *models, *flags, "--json")
    assert (json.loads(result.out)["difference"], len(endpoint.requests)) == (1, 2)
    assert "no token ids" in result.err


def test_tasks_are_built_once_and_their_ids_stay_text(cli, endpoint):
    Path("restless.py").write_text(RESTLESS)
    models = ["--model", "0,0,0", "--model", "1,1,1", "--url", endpoint.url]
    result = cli("compare", "restless.py:Restless", *models)
    first, second = endpoint.requests
    assert first["messages"] == second["messages"]
    assert r"\x1b[2J[bold]" in result.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "exactly two models"),
        ("--model 1 --model 1", "exactly two models"),
        ("--model=", "exactly two models"),
        ("--model 1 --set model=2", "remove --set model"),
        ("--model 1 --url local --url local", "--url once for both"),
        ("--model 1 --url nonsense", "an endpoint's `url` looks like"),
        ("--model ./absent --url local", "no model folder './absent'"),
        ("--model nobody/nothing --url local", "'nobody/nothing' could not be loaded"),
    ],
)
def test_a_mistake_in_b_is_refused_before_a_runs(flags, message, cli, quiz, endpoint, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = cli("compare", quiz, "--model", "1", "--url", endpoint.url, *flags.split())
    assert (result.code, result.out, endpoint.requests) == (2, "", [])
    assert message in result.err
