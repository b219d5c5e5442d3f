"""Telling the user what it takes to resume a run that was made from Python objects."""

import shlex
import tomllib
from collections.abc import Sequence
from pathlib import Path

import pydantic

from grpohub.config.layers import Given, Layer
from grpohub.config.mix import Asked, Mix, values_by_env
from grpohub.config.objects import listed, object_keys
from grpohub.errors import UsageError
from grpohub.runs.reading import read_record


class _About(pydantic.BaseModel):
    command: str = "train"
    objects: list[str] = []


def needed_objects(mix: Mix, config: str) -> list[str]:
    """The settings of this run that only Python can give again."""
    classes = [plan for plan in mix.plans if plan.env_is_object]
    envs = [plan.table.rstrip(".") or "environment" for plan in classes]
    return [*envs, *object_keys(tomllib.loads(config))]


def resume_command(command: str, run: Path, objects: Sequence[str]) -> str:
    if not objects:
        return f"grpohub {command} --resume --out {shlex.quote(str(run))}"
    return (
        f"gh.{command}(..., out={str(run)!r}, resume=True) in Python, with the same objects for "
        + listed(objects)
    )


def check_objects_given_again(run: Path, asked: Asked, given: Given, saved: Layer) -> None:
    """`given` has the new settings on top of the saved ones."""
    missing = any(map(object_keys, values_by_env(given)))
    about = read_record(_About, run / "run.json")
    classes = [key for key in about.objects if key == "environment" or _is_mix_entry(key)]
    if missing or (classes and not asked):
        needed = [*classes, *object_keys(saved)]
        raise UsageError(
            f"{run} was made from Python objects, which a run folder does not keep. To resume it, "
            f"call {resume_command(about.command, run, needed)}."
        )


def _is_mix_entry(key: str) -> bool:
    return key.startswith("envs.") and key.count(".") == 1
