"""public.txt holds the public API, one line for each name, flag and setting.

After adding to the API, run this file with Python to write it anew. A line that goes is a break.
"""

import dataclasses
import inspect
import typing
from pathlib import Path

import pydantic
import typer.main

import grpohub as gh
from grpohub.api.validation import options_model
from grpohub.app.result import Result
from grpohub.cli.main import app
from grpohub.config.presets import PRESETS
from grpohub.config.schema import Settings
from grpohub.evaluation.metrics import Evaluation
from grpohub.registry.hookspecs import NOUNS
from grpohub.registry.parts import ADVANTAGE_INPUTS
from grpohub.registry.registry import registry
from grpohub.tools.check.findings import Finding, Verdict
from grpohub.tools.study.design import Design

RECORD = Path(__file__).with_name("public.txt")
RETURNED = [Evaluation, Finding, Result, Verdict]


def call(name, function):
    own = inspect.signature(function).parameters.values()
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in own])}"


def members(name, cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    if issubclass(cls, pydantic.BaseModel):
        return
    for key in sorted({*vars(cls), *inspect.get_annotations(cls), *fields}):
        if not key.startswith("_"):
            value = getattr(cls, key, None)
            yield call(f"{name}.{key}", value) if callable(value) else f"{name}.{key}"


def names():
    for name in gh.__all__:
        value = getattr(gh, name)
        written = inspect.isfunction(value) or (
            inspect.isclass(value) and "__init__" in vars(value)
        )
        yield call(f"gh.{name}", value) if written else f"gh.{name}"
        if inspect.isclass(value):
            yield from members(f"gh.{name}", value)
    for cls in RETURNED:
        yield from members(cls.__name__, cls)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"grpohub {name} {flag}" for p in command.params for flag in p.opts)


def within(annotation):
    yield annotation
    for part in typing.get_args(annotation):
        yield from within(part)


def settings(prefix, model):
    for name, field in model.model_fields.items():
        key, types = f"{prefix}{field.alias or name}", list(within(field.annotation))
        yield key
        for own in types:
            if typing.get_origin(own) is typing.Literal:
                yield from (f"{key} = {choice!r}" for choice in typing.get_args(own))
            elif isinstance(own, type) and issubclass(own, pydantic.BaseModel):
                yield from settings(f"{key}.", own)


def parts():
    yield from (f"hook grpohub_{kind}" for kind in NOUNS)
    yield from (f"preset {name}" for name in PRESETS)
    for entry in (entry for entry in registry().entries if entry.distribution == "grpohub"):
        yield (label := f"{NOUNS[entry.kind]} {entry.name}")
        part = entry.load()("FrozenLake-v1") if entry.name == "gym:" else entry.load()
        supplied = ADVANTAGE_INPUTS if entry.kind == "advantages" else ()
        options = part.Config if entry.kind == "envs" else options_model(part, supplied)
        yield from settings(f"{label} ", options)


def surface():
    files = [*settings("setting ", Settings), *settings("study ", Design)]
    return sorted({*names(), *flags(), *files, *parts()})


def test_the_public_api_is_as_recorded():
    assert surface() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
