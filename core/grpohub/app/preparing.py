"""The part of a run's start that needs no model, so that a mistake shows within seconds."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from grpohub.app.grpo_builder import GrpoBuilder
from grpohub.app.inputs import read_inputs
from grpohub.app.opponents import resume_opponent
from grpohub.app.sft_builder import SftBuilder
from grpohub.app.starting_model import find_starting_model
from grpohub.app.tracking import Trackers
from grpohub.backends.build import has_local_weights, resolve_backend
from grpohub.config.derived import steps_for_epochs
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError
from grpohub.evaluation import best_metric
from grpohub.evaluation.metrics import from_json
from grpohub.evaluation.win_rates import Opponent
from grpohub.model.named_folders import with_folders
from grpohub.model.sources import lora_settings
from grpohub.rollout.environments import EnvTasks, load_tasks
from grpohub.rollout.worker_builder import WorkerBuilder
from grpohub.runs.inputs import Inputs
from grpohub.runs.pinned_weights import pin
from grpohub.runs.resume.comparing import Changes, find_changes
from grpohub.runs.resume.inputs import carried_over, pinned_teachers
from grpohub.runs.resume.resumption import Resumption
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """A run whose settings, tasks and inputs have been checked."""

    command: str
    config: RunConfig
    """Only the defaults that depend on the device or on the loaded model are still open."""
    source: Source
    tasks: list[EnvTasks]
    workers: WorkerBuilder
    builder: GrpoBuilder | SftBuilder
    trackers: Trackers
    inputs: Inputs
    changes: Changes
    """What differs from the checkpoint, if the run is resumed."""
    opponent: Opponent | None
    """What a resumed run's win rates go on being measured against."""


def prepare(
    command: str, config: RunConfig, out: Path | None, resumption: Resumption, stack: ExitStack
) -> PreparedRun:
    """Fill in the settings that depend on the model's files and on the tasks, and check them."""
    config, source = find_starting_model(with_folders(config), out, resumption, stack)
    tasks = [load_tasks(spec) for spec in config.envs]
    _check_ray_address(config, resumption)
    workers = WorkerBuilder(config, stack)
    builder: GrpoBuilder | SftBuilder
    if command == "sft":
        builder = SftBuilder(config, tasks)
    else:
        builder = GrpoBuilder(config, tasks, resumption.difficulty)
    trackers = Trackers(config)
    config = builder.config.updated({"trackers": trackers.options})
    config = _with_steps(config, builder.epoch_size, resumption)

    conversations = builder.conversations if isinstance(builder, SftBuilder) else None
    inputs = read_inputs(config, tasks, command == "train", conversations)
    changes = find_changes(resumption, config, inputs)
    _check_metric(config, resumption, changes)
    held_out = {env.label: env.eval_tasks for env in tasks}
    opponent, changes = resume_opponent(resumption, config, held_out, changes)

    lora = lora_settings(config, source)
    config = config.updated({"lora": lora, "quantization": source.quantization})
    # A run's folder may come from anyone, so only a URL given in this call gets Tinker's key.
    given = config.request.flags if resumption.settings else config.request.values
    url_was_given = "url" in given.get("tinker", {})
    settings = resolve_backend(config.settings, source, trains=True, url_was_given=url_was_given)
    config = config.updated({"backend": settings.backend, "tinker": settings.tinker})
    if has_local_weights(settings):
        source = pin(source)
        builder.teacher_sources = pinned_teachers(builder.teacher_sources, resumption.inputs)
    inputs = carried_over(resumption.inputs, inputs)
    return PreparedRun(
        command, config, source, tasks, workers, builder, trackers, inputs, changes, opponent
    )


def _check_ray_address(config: RunConfig, resumption: Resumption) -> None:
    """A run's folder may come from anyone, and a cluster gets Ray's token and the user's keys."""
    address = config.settings.ray.address
    is_saved = resumption.settings and "address" not in config.request.flags.get("ray", {})
    has_workers = any(spec.settings.rollout.workers for spec in config.envs)
    if is_saved and has_workers and address not in (None, "auto", "local"):
        raise UsageError(
            "a resume connects only to a Ray cluster that it is given again. For the run's last "
            f"one: --set ray.address={address}. For a Ray of its own: --set ray.address=local"
        )


def _check_metric(config: RunConfig, resumption: Resumption, changes: Changes) -> None:
    """A resumed run knows its environment's metrics, unless edited code may report new ones."""
    change = changes.new
    is_new = change is not None and "checkpoint.metric" in change.settings and not change.inputs
    earlier = resumption.state.training.evaluations if resumption.state and is_new else []
    best_metric.check_name(config, list(map(from_json, earlier)))


def _with_steps(config: RunConfig, epoch_size: int, resumption: Resumption) -> RunConfig:
    """The settings with `epochs` as `steps`, which is what a run saves."""
    settings = config.settings
    if settings.epochs is None:
        return config
    steps = steps_for_epochs(settings, epoch_size, resumption.step, resumption.examples)
    size = f"{epoch_size:,} training tasks in batches of {settings.batch.prompts:,}"
    log.info("epochs = %g is %s steps, for %s.", settings.epochs, f"{steps:,}", size)
    return config.updated({"steps": steps, "epochs": None})
