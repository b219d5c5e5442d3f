"""The opponent of `grpohub eval`: the model that the evaluated one was trained from."""

import logging
import shlex
from dataclasses import replace
from typing import NamedTuple

from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError, within
from grpohub.evaluation.models import Model, check_model
from grpohub.model.sources import find_start
from grpohub.runs.migrations import read_settings
from grpohub.runs.names import run_of
from grpohub.runs.tinker_checkpoint import TinkerSource
from grpohub.runs.trained_chat import as_trained

log = logging.getLogger(__name__)


class StartingModel(NamedTuple):
    model: Model
    config: RunConfig
    """The evaluation's settings, with the chat settings that the model had in its run."""


def find_opponent(config: RunConfig, model: Model | None) -> StartingModel | None:
    """The starting model of the run that `model` is from, if it has one and a reward needs it."""
    labels = [label for spec in config.envs for label in spec.relative_rewards]
    if not labels:
        return None
    try:
        return _starting_model(config, model)
    except UsageError as error:
        log.warning(
            "%s counts as a tie, 0.5, and has no win rate. That needs a run's starting model, but "
            "%s To name both models: grpohub compare ENV --model A --model B",
            " and ".join(dict.fromkeys(labels)),
            error,
        )
        return None


def _starting_model(config: RunConfig, model: Model | None) -> StartingModel:
    if model is None:
        raise UsageError("`solve` has none.")
    run = None if model.source is None else run_of(model.name)
    if model.source is None or run is None:
        raise UsageError(f"{model.name} is not a run or one of its checkpoints.")
    if isinstance(model.source, TinkerSource) and config.settings.backend != "tinker":
        path = shlex.quote(str(run / "config.toml"))
        raise UsageError(f"that of {run} is on its Tinker server, which needs --config {path}.")
    with within(f"that of {run} cannot be loaded"):
        saved = read_settings(run / "config.toml")
        source, name = find_start(run, config.scope)
        start = Model(name, replace(source, quantization=model.source.quantization))
        check_model(start)
    config = as_trained(config, model.name)
    # A checkpoint's tokenizer has the run's template, which the starting model's lacks.
    template = config.settings.chat.template or saved.get("chat", {}).get("template")
    return StartingModel(start, config.updated({"chat.template": template}))
