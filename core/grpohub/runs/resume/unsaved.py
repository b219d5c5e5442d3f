"""Secrets and Python objects, which a run folder does not keep and a resume must get again."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from grpohub.config.dicts import SettingsDict, flatten
from grpohub.config.mix import values_by_env, without_env_prefix
from grpohub.config.request import RunRequest, describe_object_keys, object_keys
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError
from grpohub.runs.changes import unsaved_settings
from grpohub.runs.reading import read_about
from grpohub.runs.resume.changeable import is_safe
from grpohub.secrets.redaction import is_secret


def unsaved_keys(saved: SettingsDict, given: SettingsDict) -> list[str]:
    """The keys of secrets, objects and None, which a resume would silently reset to defaults."""
    kept = {"environment", *map(without_env_prefix, flatten(saved))}
    # The options of an advantage or a loss that is not in use are left out too, and not missed.
    unused = tuple(
        f"{kind}.{name}."
        for kind in ("advantages", "losses")
        for name in given.get(kind, {}).keys() - saved.get(kind, {}).keys()
    )
    lost = {key for key in flatten(given) if without_env_prefix(key) not in kept}
    needed = {key for key in lost if not is_safe(key)} | secret_keys(given)
    return sorted(key for key in needed if not key.startswith(unused))


def secret_keys(settings: SettingsDict) -> set[str]:
    return {key for key, value in flatten(settings).items() if is_secret(key, value)}


def needed_objects(config: RunConfig) -> list[str]:
    """The settings of this run that only Python can give again."""
    classes = [spec.key for spec in config.envs if spec.is_object]
    return [*classes, *object_keys(config.as_saved)]


def resume_command(command: str, run: Path, objects: Sequence[str]) -> str:
    if not objects:
        return f"grpohub {command} --resume --out {shlex.quote(str(run))}"
    return (
        f"gh.{command}(..., out={str(run)!r}, resume=True) in Python, with the same objects for "
        + describe_object_keys(objects)
    )


def check_objects_given_again(request: RunRequest, saved: SettingsDict, run: Path) -> None:
    """`request` has the new settings on top of the saved ones."""
    about = read_about(run)
    is_missing = any(object_keys(values, request.objects) for values in values_by_env(request))
    classes = [key for key in about.objects if _names_env(key)]
    if is_missing or (classes and not request.envs):
        needed = [*classes, *object_keys(saved)]
        raise UsageError(
            f"{run} was made from Python objects, which a run folder does not keep. To resume it, "
            f"call {resume_command(about.command, run, needed)}."
        )


def _names_env(key: str) -> bool:
    return key == "environment" or (key.startswith("envs.") and key.count(".") == 1)


def check_settings_given_again(request: RunRequest, run: Path, from_step: int | None) -> None:
    """A reward that was dropped, or a tracker that was turned off, needs nothing."""
    labels = (label for values in values_by_env(request) for label in values.get("rewards", {}))
    in_use = tuple(f"rewards.{label}." for label in labels)
    trackers = request.values.get("trackers", {}).items()
    turned_off = tuple(f"trackers.{name}." for name, options in trackers if options is False)

    def is_needed(key: str) -> bool:
        key = without_env_prefix(key)
        return key.startswith(in_use) or not key.startswith(("rewards.", *turned_off))

    given = flatten(request.flags)
    unsaved = unsaved_settings(run, from_step)
    if missing := [key for key in unsaved if is_needed(key) and key not in given]:
        raise UsageError(
            f"{run} was started with {', '.join(missing)}, which a run folder does not keep; give "
            f"the same again to resume it, as with --set {missing[0]}=VALUE."
        )
