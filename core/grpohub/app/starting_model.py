"""Finding the model that a run starts from, or goes on with."""

from contextlib import ExitStack
from pathlib import Path

from grpohub.config.run_config import RunConfig
from grpohub.errors import within
from grpohub.model.given_models import (
    model_to_save,
    moved_with_run,
    name_on_resume,
    restore_base,
    saved_in_run,
)
from grpohub.model.sources import find_source, pin_to_start
from grpohub.runs.resume.resumption import Resumption
from grpohub.runs.trained_chat import as_trained
from grpohub.types.model_source import Source


def find_starting_model(
    config: RunConfig, out: Path | None, resumption: Resumption, stack: ExitStack
) -> tuple[RunConfig, Source]:
    """The settings with the model's lasting name and its chat settings, and its source."""
    name = config.settings.model
    saved_name = resumption.settings.get("model")
    checkpoint = resumption.checkpoint
    if out is not None and (model := model_to_save(config.request)):
        if saved_name:
            name = name_on_resume(model, saved_name, out)
        if checkpoint is None:
            name = stack.enter_context(saved_in_run(model, config.settings, out))
        else:
            restore_base(model, checkpoint, out)
    if checkpoint is None:
        if out is not None and saved_name:
            # The run starts over, perhaps in a folder that has moved. That is no change of model.
            name = moved_with_run(name, out)
            resumption.settings["model"] = moved_with_run(saved_name, out)
        source, name = find_source(config, name)
        # Another name is refused later, as a change of the setting.
        is_same_name = name == resumption.settings.get("model")
        if out is not None and resumption.from_step == 0 and is_same_name:
            with within(f"{out} cannot go back to the model that it started from"):
                source = pin_to_start(source, name, out)
    else:
        # A resumed run has its own weights, so the model that it began from may be gone.
        if name != saved_name:
            _, name = find_source(config, name)
        source, _ = find_source(config, str(checkpoint))
    if not resumption.settings:
        config = as_trained(config, name)
    return config.updated({"model": name}), source
