"""Making a new run's folder, or bringing a resumed run's folder to where the run goes on."""

import logging
from typing import Any

from grpohub.app.methods import BuiltMethod
from grpohub.app.opponents import has_win_rates
from grpohub.app.preparing import PreparedRun
from grpohub.backends.protocol import TrainingBackend
from grpohub.config.run_config import RunConfig
from grpohub.config.saving import to_toml
from grpohub.model.sources import starting_state
from grpohub.rollout.environments import provenance
from grpohub.runs import checkpoints
from grpohub.runs.branches import BRANCH, DAMAGED
from grpohub.runs.changes import read_changes
from grpohub.runs.folder import RunFolder
from grpohub.runs.inputs import StartInputs
from grpohub.runs.migrations import with_base_weights
from grpohub.runs.pinned_weights import record_of
from grpohub.runs.reading import read_metrics
from grpohub.runs.resume.comparing import Changes
from grpohub.runs.resume.resumption import Resumption
from grpohub.runs.resume.unsaved import needed_objects, resume_command, unsaved_keys
from grpohub.runs.retention import Retention
from grpohub.training.checkpointer import Checkpointer
from grpohub.training.weight_sync import WeightSync

log = logging.getLogger(__name__)


def describe_run(run: PreparedRun) -> dict[str, Any]:
    """What `run.json` says of a new run, besides its hardware."""
    config = run.config
    origins = {spec.label: provenance(spec) for spec in config.envs}
    return {
        "command": run.command,
        **({"envs": origins} if config.is_mix else {"environment": origins[config.label]}),
        "unsaved": unsaved_keys(config.as_saved, config.request.values),
        "objects": needed_objects(config),
    }


def start_checkpoints(
    run: PreparedRun,
    resumption: Resumption,
    folder: RunFolder,
    built: BuiltMethod,
    backend: TrainingBackend,
    weight_sync: WeightSync,
) -> Checkpointer:
    """Restore the checkpoint, or else record what the run begins with. The model must be loaded."""
    settings = run.config.settings
    teachers = run.builder.teacher_sources.items()
    records = {name: record_of(source, with_adapter=True) for name, source in teachers}
    inputs = run.inputs.model_copy(update={"teachers": records})
    checkpointer = Checkpointer(
        folder=folder,
        backend=backend,
        weight_sync=weight_sync,
        tasks=built.tasks,
        advantage_states=built.advantage_states,
        batch_size=settings.batch.prompts,
        settings=settings.checkpoint,
        retention=Retention.of(settings),
        state=starting_state(run.source, settings.lora),
        next_step=0 if settings.eval.every else 1,
        resume_command=resume_command(run.command, folder.path, needed_objects(run.config)),
    )
    if resumption.checkpoint and resumption.state:
        state = with_base_weights(resumption.state, run.source)
        checkpointer.restore(resumption.checkpoint, state, run.changes.new)
        if has_win_rates(run.config):
            checkpointer.resume_win_rates(run.opponent.step if run.opponent else None)
    # Nothing can refuse a resume any more, so its folder may change from here on.
    _go_back(folder, resumption, checkpointer)
    if resumption.state is None:
        weights = record_of(run.source, with_adapter=True)
        folder.set_inputs(StartInputs(inputs=inputs, base_weights=weights))
    checkpointer.state.inputs = inputs
    _rewind(folder, checkpointer, run.config, run.changes)
    if built.measurements and not resumption.checkpoint:
        folder.set_difficulty(row.model_dump() for row in built.measurements)
    return checkpointer


def _go_back(folder: RunFolder, resumption: Resumption, checkpointer: Checkpointer) -> None:
    """Set aside what the run did after the checkpoint, unless that was only left unsaved."""
    run = folder.path
    step = resumption.step
    has_checkpoints = any(checkpoints.step_of(path) > step for path in checkpoints.every(run))
    if resumption.from_step is None:
        if has_checkpoints:
            log.warning(
                "The damaged checkpoints, and the steps after step %d, are kept in %s.",
                step,
                folder.set_aside(DAMAGED, step),
            )
        return
    later_changes = [change for change in read_changes(run) if change.step > step]
    if has_checkpoints or later_changes or any(row["step"] > step for row in read_metrics(run)):
        place = folder.set_aside(BRANCH, step)
        folder.set_last_branch(step, place)
        log.warning("The run goes back to step %d. Its later steps are kept in %s.", step, place)
    if later_changes:
        # The settings come first, because only the changes can undo the later values.
        folder.set_config(to_toml(resumption.settings))
        folder.set_changes(read_changes(run, step))
    if keys := dict.fromkeys(key for change in later_changes for key in change.settings):
        log.warning("The changes that came after step %d are undone: %s.", step, ", ".join(keys))
    if checkpointer.best_step and checkpointer.settings.best and not checkpointer.best_checkpoint:
        log.warning(
            "The checkpoint of step %d, the best until then, has been removed. The run has no "
            "best checkpoint until an evaluation beats it.",
            checkpointer.best_step,
        )


def _rewind(
    folder: RunFolder, checkpointer: Checkpointer, config: RunConfig, changes: Changes
) -> None:
    """Bring the folder to where the run goes on, with the settings that it now has."""
    checkpointer.state.training.changes = len(changes.lines)
    done = checkpointer.state.step
    # The changes come first, because they hold the values that the new settings replace.
    folder.set_changes(changes.lines)
    folder.set_config(config.to_toml())
    folder.rewind(checkpointer.next_step, done)
    if checkpointer.next_step > config.settings.steps:
        # The run was killed at its very end, perhaps before it could remove old checkpoints.
        checkpointer.prune()
