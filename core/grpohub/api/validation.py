"""Checking users' values against pydantic models and signatures, with errors by dotted key."""

import inspect
import re
import reprlib
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import pydantic

from grpohub.errors import UsageError, did_you_mean
from grpohub.secrets.redaction import is_secret, remember_secrets

Model = TypeVar("Model", bound=pydantic.BaseModel)
Hint = Callable[[str], str | None]
"""Gives the end of the error's sentence about an unknown key, or None for the usual one."""


def validate(
    model: type[Model],
    values: Mapping[str, Any],
    table: str,
    flag_texts: Mapping[str, str] = {},
    hint_for: Hint = lambda key: None,
) -> Model:
    """Build `model` from the values under `table`, or say which key is wrong.

    `flag_texts` holds what was typed after `--set KEY=`. Where the value read from it does not fit,
    the text itself is tried, so that `--set chat.system=42` gives a string.
    """
    remember_secrets(table, values)
    try:
        built = model.model_validate(values)
    except pydantic.ValidationError as error:
        problems = error.errors()
    else:
        # Only now are the defaults known, and which values have a secret type.
        remember_secrets(table, values_of(built))
        return built
    for problem in problems:
        path = _given_path(values, problem["loc"])
        if (key := _dotted(table, *path)) in flag_texts and problem["type"] != "extra_forbidden":
            others = {k: text for k, text in flag_texts.items() if k != key}
            return validate(
                model, _with_value(values, path, flag_texts[key]), table, others, hint_for
            )
    sentences = (_explain(model, table, problem, hint_for) for problem in problems[:5])
    raise UsageError(" ".join(dict.fromkeys(sentences)))


def options_model(
    part: Callable[..., Any], supplied: Collection[str] = (), finite: bool = False
) -> type[pydantic.BaseModel]:
    """A model of a part's options: a class's arguments, or a function's after the first.

    `supplied` names arguments that the trainer passes. `finite` refuses NaN and infinity.
    """
    parameters = list(inspect.signature(part).parameters.values())
    if not inspect.isclass(part):
        parameters = parameters[1:]
    scope = getattr(inspect.getmodule(part), "__dict__", {})
    fields: dict[str, Any] = {
        # An alias lets an option have a name that pydantic reserves, such as `schema`.
        f"option_{p.name}": _field(p, _annotation(p, scope))
        for p in parameters
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in supplied
    }
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    config = pydantic.ConfigDict(
        extra="allow" if open_ended else "forbid",
        arbitrary_types_allowed=True,
        allow_inf_nan=not finite,
    )
    return pydantic.create_model("Options", __config__=config, **fields)


def values_of(options: pydantic.BaseModel) -> dict[str, Any]:
    """A model's values as they are, under the names that users give them."""
    fields = type(options).model_fields
    aliases = {name: field.alias for name, field in fields.items() if field.alias}
    return {aliases.get(name, name): value for name, value in options}


def _field(parameter: inspect.Parameter, annotation: Any) -> Any:
    """A parameter as `create_model` takes a field: its type and its default."""
    aliased = typing.Annotated[annotation, pydantic.Field(alias=parameter.name)]
    is_required = parameter.default is parameter.empty
    return aliased, ... if is_required else parameter.default


def _annotation(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    """A parameter's type: its annotation, or else the type of its default."""
    if parameter.annotation is parameter.empty:
        kind = type(parameter.default)
        if kind is int:
            return int | float
        return kind if kind in (bool, str, float, re.Pattern, set, frozenset, tuple) else Any
    # Each annotation is resolved alone, so that one that fails does not cost the others.
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    try:
        return typing.get_type_hints(holder, scope, scope, include_extras=True)["value"]
    except NameError:  # The plugin imports the name for its type checker only.
        return Any


def _dotted(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def _given_path(values: Any, location: tuple[int | str, ...]) -> list[Any]:
    """The start of an error's location that names keys; pydantic appends a union's members."""
    path = []
    for key in location:
        if not isinstance(values, Mapping) or key not in values:
            break
        path.append(key)
        values = values[key]
    return path


def _with_value(values: Mapping[str, Any], path: list[str], value: Any) -> dict[str, Any]:
    inner = _with_value(values[path[0]], path[1:], value) if path[1:] else value
    return {**values, path[0]: inner}


def _keys(model: type[pydantic.BaseModel], table: str) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        key = _dotted(table, field.alias or name)
        keys.append(key)
        if inspect.isclass(field.annotation) and issubclass(field.annotation, pydantic.BaseModel):
            keys += _keys(field.annotation, key)
    return keys


def _explain(model: type[pydantic.BaseModel], table: str, problem: Any, hint_for: Hint) -> str:
    key = _dotted(table, *problem["loc"])
    if problem["type"] == "extra_forbidden":
        if special_hint := hint_for(key):
            return f"unknown setting {key!r}{special_hint}"
        keys = _keys(model, table)
        parent, _, leaf = key.rpartition(".")
        siblings = [k.rpartition(".")[2] for k in keys if k.rpartition(".")[0] == parent]
        elsewhere = [k for k in keys if k.rpartition(".")[2] == leaf]
        hint = did_you_mean(key, elsewhere or keys, cutoff=0 if elsewhere else 0.8)
        place = f"Keys of {parent!r}" if parent else "Top-level keys"
        return f"unknown setting {key!r}{hint} {place}: {', '.join(siblings) or 'none'}."
    if problem["type"] == "missing":
        return f"setting {key!r} is required; give it with --set {key}=VALUE."
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    reason = reason[0].lower() + reason[1:]
    if isinstance(problem["input"], Mapping) or is_secret(key, problem["input"]):
        return f"setting {key!r}: {reason}."
    return f"setting {key!r}: {reason}, but got {reprlib.repr(problem['input'])}."
