"""Starting or resuming a run. `Run._train` goes from the settings to the loop, top to bottom."""

import functools
import logging
import tomllib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from grpohub.app.grpo_builder import GrpoBuilder
from grpohub.app.inputs import read_inputs
from grpohub.app.out_of_memory import advising_on_memory
from grpohub.app.progress import Progress
from grpohub.app.recording import describe_run, rewind
from grpohub.app.result import Result, read_result, without_episodes
from grpohub.app.sft_builder import SftBuilder
from grpohub.app.starting_model import find_starting_model
from grpohub.app.tracking import Trackers
from grpohub.backends.build import build_for_training, has_local_weights, resolve_backend
from grpohub.backends.distributed import Coordinator, coordinating
from grpohub.chat.protocol import Chat
from grpohub.chat.token_history import TokenHistory
from grpohub.config.derived import steps_for_epochs
from grpohub.config.dicts import SettingsDict
from grpohub.config.request import RunRequest
from grpohub.config.resolve import resolve
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError
from grpohub.evaluation.evaluator import Evaluator
from grpohub.evaluation.metrics import Evaluation
from grpohub.model.given_models import model_to_save, moved_with_run
from grpohub.model.sources import checkpoint_state, lora_settings
from grpohub.registry import files
from grpohub.rollout.environments import EnvTasks, build_rollout_env, closing, load_tasks
from grpohub.rollout.episode import Rollout, reset_only
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.rollout.worker import RolloutEnv, RolloutWorker
from grpohub.runs.folder import RunFolder, check_free, fresh_path, locked
from grpohub.runs.inputs import StartInputs
from grpohub.runs.migrations import read_settings
from grpohub.runs.pinned_weights import pin, record_of
from grpohub.runs.resume.comparing import find_changes
from grpohub.runs.resume.inputs import carried_over, pinned_teachers
from grpohub.runs.resume.resumption import Resumption, resuming, run_to_resume
from grpohub.runs.resume.settings import on_top_of_saved
from grpohub.runs.resume.unsaved import needed_objects, resume_command
from grpohub.training.checkpointer import Checkpointer
from grpohub.training.interrupts import Interrupts
from grpohub.training.loop import Callback, Schedule, TrainingLoop
from grpohub.training.weight_sync import WeightSync

log = logging.getLogger(__name__)


class Run:
    """Resolves a run's settings on construction. `command` is "train" or "sft"."""

    def __init__(
        self, command: str, request: RunRequest, out: Path | None, resume: bool = False
    ) -> None:
        if files.running:
            raise UsageError(
                f"{files.running[-1]} starts training when it is imported; put that call under "
                "`if __name__ == '__main__':`."
            )
        self.command = command
        self._out = out and out.expanduser()
        self._url_was_given = "url" in request.values.get("tinker", {})
        names_env = bool(request.envs or request.values.keys() & {"environment", "envs"})
        self._resumed = run_to_resume(command, self._out, names_env) if resume else None
        self._saved: SettingsDict = {}
        if self._resumed is None and self._out is not None:
            check_free(self._out)
        # A run that was killed in its first moment has no settings yet.
        if self._resumed and (self._resumed / "config.toml").exists():
            self._saved = read_settings(self._resumed / "config.toml")
            if isinstance(model := self._saved.get("model"), str):
                self._saved["model"] = moved_with_run(model, self._resumed)
            request = on_top_of_saved(request, self._saved, self._resumed)
        self.config = resolve(request)
        if self._out is None and model_to_save(request):
            self._out = self._fresh_path()

    def run(self, progress: Progress, callbacks: Sequence[Callback] = ()) -> Result:
        with coordinating() as coordinator, closing(*self.config.envs), ExitStack() as stack:
            result = self._train(progress, callbacks, coordinator, stack)
            if coordinator is not None:
                coordinator.result = without_episodes(result)
            return result

    def _train(
        self,
        progress: Progress,
        callbacks: Sequence[Callback],
        coordinator: Coordinator | None,
        stack: ExitStack,
    ) -> Result:
        resumption = stack.enter_context(resuming(self._resumed, self._saved))
        checkpoint = resumption.checkpoint

        # Everything that needs no model is checked first.
        config, source = find_starting_model(self.config, self._out, resumption, stack)
        envs = [load_tasks(spec) for spec in config.envs]
        rollout_envs = [build_rollout_env(spec) for spec in config.envs]
        builder: GrpoBuilder | SftBuilder
        if self.command == "sft":
            builder = SftBuilder(config, envs)
        else:
            builder = GrpoBuilder(config, envs, resumption.difficulty)
        trackers = Trackers(config, progress)
        config = builder.config.updated({"trackers": trackers.resolved})
        config = _with_steps(config, builder.epoch_size, resumption)
        inputs = read_inputs(config, envs, uses_algorithm=self.command == "train")
        changes = find_changes(resumption, config, inputs)
        teachers = builder.teacher_sources
        config = config.updated(
            {"lora": lora_settings(config, source), "quantization": source.quantization}
        )
        settings = resolve_backend(
            config.settings, source, trains=True, url_was_given=self._url_was_given
        )
        config = config.updated({"backend": settings.backend, "tinker": settings.tinker})
        if has_local_weights(settings):
            source = pin(source)
            teachers.update(pinned_teachers(teachers, resumption.inputs))
        first_rollouts = {
            env: reset_only(rollout_env.config, env.order.task(0))
            for env, rollout_env in zip(envs, rollout_envs, strict=True)
        }
        ranks = coordinator.ranks if coordinator else None
        if self.command == "train":
            stack.enter_context(advising_on_memory(config, source))

        # This imports torch, which takes seconds.
        from grpohub.app.start_plan import plan_memory

        # config.toml keeps `auto`, so that a resumed run decides anew for the device that it has.
        settings = plan_memory(settings, config, source, builder, first_rollouts, ranks)
        interrupts = Interrupts()
        env_settings = [spec.settings for spec in config.envs]
        loss = builder.loss_config(settings)
        parts = build_for_training(
            settings, env_settings, source, loss, coordinator, interrupts.deferred, stack
        )
        backend = parts.backend
        policies = parts.policies
        for rollout in first_rollouts.values():
            _try_chat_template(rollout, policies.chat)
        # Each holds an instance of its environment, which need not outlive the start.
        del first_rollouts, rollout
        sampling = settings.sampling
        weight_sync = WeightSync(backend, policies.sampler, sampling.lag, sampling.overlap)
        worker = _rollout_worker(config, rollout_envs, builder, policies)
        built = builder.build(settings, parts, weight_sync, worker, stack)

        inputs = carried_over(resumption.inputs, inputs)
        inputs.teachers = {name: record_of(teachers[name], with_adapter=True) for name in teachers}
        initial_state = checkpoint_state(0, source, settings.lora)

        # A new run's folder is made last, so a run that cannot start leaves nothing behind.
        for table, values in parts.defaults.items():
            config = config.updated({f"{table}.{key}": value for key, value in values.items()})
        config = config.updated_per_env(
            lambda spec: {"rollout.max_context": policies.max_context(spec.settings)}
        )
        hardware = {**parts.hardware, "ranks": ranks or 1}
        folder = resumption.folder
        if folder is None:
            about = describe_run(self.command, config)
            folder = stack.enter_context(locked(self._out or self._fresh_path()))
            folder.start(hardware, about)
        if checkpoint is None:
            folder.set_inputs(StartInputs(inputs=inputs, base_weights=initial_state.base_weights))
        objects = needed_objects(config)
        checkpointer = Checkpointer(
            folder=folder,
            backend=backend,
            weight_sync=weight_sync,
            tasks=built.tasks,
            advantage_states=built.advantage_states,
            batch_size=settings.batch.prompts,
            settings=settings.checkpoint,
            initial_state=initial_state,
            first_step=0 if settings.eval.every else 1,
            resume_command=resume_command(self.command, folder.path, objects),
        )
        if checkpoint is not None:
            checkpointer.restore(checkpoint, changes.new)
            if source.adapter is not None and checkpointer.state.base_weights is None:
                # An older run is held to the base that it has now.
                checkpointer.state.base_weights = initial_state.base_weights
        checkpointer.state.inputs = inputs
        rewind(folder, checkpointer, config, changes)
        if built.measurements and checkpoint is None:
            folder.set_difficulty(row.model_dump() for row in built.measurements)

        where = f"{hardware['device']}, {hardware['precision']}"
        if coordinator is not None:
            where += f", {coordinator.ranks} ranks"
        title = f"{self.config.settings.model} on {config.label} ({where})"
        progress.start(title, settings.steps, folder.path, checkpointer.state.step)
        if objects:
            log.info("To resume this run: %s", checkpointer.resume_command)
        for line in (*policies.describe(), *backend.describe()):
            log.info("%s", line)
        changes.announce(settings.steps)
        evaluate = _evaluation(config, envs, worker, weight_sync, folder)
        schedule = Schedule(
            settings.steps, settings.eval.every, settings.checkpoint.every, settings.eval.patience
        )
        loop = TrainingLoop(
            built.method, evaluate, checkpointer, folder, interrupts, schedule, callbacks
        )
        with trackers.following(folder, tomllib.loads(config.to_toml()), checkpointer.next_step):
            loop.run(trackers.step)
        folder.check_owned()
        return read_result(folder.path, checkpointer)

    def _fresh_path(self) -> Path:
        label = self.config.label
        return fresh_path(f"{label}-sft" if self.command == "sft" else label)


def _with_steps(config: RunConfig, epoch_size: int, resumption: Resumption) -> RunConfig:
    """The settings with `epochs` as `steps`, which is what a run saves."""
    settings = config.settings
    if settings.epochs is None:
        return config
    steps = steps_for_epochs(settings, epoch_size, resumption.step, resumption.examples)
    size = f"{epoch_size:,} training tasks in batches of {settings.batch.prompts:,}"
    log.info("epochs = %g is %s steps, for %s.", settings.epochs, f"{steps:,}", size)
    return config.updated({"steps": steps, "epochs": None})


def _rollout_worker(
    config: RunConfig,
    envs: Sequence[RolloutEnv],
    builder: GrpoBuilder | SftBuilder,
    factory: PolicyFactory,
) -> RolloutWorker:
    """The run's one worker, which serves both training and evaluation."""
    training = {spec.label: builder.policy(factory, spec.settings) for spec in config.envs}
    temperature = config.settings.eval.temperature or 0.0
    held_out = {
        spec.label: factory.model_policy(spec.settings, temperature) for spec in config.envs
    }
    return RolloutWorker(envs, {"train": training, "eval": held_out})


def _evaluation(
    config: RunConfig,
    envs: Sequence[EnvTasks],
    worker: RolloutWorker,
    weight_sync: WeightSync,
    folder: RunFolder,
) -> Callable[[int | None], Evaluation]:
    tasks = {env.label: env.eval_tasks for env in envs}
    weights = config.weights if config.is_mix else None
    evaluator = Evaluator(worker, tasks, config.settings.eval.draws, weights)

    def evaluate(step: int | None) -> Evaluation:
        save = None if step is None else functools.partial(folder.add_evaluation, step)
        with weight_sync.newest_weights():
            return evaluator.evaluate(save)

    return evaluate


def _try_chat_template(rollout: Rollout, chat: Chat) -> None:
    """A template that refuses the first prompt must do so before the run's folder is made."""
    if rollout.stop is None:
        TokenHistory(chat, rollout.tools).prompt(rollout.messages)
