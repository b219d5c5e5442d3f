"""Starting or resuming a run: building its parts from the settings, and running the loop."""

import functools
import logging
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpohub.app.inputs import read_inputs
from grpohub.app.methods import GrpoBuilder, SftBuilder
from grpohub.app.out_of_memory import advising_on_memory
from grpohub.app.progress import Progress
from grpohub.app.result import Result
from grpohub.app.tracking import Trackers
from grpohub.backends.build import build_for_training, has_local_weights, resolve_backend
from grpohub.backends.distributed import Coordinator, coordinating
from grpohub.backends.protocol import ModelParts
from grpohub.chat.protocol import Chat
from grpohub.chat.token_history import TokenHistory
from grpohub.config.epochs import steps_for_epochs
from grpohub.config.layers import Given, Layer
from grpohub.config.mix import Asked, Mix, make_mix
from grpohub.config.saving import to_toml
from grpohub.errors import UsageError
from grpohub.evaluation.evaluator import Evaluator
from grpohub.evaluation.metrics import Evaluation, as_json, from_json
from grpohub.model.given_models import (
    ModelToSave,
    moved_with_run,
    name_on_resume,
    restore_base,
    saved_in_run,
)
from grpohub.model.sources import checkpoint_state, find_source, lora_settings
from grpohub.registry import files
from grpohub.rollout.environments import RunEnv, build_run_envs, closing, provenance
from grpohub.rollout.episode import Rollout, reset_only
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.rollout.worker import RolloutWorker
from grpohub.runs import checkpoints
from grpohub.runs.changes import unsaved_settings
from grpohub.runs.folder import DIFFICULTY, RunFolder, check_free, fresh_path, locked
from grpohub.runs.inputs import Inputs, StartInputs
from grpohub.runs.migrations import read_settings
from grpohub.runs.pinned_weights import pin, record_of
from grpohub.runs.reading import read_metrics
from grpohub.runs.resume.changed_inputs import carried_over, pinned_teachers
from grpohub.runs.resume.finding import (
    Changes,
    checkpoint_to_resume,
    find_changes,
    run_to_resume,
    trained_so_far,
)
from grpohub.runs.resume.objects import check_objects_given_again, needed_objects, resume_command
from grpohub.runs.resume.settings import check_given_again, on_top_of, unsaved
from grpohub.runs.trained_chat import as_trained
from grpohub.training.checkpointer import Checkpointer
from grpohub.training.interrupts import Interrupts
from grpohub.training.loop import Callback, Schedule, TrainingLoop
from grpohub.training.weight_sync import WeightSync
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)


class Run:
    """A run as it was asked for. `command` is "train" or "sft"."""

    def __init__(
        self, command: str, asked: Asked, given: Given, out: Path | None, resume: bool = False
    ) -> None:
        if files.running:
            raise UsageError(
                f"{files.running[-1]} starts training when it is imported; put that call under "
                "`if __name__ == '__main__':`."
            )
        self.command = command
        self._given = given
        self._out = out and out.expanduser()
        names_env = bool(asked or given.values.keys() & {"environment", "envs"})
        self._resumed = run_to_resume(command, self._out, names_env) if resume else None
        self._saved: Layer = {}
        if self._resumed is None and self._out is not None:
            check_free(self._out)
        # A run that was killed in its first moment has no settings yet.
        if self._resumed and (self._resumed / "config.toml").exists():
            self._saved = read_settings(self._resumed / "config.toml")
            given = on_top_of(self._saved, asked, given, self._resumed)
            check_objects_given_again(self._resumed, asked, given, self._saved)
            check_given_again(unsaved_settings(self._resumed), given, self._resumed)
        self.mix: Mix = make_mix(asked, given)

    def run(self, progress: Progress, callbacks: Sequence[Callback] = ()) -> Result:
        with coordinating() as coordinator, closing(*self.mix.plans), ExitStack() as stack:
            result = self._run(progress, callbacks, coordinator, stack)
            if coordinator is not None:
                coordinator.result = _without_episodes(result)
            return result

    def _run(
        self,
        progress: Progress,
        callbacks: Sequence[Callback],
        coordinator: Coordinator | None,
        stack: ExitStack,
    ) -> Result:
        mix = self.mix
        folder = None
        checkpoint = None
        if self._resumed:
            folder = stack.enter_context(locked(self._resumed))
            checkpoint = checkpoint_to_resume(self._resumed, self._saved)

        # Everything that needs no model is checked first.
        source, model_name = self._find_model(checkpoint, stack)
        if not self._saved:
            mix = self.mix = as_trained(mix, model_name)
        envs = build_run_envs(mix)
        builder = self._method_builder([env for env in envs if env.weight])
        trackers = Trackers(mix.plans[0], progress)
        resolved: Layer = {"model": model_name, "trackers": trackers.resolved, **builder.resolved}
        if mix.settings.epochs is not None:
            resolved |= {"steps": self._steps(builder.epoch_size, checkpoint), "epochs": None}
        inputs = read_inputs(envs, uses_algorithm=self.command == "train")
        changes = self._check_resumable(checkpoint, resolved, builder.resolved_by_env, inputs)
        old_inputs = checkpoints.read_state(checkpoint).inputs if checkpoint else Inputs()
        teachers = builder.teacher_sources if isinstance(builder, GrpoBuilder) else {}
        resolved["lora"] = lora_settings(mix.plans[0], source)
        resolved["quantization"] = source.quantization
        settings = mix.settings.model_copy(update=resolved)
        url_was_given = "url" in self._given.values.get("tinker", {})
        settings = resolve_backend(settings, source, trains=True, url_was_given=url_was_given)
        resolved |= {"backend": settings.backend, "tinker": settings.tinker}
        if has_local_weights(settings):
            source = pin(source)
            teachers.update(pinned_teachers(teachers, old_inputs))
        first_rollouts = {
            env: reset_only(env.rollout_env.config, env.order.task(0)) for env in envs
        }
        ranks = coordinator.ranks if coordinator else None
        if self.command == "train":
            stack.enter_context(advising_on_memory(mix, source))

        # This imports torch, which takes seconds.
        from grpohub.app.start_plan import plan_memory

        # config.toml keeps `auto`, so that a resumed run decides anew for the device that it has.
        settings = plan_memory(settings, mix, source, builder, first_rollouts, ranks)
        interrupts = Interrupts()
        env_settings = [plan.settings for plan in mix.plans]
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
        worker = _rollout_worker(envs, builder, policies)
        built = builder.build(
            settings, parts.load_teacher, backend, weight_sync, policies, worker, stack
        )

        inputs = carried_over(old_inputs, inputs)
        inputs.teachers = {name: record_of(teachers[name], with_adapter=True) for name in teachers}
        initial_state = checkpoint_state(0, source, settings.lora)

        # A new run's folder is made last, so a run that cannot start leaves nothing behind.
        config = self._config(resolved, builder.resolved_by_env, parts)
        hardware = {**parts.hardware, "ranks": ranks or 1}
        folder = folder or self._start_folder(config, hardware, stack)
        if checkpoint is None:
            folder.set_inputs(StartInputs(inputs=inputs, base_weights=initial_state.base_weights))
        objects = needed_objects(mix, config)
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
        checkpointer.state.training.changes = len(changes.lines)
        _rewind(folder, checkpointer, config, changes)
        if built.measurements and checkpoint is None:
            folder.set_difficulty(row.model_dump() for row in built.measurements)
        if checkpointer.next_step > settings.steps:
            # The run was killed at its very end, perhaps before it could remove old checkpoints.
            checkpointer.prune()

        where = f"{hardware['device']}, {hardware['precision']}"
        if coordinator is not None:
            where += f", {coordinator.ranks} ranks"
        title = f"{mix.settings.model} on {mix.label} ({where})"
        progress.start(title, settings.steps, folder.path, checkpointer.state.step)
        if objects:
            log.info("To resume this run: %s", checkpointer.resume_command)
        for line in (*policies.describe(), *backend.describe()):
            log.info("%s", line)
        changes.announce(settings.steps)
        evaluate = self._evaluation(envs, worker, weight_sync, folder)
        schedule = Schedule(
            settings.steps, settings.eval.every, settings.checkpoint.every, settings.eval.patience
        )
        loop = TrainingLoop(
            built.method, evaluate, checkpointer, folder, interrupts, schedule, callbacks
        )
        with trackers.following(folder, tomllib.loads(config), checkpointer.next_step):
            loop.run(trackers.step)
        folder.check_owned()
        return _result(folder.path, checkpointer)

    def _find_model(self, checkpoint: Path | None, stack: ExitStack) -> tuple[Source, str]:
        """A resumed run has its own weights, so the checkpoint that it began from may be gone."""
        plan = self.mix.plans[0]
        name = self.mix.settings.model
        if isinstance(model := self._given.values.get("model"), ModelToSave):
            self._out = self._out or self._fresh_path()
            if self._saved:
                name = name_on_resume(model, self._saved["model"], self._out)
            if checkpoint is None:
                name = stack.enter_context(saved_in_run(model, plan.settings, self._out))
            else:
                restore_base(model, checkpoint, self._out)
        if checkpoint is None:
            if self._resumed and self._saved:
                # The run starts over, and its folder may have moved since it first started.
                name = moved_with_run(name, self._resumed)
                self._saved["model"] = moved_with_run(self._saved["model"], self._resumed)
            return find_source(plan, name)
        if name != self._saved.get("model"):
            name = find_source(plan, name)[1]
        return find_source(plan, str(checkpoint))[0], name

    def _method_builder(self, envs: Sequence[RunEnv]) -> GrpoBuilder | SftBuilder:
        if self.command == "sft":
            return SftBuilder(envs)
        if self._resumed and (self._resumed / DIFFICULTY).exists():
            return GrpoBuilder(envs, self.mix.labelled, self._resumed / DIFFICULTY)
        return GrpoBuilder(envs, self.mix.labelled)

    def _steps(self, epoch_size: int, checkpoint: Path | None) -> int:
        """`epochs` as `steps`, which is what a run saves."""
        settings = self.mix.settings
        done = (0, 0)
        if self._resumed and checkpoint:
            done = trained_so_far(self._resumed, checkpoint, self._saved)
        steps = steps_for_epochs(settings, epoch_size, *done)
        size = f"{epoch_size:,} training tasks in batches of {settings.batch.prompts:,}"
        log.info("epochs = %g is %s steps, for %s.", settings.epochs, f"{steps:,}", size)
        return steps

    def _check_resumable(
        self,
        checkpoint: Path | None,
        resolved: Layer,
        by_env: Mapping[str, Mapping[str, Any]],
        inputs: Inputs,
    ) -> Changes:
        mix = self.mix
        changes = Changes()
        if self._resumed and self._saved:
            tables = {plan.label: {**resolved, **by_env.get(plan.label, {})} for plan in mix.plans}
            current = tomllib.loads(to_toml(mix.joined(tables)))
            changes = find_changes(
                self._resumed, checkpoint, self._saved, current, self._given, mix.plans, inputs
            )
        done = checkpoints.read_state(checkpoint).step if checkpoint else 0
        if done > resolved.get("steps", mix.settings.steps):
            raise UsageError(f"{self._resumed} has made {done} steps; `steps` cannot be fewer.")
        return changes

    def _config(
        self, resolved: Layer, by_env: Mapping[str, Mapping[str, Any]], parts: ModelParts
    ) -> str:
        """Every setting as TOML, with those filled in that depend on the model or the device."""
        tables = {}
        for plan in self.mix.plans:
            settings = plan.settings
            defaults = {
                "rollout": {"max_context": parts.policies.max_context(settings)},
                **parts.defaults,
            }
            filled = {
                name: getattr(settings, name).model_copy(update=values)
                for name, values in defaults.items()
            }
            tables[plan.label] = {**filled, **resolved, **by_env.get(plan.label, {})}
        return to_toml(self.mix.joined(tables))

    def _start_folder(self, config: str, hardware: Layer, stack: ExitStack) -> RunFolder:
        mix = self.mix
        origins = {plan.label: provenance(plan) for plan in mix.plans}
        facts = {"envs": origins} if mix.labelled else {"environment": origins[mix.label]}
        not_saved = unsaved(tomllib.loads(config), self._given)
        lost = {"unsaved": not_saved, "objects": needed_objects(mix, config)}
        folder = stack.enter_context(locked(self._out or self._fresh_path()))
        folder.start(hardware, {"command": self.command, **facts, **lost})
        return folder

    def _fresh_path(self) -> Path:
        return fresh_path(f"{self.mix.label}-sft" if self.command == "sft" else self.mix.label)

    def _evaluation(
        self,
        envs: Sequence[RunEnv],
        worker: RolloutWorker,
        weight_sync: WeightSync,
        folder: RunFolder,
    ) -> Callable[[int | None], Evaluation]:
        tasks = {env.label: env.eval_tasks for env in envs}
        weights = self.mix.weights if self.mix.labelled else None
        evaluator = Evaluator(worker, tasks, self.mix.settings.eval.draws, weights)

        def evaluate(step: int | None) -> Evaluation:
            save = None if step is None else functools.partial(folder.add_evaluation, step)
            with weight_sync.newest_weights():
                return evaluator.evaluate(save)

        return evaluate


def _rollout_worker(
    envs: Sequence[RunEnv], builder: GrpoBuilder | SftBuilder, factory: PolicyFactory
) -> RolloutWorker:
    """The run's one worker, which serves both training and evaluation."""
    training = {env.label: builder.policy(factory, env.plan.settings) for env in envs}
    temperature = envs[0].plan.settings.eval.temperature or 0.0
    held_out = {env.label: factory.model_policy(env.plan.settings, temperature) for env in envs}
    return RolloutWorker([env.rollout_env for env in envs], {"train": training, "eval": held_out})


def _try_chat_template(rollout: Rollout, chat: Chat) -> None:
    """A template that refuses the first prompt must do so before the run's folder is made."""
    if rollout.stop is None:
        TokenHistory(chat, rollout.tools).prompt(rollout.messages)


def _rewind(folder: RunFolder, checkpointer: Checkpointer, config: str, changes: Changes) -> None:
    """Bring the folder to where the run goes on, with the settings that it now has."""
    done = checkpointer.state.step
    if place := folder.set_aside(checkpointer.next_step, done):
        log.warning(
            "The damaged checkpoints, and the metrics and episodes after step %d, are kept in %s.",
            done,
            place,
        )
    # The changes come first, because they hold the values that the new settings replace.
    folder.set_changes(changes.lines)
    folder.set_config(config)
    folder.rewind(checkpointer.next_step, done)


def _result(run: Path, checkpointer: Checkpointer) -> Result:
    evaluations = checkpointer.evaluations
    return Result(
        path=run,
        checkpoint=checkpoints.latest(run),
        before=evaluations[0] if evaluations else None,
        after=evaluations[-1] if evaluations else None,
        metrics=read_metrics(run),
        best=checkpointer.best_checkpoint,
        best_step=checkpointer.best_step,
        scored_since=checkpointer.state.training.scored_since,
    )


def _without_episodes(result: Result) -> Result:
    """For the other ranks. Episodes may hold anything, so they may not be picklable."""
    if result.before is None or result.after is None:
        return result
    before = from_json(as_json(result.before))
    return replace(result, before=before, after=from_json(as_json(result.after)))
