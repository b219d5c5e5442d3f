"""Absurd sizes are refused by a stated limit, before any costly work."""

import json
import tomllib
import tracemalloc
from pathlib import Path

import pytest

import grpohub as gh
import tiny
from configs import spec_of
from grpohub.app.conversations import read_conversations
from grpohub.chat.template_chat import TemplateChat
from grpohub.config.parsing import read_file, read_flags
from grpohub.rollout.environments import build_rollout_env, training_order
from grpohub.rollout.policies import DemonstrationPolicy
from grpohub.rollout.worker import run_tasks


class Echo(gh.Env):
    max_turns = 3
    prompt = "?"
    observation = "Again."
    step_reward = 0.0

    def tasks(self, split):
        return [gh.Task("first", "?"), gh.Task("second", self.prompt)]

    def step(self, action):
        return self.observation, self.step_reward, False, False, {}

    def solve(self):
        return "a"


def echo(**attributes):
    return type("Variant", (Echo,), attributes)


@pytest.fixture
def chat(monkeypatch):
    """A chat that fails the test if it is asked to tokenise long text."""
    chat = TemplateChat(tiny.tokenizer(), {tiny.END}, {})
    encode = chat.codec.encode

    def encode_short(text, **options):
        assert len(text) < 1000
        return encode(text, **options)

    monkeypatch.setattr(chat.codec, "encode", encode_short)
    return chat


def write_conversations(prompt, count=1):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "a"}]
    path = Path("talk.jsonl")
    path.write_text("\n" + (json.dumps({"messages": messages}) + "\n") * count)
    return path


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch.group_size": 10**8}, "batch.group_size.* 100000,"),
        ({"batch.prompts": 10**8}, "batch.prompts.* 1000000,"),
        ({"eval.draws": 10**8}, "eval.draws.* 100000,"),
        ({"rollout.concurrency": 10**8}, "rollout.concurrency.* 100000,"),
        ({"batch.prompts": 10**4, "batch.group_size": 10**4}, "limit of 1,000,000"),
        ({"eval.draws": 10**5}, "eval.tasks = 64 times eval.draws.*limit of 1,000,000"),
        ({"difficulty.tasks": 10**8}, "difficulty.tasks.*limit of 10,000,000"),
        ({"sampling": {"overlap": True, "lag": 10**8}, "steps": 10**8}, "sampling.lag"),
        ({"rewards.env.weight": -1e308}, "weight.*at most 1,000,000,"),
        ({"rewards.env.on_failure": 1e308}, "on_failure.*at most 1,000,000,000,"),
    ],
)
def test_an_absurd_setting_is_refused_by_its_limit(settings, message):
    with pytest.raises(gh.UsageError, match=message):
        gh.evaluate("gridworld", solve=True, settings=settings)


def test_large_real_settings_are_accepted():
    settings = {"batch.prompts": 4096, "batch.group_size": 64, "eval.tasks": 10**9}
    assert gh.evaluate(echo(prompt="word " * 10**6), solve=True, settings=settings).unscored == 0


@pytest.mark.parametrize("kind", ["text", "multi-byte", "messages"])
def test_a_huge_prompt_is_refused_before_a_model_loads(kind):
    prompts = {
        "text": "a" * 10**7,
        "multi-byte": "字" * 3_400_000,
        "messages": [{"role": "user", "content": "a" * 10**6}] * 10,
    }
    with pytest.raises(gh.UsageError, match=r"task 'second'.*limit of 8,000,000"):
        gh.evaluate(echo(prompt=prompts[kind]), model="owner/never-loaded")


def test_a_huge_first_observation_is_an_error_and_a_later_one_ends_the_episode():
    task = gh.Task("1", "?")
    env = echo(reset=lambda self, **arguments: ("a" * 10**7, {}))
    assert "limit of 8,000,000" in gh.play(env, task, ["a"]).error
    episode = gh.play(echo(observation="a" * 10**7), task, ["a", "a"])
    assert (episode.stop, episode.reward, len(episode.step_rewards)) == ("max_context", 0, 1)


def test_an_observation_that_cannot_fit_the_context_is_not_tokenised(chat):
    spec = spec_of(echo(observation="a" * 10**6))
    policy = DemonstrationPolicy(chat, max_tokens=8, max_context=1024)
    (group,) = run_tasks(build_rollout_env(spec), policy, [training_order(spec).task(0)])
    assert (group.episodes[0].stop, len(group.episodes[0].turn_tokens)) == ("max_context", 1)


HUGE = "a" * 10**6
HUGE_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": HUGE}}}


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ({}, {"description": HUGE}),
        ({}, {"parameters": {"properties": {HUGE: {"type": "string"}}}}),
        ({"content": HUGE}, {}),
        ({"tool_calls": [HUGE_CALL]}, {}),
    ],
    ids=range(4),
)
def test_no_part_of_an_agents_request_that_cannot_fit_is_tokenised(message, function, chat):
    refusals = []

    class Agent(gh.AgentEnv):
        def tasks(self, split):
            return [gh.Task("1", "?")]

        def solve(self):
            return "a"

        async def run(self, policy):
            ask = {"role": "user", "content": "?"}
            tools = [{"type": "function", "function": {"name": "f", **function}}]
            try:
                await policy.chat([ask, {"role": "assistant", **message}, ask], tools=tools)
            except gh.Endpoint.Error as error:
                refusals.append(error.code)

    spec = spec_of(Agent, rewards=["noise"])
    policy = DemonstrationPolicy(chat, max_tokens=8, max_context=1024)
    run_tasks(build_rollout_env(spec), policy, [training_order(spec).task(0)])
    assert refusals == ["context_length_exceeded"]


def test_a_huge_sft_line_is_refused_without_being_tokenised(chat):
    with pytest.raises(gh.UsageError, match=r"line 2: .*limit of 8,000,000"):
        read_conversations(write_conversations("a" * 9_000_000))
    with pytest.raises(gh.UsageError, match=r"line 2: .*max_context = 1024"):
        read_conversations(write_conversations("a" * 10**6)).branches(0, chat, 1024, None, ())


def test_an_sft_file_over_the_limit_is_held_in_a_fraction_of_its_size(monkeypatch):
    monkeypatch.setattr("grpohub_dataset.limits.BATCH_BYTES", 20_000)
    monkeypatch.setattr("grpohub_dataset.limits.RECORD_BATCH_BYTES", 5_000)
    path = write_conversations("What is the capital of Peru?", count=10_000)
    read_conversations(path)  # The readers are imported before memory is counted.
    tracemalloc.start()
    try:
        conversations = read_conversations(path)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(conversations) == 10_000
    assert held < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("reward", "message"),
    [(1e308, "at most 1,000,000,000"), (-1e10, "at most"), (10**400, "not a finite number")],
    ids=range(3),
)
def test_a_huge_step_reward_leaves_the_episode_unscored_and_says_why(reward, message):
    episode = gh.play(echo(step_reward=reward), gh.Task("1", "?"), ["a"] * 3)
    assert episode.reward is None
    assert message in episode.error


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[ {} ]]", "a = {{ b = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", '"a"', " 'a' "])
def test_a_very_long_key_is_refused_before_the_file_is_parsed(form, part, monkeypatch):
    monkeypatch.setattr(tomllib, "loads", lambda text: pytest.fail("it was parsed"))
    Path("long.toml").write_text("seed = 1 # it's\n" + form.format(".".join([part] * 5000)))
    with pytest.raises(gh.UsageError, match="more than 16 levels"):
        read_file(Path("long.toml"))


def test_dots_in_text_and_comments_are_no_key():
    dots = ".".join("a" * 40)
    text = f'# ,{dots}\na = "\\",{dots}"\nb = """\n{dots}"""\n' + f"c = '''\n{dots}'''"
    Path("dots.toml").write_text(text)
    assert read_file(Path("dots.toml")) == tomllib.loads(text)
    assert read_flags([f"chat.system={dots}"])[0] == {"chat.system": dots}


@pytest.mark.parametrize("number", ["9" * 2000, "9" * 5000, "0x" + "f" * 5000], ids=range(3))
def test_a_very_long_number_is_refused(number):
    Path("long.toml").write_text(f"steps = {number}")
    with pytest.raises(gh.UsageError, match="over 1,000 digits"):
        read_file(Path("long.toml"))
