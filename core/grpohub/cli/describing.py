"""`grpohub info`."""

import inspect
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from grpohub.api.env import Env, EnvConfig
from grpohub.api.parts import mark_of
from grpohub.api.validation import options_model
from grpohub.cli import terminal
from grpohub.cli.results import transcript
from grpohub.config.request import RunRequest
from grpohub.config.resolve import resolve_one
from grpohub.config.run_config import EnvSpec
from grpohub.errors import UsageError, did_you_mean
from grpohub.registry.files import split_reference
from grpohub.registry.hookspecs import NOUNS
from grpohub.registry.parts import ADVANTAGE_INPUTS
from grpohub.registry.registry import registry
from grpohub.registry.scope import KIND_OF_MARK, Scope
from grpohub.rollout.environments import build_rollout_env, closing, provenance
from grpohub.rollout.episode import reset_only
from grpohub.rollout.tasks import BadTasks, Split
from grpohub.types.task import Task
from grpohub.types.tool_descriptions import ToolSchemas, signature
from grpohub.types.trajectory import SeededTask


def other_kinds(name: str) -> list[str]:
    """The kinds of part that have this name, unless it is an environment's."""
    if split_reference(name):
        kind = KIND_OF_MARK.get(mark_of(Scope().look_up("envs", name)) or "")
        return [kind] if kind else []
    kinds = [kind for kind in NOUNS if registry().claims(kind, name)]
    if not kinds:
        hint = did_you_mean(name, (entry.name for entry in registry().entries))
        raise UsageError(
            f"unknown name {name!r}{hint} See: grpohub list{registry().failure_note()}"
        )
    return [] if "envs" in kinds else kinds


def show_parts(name: str, kinds: list[str]) -> None:
    for kind in kinds:
        part = Scope().find(kind, name)
        _heading(f"{name} ({NOUNS[kind]})", part)
        supplied = ADVANTAGE_INPUTS if kind == "advantages" else ()
        terminal.section("Options", _options(options_model(part, supplied), {}))


def show_env(name: str, request: RunRequest) -> None:
    try:
        (spec,) = resolve_one(request).envs
    except UsageError:
        if not _show_unconfigured_env(name, request):
            raise
        return
    with closing(spec):
        _show_env(spec, request.flag_texts)


def _show_unconfigured_env(name: str, request: RunRequest) -> bool:
    """Describe an environment that only lacks a required option. Return whether it is one."""
    cls = Scope().env(name)
    values = request.values.get("env", {})
    if not (inspect.isclass(cls.Config) and issubclass(cls.Config, EnvConfig)):
        return False
    missing = _missing_options(cls.Config, values)
    if missing:
        _heading(f"{name} (environment)", cls)
        terminal.section("Options (--set env.NAME=VALUE)", _options(cls.Config, values))
        terminal.section("Rewards", ((label,) for label in cls.rewards))
        flags = "".join(f" --set env.{option}={option.upper()}" for option in missing)
        terminal.say(f"To see a task: grpohub info {shlex.quote(name)}{flags}")
    return bool(missing)


def _missing_options(model: type[EnvConfig], values: Mapping[str, Any]) -> list[str]:
    """The required options that were not given, if nothing else is wrong with the values."""
    try:
        model.model_validate(values)
    except pydantic.ValidationError as error:
        if all(problem["type"] == "missing" for problem in error.errors()):
            return [".".join(map(str, problem["loc"])) for problem in error.errors()]
    return []


def _show_env(spec: EnvSpec, flag_texts: Mapping[str, str]) -> None:
    env = spec.env
    settings = spec.settings
    command, tasks = _usable_tasks(env)
    _heading(f"{spec.label} (environment)", type(env))
    terminal.section("Options (--set env.NAME=VALUE)", _options(type(env.config), settings.env))
    rewards = (
        (label, f"weight {table.weight:g}", _doc(spec.rewards[label]).partition("\n")[0])
        for label, table in settings.rewards.items()
    )
    terminal.section("Rewards", rewards)
    task = tasks[0]
    terminal.section("Tools", tool_rows(_tools_sent(spec, task)))
    terminal.section("Provenance", provenance(spec).items())
    defaults = {"rollout.max_turns": settings.rollout.max_turns, **env.defaults}
    terminal.section("Default settings", ((key, repr(value)) for key, value in defaults.items()))
    prompt = (
        [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    )
    answer = [] if task.answer is None else [("answer", task.answer)]
    verb = "train" if command == "train" else "evaluate"
    terminal.section(
        f"Task {task.id!r}, one of {len(tasks):,} to {verb} on", transcript(prompt) + answer
    )
    flags = "".join(f" --set {shlex.quote(f'{k}={v}')}" for k, v in flag_texts.items())
    terminal.say(f"To {verb}: grpohub {command} {shlex.quote(settings.environment)}{flags}")


def _usable_tasks(env: Env) -> tuple[str, Split]:
    """The training tasks, or the held-out ones if the options allow only evaluation."""
    try:
        return "train", Split(env, "train")
    except BadTasks:
        raise
    except UsageError as error:
        try:
            tasks = Split(env, "eval")
        except UsageError:
            raise error from None
        terminal.say_to_stderr(f"It cannot be trained on: {error}")
        return "eval", tasks


def _tools_sent(spec: EnvSpec, task: Task) -> ToolSchemas:
    """The tools that the model gets for this task, which an episode's `reset` may decide."""
    if "tool_schemas" not in dir(spec.env):
        return []
    config = build_rollout_env(spec, scored=False).config
    rollout = reset_only(config, SeededTask(task, (spec.settings.seed, spec.label, "info")))
    if rollout.stop is not None:
        terminal.say_to_stderr("The tools are not shown, because no episode could start.")
    return rollout.tools


def tool_rows(tools: ToolSchemas) -> Iterator[tuple[str, str]]:
    return ((signature(tool["function"]), tool["function"]["description"]) for tool in tools)


def _heading(title: str, part: Any) -> None:
    terminal.say(title, "bold")
    terminal.say(_doc(part) + "\n")


def _doc(part: Any) -> str:
    return inspect.cleandoc(part.__doc__ or "")


def _options(
    model: type[pydantic.BaseModel], values: Mapping[str, Any]
) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        name = field.alias or name
        known = name in values or not field.is_required()
        value = repr(values.get(name, field.default)) if known else "required"
        yield name, value, " ".join((field.description or "").split())
