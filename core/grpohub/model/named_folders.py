"""The names of a run's weights in the settings that take only a model's folder or its hub name."""

from typing import Any

from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.errors import UsageError, within
from grpohub.model.sources import find_start, from_step
from grpohub.registry.scope import Scope
from grpohub.runs.checkpoints import name_of
from grpohub.runs.names import check_no_tag, find_step
from grpohub.runs.tinker_checkpoint import TinkerSource


def with_folders(config: RunConfig) -> RunConfig:
    """The settings with a checkpoint's folder where a local judge or `chat.template` names a run.

    A run saves them so, and they then stay the same weights however that run goes on.
    """
    return config.updated_per_env(lambda spec: _folders(spec, config.scope))


def _folders(spec: EnvSpec, scope: Scope) -> dict[str, Any]:
    values: dict[str, Any] = {"rewards": dict(spec.settings.rewards)}
    for label, table in spec.settings.rewards.items():
        name = table.options.get("model")
        local_model = getattr(spec.rewards[label], "local_model", None)
        if isinstance(name, str) and name and local_model and local_model(table.options):
            with within(f"setting '{spec.prefix}rewards.{label}.model'"):
                values["rewards"][label] = table.model_copy(update={"model": _judge(name, scope)})
    if template := spec.settings.chat.template:
        with within("setting 'chat.template'"):
            if (found := find_step(template)) is not None:
                values["chat.template"] = str(found.checkpoint or find_start(found.run, scope)[1])
    return values


def _judge(name: str, scope: Scope) -> str:
    if (found := find_step(name)) is None:
        check_no_tag(name)
        return name
    source = from_step(found, scope)
    if source.factory or source.quantization != "none" or isinstance(source, TinkerSource):
        raise UsageError(
            "a judge is loaded by transformers alone, which cannot build a model of a plugin, of "
            f"QLoRA or of Tinker. Give the folder from: grpohub export {name_of(*found)} --out DIR"
        )
    return str(source.adapter or source.base)
