"""What the user asked for, before any default applies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from grpohub.api.env import Env
from grpohub.config.dicts import SettingsDict, flatten, merge
from grpohub.config.presets import preset
from grpohub.config.schema import ALL_WEIGHTS_LR
from grpohub.errors import UsageError
from grpohub.registry.files import label_of
from grpohub.registry.scope import is_object_name


class EnvArgument(NamedTuple):
    """An environment, or a label under `envs`, that a command or a function was given."""

    source: str | type[Env] | Env
    weight: float | str | None = None

    @property
    def label(self) -> str:
        if isinstance(self.source, str):
            return label_of(self.source)
        return getattr(self.source, "__name__", type(self.source).__name__)


@dataclass(frozen=True)
class RunRequest:
    """The environments and settings that the user requested. `resolve` makes it a `RunConfig`."""

    envs: Sequence[EnvArgument] = ()
    file: SettingsDict = field(default_factory=dict)
    """The settings of `--config`. For a resumed run, those that it saved."""
    flags: SettingsDict = field(default_factory=dict)
    """The settings of flags or of a function's arguments, which win over the file's."""
    flag_texts: Mapping[str, str] = field(default_factory=dict)
    """The text of each `--set` flag, by key."""
    objects: Mapping[str, Any] = field(default_factory=dict)
    """The Python objects that were given, by the names that stand for them in the settings."""

    @cached_property
    def values(self) -> SettingsDict:
        """Every setting that the user gave."""
        return merge(without_replaced_epochs(self.file, self.flags), self.flags)

    def check(self) -> None:
        """Refuse flags that the file would undermine, and a run's length that is given twice."""
        _check_learning_rate(self.file, self.flags)
        _check_preset(self.file, self.flags)
        for values in (self.file, self.flags):
            if values.get("steps") is not None and values.get("epochs") is not None:
                raise UsageError("give a run's length as `steps` or as `epochs`, not both.")


def without_replaced_epochs(earlier: SettingsDict, later: SettingsDict) -> SettingsDict:
    """The earlier settings without their `epochs`, which would otherwise win over later `steps`."""
    if "steps" not in later:
        return earlier
    return {key: value for key, value in earlier.items() if key != "epochs"}


def object_keys(values: SettingsDict, available: Mapping[str, Any] = {}) -> list[str]:
    """The keys of the settings that name a Python object, other than the available ones."""
    named = flatten(values).items()
    return [key for key, name in named if is_object_name(name) and name not in available]


def describe_object_keys(keys: Sequence[str]) -> str:
    return ", ".join(key.removesuffix(".name") for key in keys)


def _check_preset(file: SettingsDict, flags: SettingsDict) -> None:
    if not isinstance(name := flags.get("preset"), str):
        return
    in_file = flatten(file)
    in_flags = flatten(flags)
    overridden = [
        key
        for key, value in flatten(preset(name)).items()
        if in_file.get(key, value) != value and key not in in_flags
    ]
    if overridden:
        raise UsageError(
            f"the settings file overrides {', '.join(overridden)} of the preset {name!r}, so the "
            "run would not be what it is called. Remove them from the file, or --set them."
        )


def _check_learning_rate(file: SettingsDict, flags: SettingsDict) -> None:
    match file, flags:
        case _, {"optimizer": {"lr": _}}:
            pass
        case {"lora": {"rank": rank}, "optimizer": {"lr": lr}}, {"lora": {"rank": 0}} if rank:
            raise UsageError(
                f"the settings file has optimizer.lr = {lr} for LoRA, which may wreck a model that "
                f"trains all weights; choose one too, as --set optimizer.lr={ALL_WEIGHTS_LR}"
            )
