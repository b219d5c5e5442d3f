"""Making a new run's folder, or bringing a resumed run's folder to where the run goes on."""

import logging
import tomllib
from typing import Any

from grpohub.config.run_config import RunConfig
from grpohub.rollout.environments import provenance
from grpohub.runs.folder import RunFolder
from grpohub.runs.resume.comparing import Changes
from grpohub.runs.resume.unsaved import needed_objects, unsaved_keys
from grpohub.training.checkpointer import Checkpointer

log = logging.getLogger(__name__)


def describe_run(command: str, config: RunConfig) -> dict[str, Any]:
    """What `run.json` says of a new run, besides its hardware."""
    origins = {spec.label: provenance(spec) for spec in config.envs}
    return {
        "command": command,
        **({"envs": origins} if config.is_mix else {"environment": origins[config.label]}),
        "unsaved": unsaved_keys(tomllib.loads(config.to_toml()), config.request.values),
        "objects": needed_objects(config),
    }


def rewind(
    folder: RunFolder, checkpointer: Checkpointer, config: RunConfig, changes: Changes
) -> None:
    """Bring the folder to where the run goes on, with the settings that it now has."""
    checkpointer.state.training.changes = len(changes.lines)
    done = checkpointer.state.step
    if place := folder.set_aside(checkpointer.next_step, done):
        log.warning(
            "The damaged checkpoints, and the metrics and episodes after step %d, are kept in %s.",
            done,
            place,
        )
    # The changes come first, because they hold the values that the new settings replace.
    folder.set_changes(changes.lines)
    folder.set_config(config.to_toml())
    folder.rewind(checkpointer.next_step, done)
    if checkpointer.next_step > config.settings.steps:
        # The run was killed at its very end, perhaps before it could remove old checkpoints.
        checkpointer.prune()
