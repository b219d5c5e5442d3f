"""The arguments of the Python functions, as the environments and settings that they ask for."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from grpohub.api.env import Env
from grpohub.errors import UsageError

if TYPE_CHECKING:
    from grpohub.config.layers import Given
    from grpohub.config.mix import Asked

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def with_trl_hints(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Answer a keyword argument of TRL's with what takes its place."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
        from grpohub.config.trl_names import SETTINGS, trl_hint

        names = [name for name in keywords if name not in known and trl_hint(name)]
        sentences = [f"unknown argument {name!r}{trl_hint(name)}" for name in names]
        if settings := [SETTINGS[name] for name in names if name in SETTINGS]:
            sentences.append(f"Pass a setting as settings={{{settings[0]!r}: VALUE}}.")
        if sentences:
            raise UsageError("\n".join(sentences))
        return function(*arguments, **keywords)

    return checked


def with_rows(env: Any, settings: Mapping[str, Any] | None) -> tuple[Any, Mapping[str, Any]]:
    """The environment and the settings. Rows in an environment's place are those of `dataset`."""
    if not isinstance(settings, Mapping | None):
        raise UsageError(_not_settings("settings", settings))
    settings = settings or {}
    if not _is_rows(env):
        return env, settings
    if "env.rows" in settings:
        raise UsageError("give the rows as the first argument or as env.rows, not as both.")
    return "dataset", {**settings, "env.rows": env}


def _is_rows(env: Any) -> bool:
    """Whether this is a table, a list of dicts, or a dict of splits or columns, and so no mix."""
    if isinstance(env, Mapping):
        return any(isinstance(value, list | tuple) or _is_rows(value) for value in env.values())
    if isinstance(env, list | tuple):
        return any(isinstance(item, Mapping) for item in env[:1])
    is_table = any(hasattr(type(env), name) for name in ("columns", "column_names"))
    return is_table and not isinstance(env, Env)


def as_asked(env: Any) -> Asked:
    sources: Any = [] if env is None else env if isinstance(env, list | tuple | Mapping) else [env]
    for source in sources:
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
    return list(env.items()) if isinstance(env, Mapping) else [(s, None) for s in sources]


def as_given(
    config: str | Path | None,
    rewards: Any,
    settings: Mapping[str, Any] | None,
    model: Any,
    **flags: float | None,
) -> Given:
    from grpohub.config.plan import gather
    from grpohub.model.given_models import name_model

    if not isinstance(config, str | os.PathLike | None):
        raise UsageError(_not_settings("config", config))
    name = None if model is None else name_model(model)
    return gather(config, rewards, settings or {}, {}, model=name, **flags)


def _not_settings(argument: str, value: Any) -> str:
    return (
        f"`{argument}` cannot be a {type(value).__name__}. `config` is the path of a TOML file, "
        "and `settings` a dict such as {'optimizer.lr': 1e-5}. docs/from-trl.md has the settings "
        "for TRL's GRPOConfig."
    )
