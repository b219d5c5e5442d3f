"""Starting or resuming a run. `Run._train` goes from the settings to the loop, top to bottom."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from grpohub.app.loading import build_worker, load_model
from grpohub.app.opponents import RunOpponent
from grpohub.app.preparing import PreparedRun, prepare
from grpohub.app.progress import Progress
from grpohub.app.recording import describe_run, start_checkpoints
from grpohub.app.result import Result, read_result, without_episodes
from grpohub.app.run_log import LoggedProgress, RunLog
from grpohub.backends.distributed import Coordinator, coordinating
from grpohub.backends.protocol import ModelParts
from grpohub.config.dicts import SettingsDict
from grpohub.config.request import RunRequest
from grpohub.config.resolve import resolve
from grpohub.errors import UsageError
from grpohub.evaluation.evaluator import Evaluator
from grpohub.evaluation.metrics import Evaluation
from grpohub.model.given_models import model_to_save
from grpohub.registry import files
from grpohub.rollout.environments import closing
from grpohub.rollout.worker import RolloutWorker
from grpohub.runs.folder import RunFolder, check_free, fresh_path, locked
from grpohub.runs.resume.resumption import check_from_step, resuming, run_to_resume
from grpohub.runs.resume.settings import on_top_of_saved, saved_settings
from grpohub.runs.resume.unsaved import needed_objects
from grpohub.training.checkpointer import Checkpointer
from grpohub.training.fall_warning import FallWarning
from grpohub.training.interrupts import Interrupts
from grpohub.training.loop import Callback, Schedule, TrainingLoop
from grpohub.training.weight_sync import WeightSync

log = logging.getLogger(__name__)


class Run:
    """Resolves a run's settings on construction. `command` is "train" or "sft"."""

    def __init__(
        self,
        command: str,
        request: RunRequest,
        out: Path | None,
        resume: bool = False,
        from_step: int | None = None,
        run_log: RunLog | None = None,
    ) -> None:
        """`run_log` has what was logged while the request was made."""
        if files.running:
            raise UsageError(
                f"{files.running[-1]} starts training when it is imported; put that call under "
                "`if __name__ == '__main__':`."
            )
        self.command = command
        self._out = out and out.expanduser()
        check_from_step(from_step, resume)
        self._from_step = from_step
        self._log = run_log or RunLog()
        with self._log.capturing():
            self._resolve(request, resume)

    def _resolve(self, request: RunRequest, resume: bool) -> None:
        names_env = bool(request.envs or request.values.keys() & {"environment", "envs"})
        can_start_anew = names_env and not self._from_step
        self._resumed = run_to_resume(self.command, self._out, can_start_anew) if resume else None
        self._saved: SettingsDict = {}
        if self._resumed is None and self._out is not None:
            check_free(self._out)
        # A run that was killed in its first moment has no settings yet.
        if self._resumed and (self._resumed / "config.toml").exists():
            self._saved = saved_settings(self._resumed, self._from_step)
            request = on_top_of_saved(request, self._saved, self._resumed, self._from_step)
        self.config = resolve(request)
        if self._out is None and model_to_save(request):
            self._out = self._fresh_path()

    def run(self, progress: Progress, callbacks: Sequence[Callback] = ()) -> Result:
        interrupts = Interrupts()
        with (
            self._log.capturing(),
            coordinating(interrupts.deferred) as coordinator,
            closing(*self.config.envs),
            ExitStack() as stack,
        ):
            result = self._train(progress, callbacks, interrupts, coordinator, stack)
            if coordinator is not None:
                coordinator.result = without_episodes(result)
            return result

    def _train(
        self,
        progress: Progress,
        callbacks: Sequence[Callback],
        interrupts: Interrupts,
        coordinator: Coordinator | None,
        stack: ExitStack,
    ) -> Result:
        resumption = stack.enter_context(resuming(self._resumed, self._saved, self._from_step))
        run = prepare(self.command, self.config, self._out, resumption, stack)

        config, parts = load_model(run, coordinator, stack)
        run = replace(run, config=config)
        settings = config.settings
        sampling = settings.sampling
        backend = parts.backend
        weight_sync = WeightSync(backend, parts.policies.sampler, sampling.lag, sampling.overlap)
        worker = build_worker(run, parts.policies)
        built = run.builder.build(settings, parts, weight_sync, worker, stack)

        # A new run's folder is made last, so a run that cannot start leaves nothing behind.
        folder = resumption.folder
        if folder is None:
            about = describe_run(run)
            folder = stack.enter_context(locked(self._out or self._fresh_path()))
            folder.start(
                {**parts.hardware, "ranks": coordinator.ranks if coordinator else 1}, about
            )
        checkpointer = start_checkpoints(run, resumption, folder, built, backend, weight_sync)
        self._log.open(folder.path)

        displays = (progress, LoggedProgress(self._log))
        title = self._title(parts, coordinator)
        for display in displays:
            display.start(title, settings.steps, folder.path, checkpointer.state.step)
        _log_start(run, parts, checkpointer)
        evaluate = _evaluation(run, worker, weight_sync, folder, checkpointer)
        schedule = Schedule(
            settings.steps,
            settings.eval.every,
            checkpointer.retention.every,
            settings.eval.patience,
        )
        loop = TrainingLoop(
            built.method, evaluate, checkpointer, folder, interrupts, schedule, callbacks
        )
        with run.trackers.following(folder, config, checkpointer.next_step, displays) as on_step:
            loop.run([on_step, FallWarning(folder.path, self.command).observe])
        folder.check_owned()
        return read_result(folder.path, checkpointer)

    def _title(self, parts: ModelParts, coordinator: Coordinator | None) -> str:
        where = f"{parts.hardware['device']}, {parts.hardware['precision']}"
        if coordinator is not None:
            where += f", {coordinator.ranks} ranks"
        return f"{self.config.settings.model} on {self.config.label} ({where})"

    def _fresh_path(self) -> Path:
        label = self.config.label
        return fresh_path(f"{label}-sft" if self.command == "sft" else label)


def _log_start(run: PreparedRun, parts: ModelParts, checkpointer: Checkpointer) -> None:
    if needed_objects(run.config):
        log.info("To resume this run: %s", checkpointer.resume_command)
    for line in (*parts.policies.describe(), *parts.backend.describe()):
        log.info("%s", line)
    run.changes.announce(run.config.settings.steps)


def _evaluation(
    run: PreparedRun,
    worker: RolloutWorker,
    weight_sync: WeightSync,
    folder: RunFolder,
    checkpointer: Checkpointer,
) -> Callable[[int | None], Evaluation]:
    """A function that evaluates the newest weights, and saves the episodes if it gets a step."""
    tasks = {env.label: env.eval_tasks for env in run.tasks}
    opponent = RunOpponent(run.config, tasks, folder, checkpointer, run.opponent)
    evaluator = Evaluator(worker, run.config, tasks, opponent.choose)

    def evaluate(step: int | None) -> Evaluation:
        save = None if step is None else functools.partial(folder.add_evaluation, step)
        with weight_sync.newest_weights():
            return evaluator.evaluate(save)

    return evaluate
