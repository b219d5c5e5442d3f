import tomllib
from dataclasses import replace
from pathlib import Path

import pydantic
import pytest

import grpohub as gh
from configs import spec_of
from countup import Countup
from grpohub.app.arguments import command_request
from grpohub.config import resolve as resolving
from grpohub.config.request import EnvArgument
from grpohub.config.saving import to_toml
from grpohub.config.schema import Settings, Table

FILE = "steps = 7\n[sampling]\nmax_tokens = 5\n[chat]\nsystem = '''\nÉtre\nbref'''\n"


def resolve(*flags, env="reverse-text", file=None, rewards=(), **named):
    if file is not None:
        Path("file.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
    config = None if file is None else "file.toml"
    request = command_request((), config, rewards, flags, **named)
    envs = [] if env is None else [EnvArgument(env)]
    return resolving.resolve(replace(request, envs=envs)).settings


def test_later_layers_win():
    assert resolve(env=Countup).steps == 100
    assert resolve().sampling.max_tokens == 12
    assert resolve(file=FILE).sampling.max_tokens == 5
    settings = resolve("sampling.max_tokens=3", file=FILE, steps=2)
    assert (settings.sampling.max_tokens, settings.steps, settings.batch.prompts) == (3, 2, 6)


def test_an_environments_learning_rate_holds_for_lora_only():
    assert resolve("lora.rank=0").optimizer.lr == 3e-6
    assert resolve("lora.rank=0", "optimizer.lr=1e-5").optimizer.lr == 1e-5
    with pytest.raises(gh.UsageError, match="for LoRA"):
        resolve("lora.rank=0", file=to_toml(resolve()))


@pytest.mark.parametrize(
    "text", ["42", "true", "False", "007", "1 # one", "a=b, c", "2024-01-01", "[x]", ""]
)
def test_a_flag_for_a_text_setting_stays_as_typed(text):
    settings = resolve(f"chat.system={text}", f"rewards.similarity.tag={text}")
    assert settings.chat.system == settings.rewards["similarity"].options["tag"] == text


def test_flags_are_read_as_toml():
    settings = resolve(
        'lora.targets=["a", "b"]', "chat.template_kwargs.think=False", "env.tags=True"
    )
    assert (settings.lora.targets, settings.chat.template_kwargs) == (["a", "b"], {"think": False})
    assert settings.env["tags"] is True


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbf" + FILE.encode(), FILE.replace("\n", "\r\n")])
def test_a_file_saved_on_windows_reads_the_same(saved):
    assert resolve(file=saved) == resolve(file=FILE)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (FILE.encode("utf-16"), "not UTF-8"),
        ("steps = 1\nseed: 2", "not valid TOML.*line 2"),
        ("a = " + "[" * 5000 + "]" * 5000, "more than 16 levels"),
        ("a" + ".a" * 40 + " = 1", "more than 16 levels"),
        ("#" * 1_000_001, "over 1,000,000 bytes"),
        ("[optimiser]\nlr = 1", "did you mean 'optimizer'"),
        ("rewards = 3", "setting 'rewards'"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_the_cause(file, message):
    with pytest.raises(gh.UsageError, match=message):
        resolve(file=file)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("batch.promts=2", "did you mean 'batch.prompts'"),
        ("lr=1", "did you mean 'optimizer.lr'"),
        ("env.units=word", "did you mean 'env.unit'"),
        ("env.unit=line", "'word', 'letter' or 'char', but got 'line'"),
        ("batch.prompts=0", "'batch.prompts'.*greater than 0"),
        ("optimizer.lr=nan", "finite"),
        ("rewards.similarity.tags=x", "did you mean 'rewards.similarity.tag'"),
        ("rewards.similarty.weight=2", "did you mean 'similarity'"),
        ("batch", "KEY=VALUE"),
        ("batch..prompts=1", "not a setting"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flag, message):
    with pytest.raises(gh.UsageError, match=message):
        resolve(flag)


def test_reward_flags_replace_the_environments_and_keep_its_options():
    rewards = resolve("env.tags=true", rewards=["exact-match=2"]).rewards
    assert list(rewards) == ["exact-match"]
    assert (rewards["exact-match"].weight, rewards["exact-match"].options["tag"]) == (2, "answer")


def test_one_reward_serves_under_two_labels():
    rewards = resolve("rewards.loose.name=similarity", "rewards.loose.ignore_case=true").rewards
    assert [rewards[label].options["ignore_case"] for label in ("similarity", "loose")] == [
        False,
        True,
    ]


def test_saved_settings_resolve_to_themselves():
    settings = resolve("env.unit=char", "lora.rank=0", "eval.draws=2", rewards=["format=0.5"])
    assert resolve(env=None, file=to_toml(settings)) == settings


def test_secrets_are_not_saved():
    class Private(Countup):
        class Config(gh.EnvConfig):
            login: pydantic.SecretStr
            api_key: str
            url: str
            headers: dict[str, str]
            stop_token: str = "kept"

    flags = [
        "login=hush",
        "api_key=hush",
        "url=http://me:hush@localhost",
        "headers.Authorization=hush",
    ]
    text = to_toml(resolve(*(f"env.{flag}" for flag in flags), env=Private))
    assert "hush" not in text
    assert tomllib.loads(text)["env"] == {"headers": {}, "stop_token": "kept"}
    assert "env.api_key" in text.splitlines()[1]


def test_the_docs_list_every_setting():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    for name, field in Settings.model_fields.items():
        table = field.default if isinstance(field.default, Table) else None
        for key in [f"{name}.{inner}" for inner in type(table).model_fields] if table else [name]:
            assert f"`{key}" in page


@pytest.mark.parametrize(
    ("key", "value", "saved"),
    [
        ("openai_key", "hush", False),
        ("judge_token", "hush", False),
        ("url", "https://hush@localhost/x", False),
        ("url", "https://localhost/x?api_key=hush", False),
        ("answer_key", "gold", True),
        ("url", "https://localhost/@me?page=2", True),
    ],
)
def test_what_counts_as_a_secret(key, value, saved):
    assert (value in to_toml(resolve(f"chat.template_kwargs.{key}={value}"))) == saved


def test_a_replacing_reward_brings_nothing_of_the_environments_along():
    Path("mine.py").write_text(
        "import math, re\n"
        "def similarity(episode, cap: float = math.inf, find=re.compile('a')): ...\n"
    )
    settings = resolve(rewards=["mine.py:similarity"])
    assert resolve(env=None, file=to_toml(settings)) == settings
    tuned = type("Tuned", (Countup,), {"defaults": {"rewards.terse.timeout": 60}})
    assert list(resolve(env=tuned, rewards=["env"]).rewards) == ["env"]


def test_a_function_as_the_key_of_an_environments_rewards_is_refused():
    class Keyed(Countup):
        rewards = {len: 1.0}

    with pytest.raises(gh.UsageError, match="rewards are labels, not"):
        spec_of(Keyed)
