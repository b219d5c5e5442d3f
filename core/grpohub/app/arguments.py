"""Turning the arguments of a command or of a Python function into a `RunRequest`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpohub.api.env import Env
from grpohub.config.dicts import merge, nest
from grpohub.config.parsing import read_flags
from grpohub.config.request import EnvArgument, RunRequest
from grpohub.config.reward_arguments import reward_tables
from grpohub.config.rewards import choose_rewards
from grpohub.errors import UsageError
from grpohub.model.given_models import name_model
from grpohub.registry.reloading import load_anew
from grpohub.runs.migrations import read_settings


def command_request(
    envs: str | Sequence[str] | None = None,
    config: Path | None = None,
    rewards: Sequence[str] | None = None,
    sets: Sequence[str] | None = None,
    **flags: Any,
) -> RunRequest:
    """`envs` is one name, or a list of NAME or NAME=WEIGHT. `sets` look like KEY=VALUE."""
    if envs and isinstance(envs, str):
        arguments = [EnvArgument(envs)]
    else:
        arguments = [_parse_env(argument) for argument in envs or ()]
    settings, flag_texts = read_flags(sets or ())
    request = _request(arguments, config, rewards, settings, flags)
    return replace(request, flag_texts=flag_texts)


def python_request(
    env: Any = None,
    config: str | Path | None = None,
    rewards: Any = (),
    settings: Mapping[str, Any] | None = None,
    model: Any = None,
    **flags: Any,
) -> RunRequest:
    """The arguments are those of `gh.train`. Rows in the place of `env` are those of `dataset`."""
    if not isinstance(settings, Mapping | None):
        raise UsageError(_not_settings("settings", settings))
    if not isinstance(config, str | os.PathLike | None):
        raise UsageError(_not_settings("config", config))
    settings = dict(settings or {})
    if _is_rows(env):
        if "env.rows" in settings:
            raise UsageError("give the rows as the first argument or as env.rows, not as both.")
        settings["env.rows"] = env
        env = "dataset"
    envs = _env_arguments(env)
    model_objects: dict[str, Any] = {}
    if model is not None:
        flags["model"], model_objects = name_model(model)
    request = _request(envs, config, rewards, settings, flags)
    return replace(request, objects={**request.objects, **model_objects})


def _request(
    envs: Sequence[EnvArgument],
    config: str | Path | None,
    rewards: Any,
    settings: Mapping[str, Any],
    named_flags: Mapping[str, Any],
) -> RunRequest:
    """Later wins: the file, the chosen rewards, dotted settings, and flags such as `steps`."""
    # The data may have changed since an earlier call in this process read it.
    load_anew()
    file = {} if config is None else read_settings(Path(config))
    tables, functions = reward_tables(rewards)
    chosen = {}
    if tables:
        file = choose_rewards(file, tables)
        chosen = choose_rewards({}, tables)
    named = {key: value for key, value in named_flags.items() if value is not None}
    request = RunRequest(envs, file, merge(chosen, nest(settings), named), objects=functions)
    request.check()
    return request


def _parse_env(argument: str) -> EnvArgument:
    name, _, weight = argument.rpartition("=")
    # A colon after the last equals sign shows that the sign is part of a file's path.
    if name and ":" not in weight:
        return EnvArgument(name, weight)
    return EnvArgument(argument)


def _env_arguments(env: Any) -> list[EnvArgument]:
    if env is None:
        return []
    if isinstance(env, Mapping):
        arguments = [EnvArgument(source, weight) for source, weight in env.items()]
    elif isinstance(env, list | tuple):
        arguments = [EnvArgument(source) for source in env]
    else:
        arguments = [EnvArgument(env)]
    for source, _ in arguments:
        if isinstance(source, Env):
            raise UsageError(
                "each rollout builds its own environment, so an instance's state would be lost; "
                f"pass the class {type(source).__name__}, and its options as "
                "settings={'env.NAME': VALUE}."
            )
        if _is_rows(source):
            raise UsageError(
                "in a mix, rows are a setting: name the environment 'a', and pass "
                "settings={'envs.a.name': 'dataset', 'envs.a.env.rows': rows}."
            )
    return arguments


def _is_rows(env: Any) -> bool:
    """Whether this is a table, a list of dicts, or a dict of splits or columns, and so no mix."""
    if isinstance(env, Mapping):
        return any(isinstance(value, list | tuple) or _is_rows(value) for value in env.values())
    if isinstance(env, list | tuple):
        return any(isinstance(item, Mapping) for item in env[:1])
    is_table = any(hasattr(type(env), name) for name in ("columns", "column_names"))
    return is_table and not isinstance(env, Env)


def _not_settings(argument: str, value: Any) -> str:
    return (
        f"`{argument}` cannot be a {type(value).__name__}. `config` is the path of a TOML file, "
        "and `settings` a dict such as {'optimizer.lr': 1e-5}. docs/from-trl.md has the settings "
        "for TRL's GRPOConfig."
    )
