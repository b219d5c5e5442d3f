"""The chat settings that a run or an export brings along when it is named as a model."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from grpohub.api.validation import validate
from grpohub.chat.template_preamble import CHAT_SETTINGS_FILE
from grpohub.config import schema
from grpohub.config.dicts import SettingsDict, nest
from grpohub.config.mix import without_env_prefix
from grpohub.config.parsing import read_file
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.errors import within
from grpohub.registry.files import label_of
from grpohub.runs import checkpoints
from grpohub.runs.changes import read_changes, settings_before, unsaved_settings
from grpohub.runs.names import split_name
from grpohub.runs.reading import read_record

log = logging.getLogger(__name__)


class TrainedEnv(pydantic.BaseModel):
    """An environment's own `chat.system` and `sampling.stop`."""

    name: str
    system: str | None = None
    stop: list[schema.StopString] = []
    is_trained: bool = True
    """False for an environment of a mix that was only evaluated."""


class TrainedChat(pydantic.BaseModel):
    """What decided a model's prompts, and where its replies ended."""

    envs: dict[str, TrainedEnv]
    template_kwargs: dict[str, Any] = {}
    renderer: str | None = None
    template: str | None = None
    """Only for a model plugin and for step 0. Others save it with their tokenizer."""
    max_pixels: pydantic.PositiveInt | None = None

    @property
    def system(self) -> str | None:
        """The system prompt of all training, if there was just one."""
        systems = {env.system for env in self.envs.values() if env.is_trained}
        return systems.pop() if len(systems) == 1 else None

    @property
    def stop(self) -> list[str]:
        """The stop strings of all training."""
        lists = [env.stop for env in self.envs.values() if env.is_trained]
        candidates = dict.fromkeys(text for texts in lists for text in texts)
        return [text for text in candidates if all(text in texts for texts in lists)]


def read_trained_chat(model: str | Path) -> TrainedChat | None:
    """`model` is a name that `find_source` gave. None if it is no run's step or export."""
    folder = Path(model)
    if not folder.is_absolute():
        return None
    if (folder / CHAT_SETTINGS_FILE).is_file():
        return read_record(TrainedChat, folder / CHAT_SETTINGS_FILE)
    start = split_name(folder)
    config = (start[0] if start else folder.parent.parent) / "config.toml"
    if not ((start or (folder / checkpoints.STATE).is_file()) and config.is_file()):
        return None
    _warn_of_unsaved(config.parent)
    later_changes = read_changes(config.parent)
    if start:
        later_changes = [change for change in later_changes if change.scored_from]
        has_own_template = False
    else:
        state = checkpoints.read_state(folder)
        later_changes = later_changes[state.training.changes :]
        has_own_template = state.plugin_seed is None
    values = settings_before(read_file(config), later_changes)
    saved = nest({key: value for key, value in values.items() if value is not None})
    tables = saved.get("envs") or {"": {**saved, "name": saved.get("environment", "")}}
    with within(str(config)):
        chat = validate(schema.Chat, saved.get("chat", {}), "chat")
        vision = validate(schema.Vision, saved.get("vision", {}), "vision")
        envs = {label: _trained_env(table) for label, table in tables.items()}
    return TrainedChat(
        envs={label or env.name: env for label, env in envs.items()},
        template_kwargs=chat.template_kwargs,
        renderer=chat.renderer,
        template=None if has_own_template else chat.template,
        max_pixels=vision.max_pixels,
    )


def as_trained(run_config: RunConfig, model: str) -> RunConfig:
    """The settings with the model's chat settings, except where the user gave others."""
    return _with_chat(run_config, read_trained_chat(model))


def with_shared_prompts(run_config: RunConfig, models: Sequence[str]) -> RunConfig:
    """If only one of the models brings chat settings, the others get its prompts too.

    A comparison of a run with its base model then shows what the weights have learned.
    """
    brought = list(filter(None, map(read_trained_chat, models)))
    if len(brought) != 1:
        return run_config
    # A template or a renderer belongs to one family of models.
    chat = run_config.settings.chat
    own_format = {"template": chat.template, "renderer": chat.renderer}
    return _with_chat(run_config, brought[0].model_copy(update=own_format))


def _warn_of_unsaved(run: Path) -> None:
    """A system prompt that holds a secret is not in the run's folder."""
    if not (run / "run.json").is_file():
        return
    for key in unsaved_settings(run):
        if without_env_prefix(key).startswith("chat."):
            log.warning(
                "%s did not save its %s, so the model has its prompts only if you give that again.",
                run,
                key,
            )


def _trained_env(table: SettingsDict) -> TrainedEnv:
    values = {
        # An export may be published, and the path of an environment's file is private.
        "name": label_of(str(table.get("name"))),
        "system": table.get("chat", {}).get("system"),
        "stop": table.get("sampling", {}).get("stop", []),
        "is_trained": bool(table.get("weight", 1)),
    }
    return validate(TrainedEnv, values, "")


def _with_chat(run_config: RunConfig, trained: TrainedChat | None) -> RunConfig:
    if trained is None:
        return run_config
    return run_config.updated_per_env(lambda spec: _chat_settings(spec, trained))


def _chat_settings(spec: EnvSpec, trained: TrainedChat) -> SettingsDict:
    settings = spec.settings
    given_chat = spec.explicit.get("chat", {})
    env = _trained_env_for(spec, trained)
    chat: SettingsDict = {"system": env.system, "template": trained.template}
    if "template" not in given_chat:
        # A renderer would take the place of a template that the user gave.
        chat["renderer"] = trained.renderer
    chat = {key: value for key, value in chat.items() if key not in given_chat}
    given_variables = given_chat.get("template_kwargs", {})
    variables = settings.chat.template_kwargs | trained.template_kwargs | given_variables
    chat["template_kwargs"] = variables
    stop = settings.sampling.stop if "stop" in spec.explicit.get("sampling", {}) else env.stop
    max_pixels = _max_pixels(spec, trained)

    changed = [f"chat.{key}" for key in chat if chat[key] != getattr(settings.chat, key)]
    if stop != settings.sampling.stop:
        changed.append("sampling.stop")
    if max_pixels != settings.vision.max_pixels:
        changed.append("vision.max_pixels")
    if changed:
        log.info("%s: using the %s of the model's training.", spec.label, ", ".join(changed))
    return {
        "chat": settings.chat.model_copy(update=chat),
        "sampling.stop": stop,
        "vision.max_pixels": max_pixels,
    }


def _max_pixels(spec: EnvSpec, trained: TrainedChat) -> int | None:
    """An environment's default holds only if the model is new to it and brings no limit."""
    own = spec.settings.vision.max_pixels
    if "max_pixels" in spec.explicit.get("vision", {}):
        return own
    names = {env.name for env in trained.envs.values()}
    is_known = label_of(spec.settings.environment) in names
    return trained.max_pixels if is_known else trained.max_pixels or own


def _trained_env_for(spec: EnvSpec, trained: TrainedChat) -> TrainedEnv:
    """An environment that is new to the model keeps its stop strings and its own system prompt."""
    settings = spec.settings
    name = label_of(settings.environment)
    same = {label: env for label, env in trained.envs.items() if env.name == name}
    if same:
        return same.get(spec.label) or next(iter(same.values()))
    system = settings.chat.system or trained.system
    return TrainedEnv(name=name, system=system, stop=settings.sampling.stop)
