"""Building GRPO or SFT, in two stages, so that a mistake shows before the model loads."""

import functools
import glob
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from grpohub.app.algorithm import build_algorithm, build_loss_config
from grpohub.app.conversations import pinned_commits, read_conversations
from grpohub.backends.distributed import pickle_for_ranks
from grpohub.backends.protocol import Groups, Logprobs, LossConfig, TeacherLoader, TrainingBackend
from grpohub.backends.ranks import current_rank
from grpohub.config.plan import Plan
from grpohub.config.schema import Settings
from grpohub.config.sense import check_sense
from grpohub.errors import UsageError
from grpohub.model.sources import find_teachers
from grpohub.rollout.environments import RunEnv, build_rollout_env
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.rollout.policies import SolvePolicy
from grpohub.rollout.scheduler import RolloutScheduler
from grpohub.rollout.tasks import Shuffle, TaskOrder, TaskSampler
from grpohub.rollout.turn import RolloutPolicy
from grpohub.rollout.worker import RolloutWorker, run_tasks
from grpohub.training import difficulty
from grpohub.training.advice import Advice
from grpohub.training.batch import Advantages, EnvLossSettings
from grpohub.training.grpo import Grpo
from grpohub.training.health import HealthChecks
from grpohub.training.loop import Method
from grpohub.training.sft import Examples, FileExamples, Sft, SolvedExamples
from grpohub.training.sft import negative_log_likelihood as sft_loss
from grpohub.training.teachers import Teacher, Teachers
from grpohub.training.weight_sync import WeightSync
from grpohub.types.episode import Episode


class BuiltMethod(NamedTuple):
    """A method, with what the run folder stores of it."""

    method: Method
    tasks: TaskSampler
    advantage_states: dict[str, dict[str, Any]]
    measurements: Sequence[difficulty.Measurement] = ()
    """The tasks' difficulty, if it was measured at the start."""


class GrpoBuilder:
    """Making one checks all that needs no model. `envs` are those that are trained on."""

    def __init__(
        self, envs: Sequence[RunEnv], per_env_metrics: bool, saved_difficulty: Path | None = None
    ) -> None:
        """`saved_difficulty` has what this run measured before it was resumed."""
        self._envs = envs
        self._per_env_metrics = per_env_metrics
        self._to_measure = []
        for env in envs:
            check_sense(env.plan.settings)
            table = env.plan.settings.difficulty
            if path := table.file or (saved_difficulty if table.tasks else None):
                difficulty.narrow(env, difficulty.read(path.expanduser(), env))
            if table.tasks and not saved_difficulty:
                self._to_measure.append(env)
        plans = [env.plan for env in envs]
        if plans[0].settings.sft.data is not None:
            raise UsageError("the setting sft.data is for `grpohub sft`; remove it to train.")
        self._teacher_tables, self.teacher_sources = find_teachers(plans)
        all_have_teachers = len(self._teacher_tables) == len(envs)
        self._advantage, self._loss, tables = build_algorithm(plans, all_have_teachers)
        self.resolved: Mapping[str, Any] = tables
        """The run-wide settings that it has filled in."""
        self.epoch_size = sum(len(env.order) for env in envs)
        self.resolved_by_env: Mapping[str, Mapping[str, Any]] = {
            label: {"teacher": table} for label, table in self._teacher_tables.items()
        }

    def loss_config(self, settings: Settings) -> LossConfig:
        return build_loss_config(self._loss, settings)

    def policy(self, factory: PolicyFactory, settings: Settings) -> RolloutPolicy:
        return factory.model_policy(settings, settings.sampling.temperature)

    def build(
        self,
        settings: Settings,
        load_teacher: TeacherLoader,
        backend: TrainingBackend,
        weight_sync: WeightSync,
        policy_factory: PolicyFactory,
        worker: RolloutWorker,
        stack: ExitStack,
    ) -> BuiltMethod:
        sampling = settings.sampling
        teachers = self._load_teachers(load_teacher, policy_factory)
        loss = self.loss_config(settings)
        if current_rank():
            pickle_for_ranks(loss)
        if settings.kl.weight:
            backend.update_reference()
        measured = []
        for env in self._to_measure:
            measurements = difficulty.measure(env, worker)
            difficulty.narrow(env, measurements)
            measured += measurements
        weight_sync.release_sampler_memory()
        # A batch that starts this many steps early is trained on at most `lag` updates later.
        steps_ahead = sampling.lag // settings.algorithm.updates if sampling.overlap else 0
        tasks, rollouts = _schedule_rollouts(
            self._envs, worker, settings, settings.batch.group_size, steps_ahead, stack
        )
        env_losses = {env.label: _env_loss(env, policy_factory) for env in self._envs}
        advantages = Advantages(self._advantage, env_losses, settings.batch)
        advice = {
            env.label: Advice(_with_steps(env.plan, settings.steps), self._per_env_metrics)
            for env in self._envs
        }
        method = Grpo(
            rollouts=rollouts,
            advantages=advantages,
            teachers=teachers,
            backend=backend,
            loss=loss,
            weight_sync=weight_sync,
            health=HealthChecks(settings.steps, settings.batch.refill, sampling),
            advice=advice,
            batch_settings=settings.batch,
            algorithm=settings.algorithm,
            kl=settings.kl,
            per_env_metrics=self._per_env_metrics,
        )
        return BuiltMethod(method, tasks, advantages.states, measured)

    def _load_teachers(
        self, load_teacher: TeacherLoader, policy_factory: PolicyFactory
    ) -> Teachers:
        """Environments that name the same teacher share one copy of it."""
        env_settings = {env.label: env.plan.settings for env in self._envs}

        @functools.cache
        def load(name: str) -> Callable[[Groups], Logprobs]:
            max_context = max(
                policy_factory.max_context(env_settings[label]) or 0
                for label, table in self._teacher_tables.items()
                if table.model == name
            )
            return load_teacher(name, self.teacher_sources[name], max_context)

        teachers = {
            label: Teacher(load(table.model), table.weight)
            for label, table in self._teacher_tables.items()
        }
        return Teachers(teachers, self._per_env_metrics)


class SftBuilder:
    """Making one checks all that needs no model. `envs` are those that are trained on."""

    resolved: Mapping[str, Any] = {}
    resolved_by_env: Mapping[str, Mapping[str, Any]] = {}

    def __init__(self, envs: Sequence[RunEnv]) -> None:
        self._envs = envs
        sft = envs[0].plan.settings.sft
        path = sft.data
        if path and len(envs) > 1:
            raise UsageError(
                "sft.data takes its tools and system message from one environment; give the "
                "others weight 0, which only evaluates them."
            )
        if path and not path.expanduser().exists() and not glob.has_magic(str(path)):
            # A hub dataset's name would be saved as an absolute path.
            on_hub = {"data": str(path), "commits": pinned_commits(path, sft.commits)}
            sft = sft.model_copy(update=on_hub)
            self.resolved = {"sft": sft}
        self.conversations = read_conversations(path, sft.version, sft.commits) if path else None
        tasks = sum(len(env.order) for env in envs)
        self.epoch_size = tasks if self.conversations is None else len(self.conversations)
        self.first_solved: dict[RunEnv, Episode] = {}
        if self.conversations is None:
            # One episode shows whether an environment has a `solve`.
            for env in envs:
                unscored = build_rollout_env(env.plan, scored=False)
                (group,) = run_tasks(unscored, SolvePolicy(), [env.order.task(0)])
                self.first_solved[env] = group.episodes[0]

    def loss_config(self, settings: Settings) -> LossConfig:
        from grpohub.algorithm.objective import Objective, per_token

        return LossConfig(Objective(per_token(sft_loss)))

    def policy(self, factory: PolicyFactory, settings: Settings) -> RolloutPolicy:
        return factory.demonstration_policy(settings)

    def build(
        self,
        settings: Settings,
        load_teacher: TeacherLoader,
        backend: TrainingBackend,
        weight_sync: WeightSync,
        policy_factory: PolicyFactory,
        worker: RolloutWorker,
        stack: ExitStack,
    ) -> BuiltMethod:
        tasks, rollouts = _schedule_rollouts(self._envs, worker, settings, 1, 0, stack)
        examples: Examples = SolvedExamples(rollouts)
        if self.conversations is not None:
            plan = self._envs[0].plan
            examples = FileExamples(
                conversations=self.conversations,
                order=Shuffle(len(self.conversations), settings.seed, "sft"),
                batch_size=settings.batch.prompts,
                chat=policy_factory.chat,
                max_context=policy_factory.max_context(plan.settings) or sys.maxsize,
                system=plan.settings.chat.system,
                tools=getattr(plan.env, "tool_schemas", ()),
            )
            examples.check_lengths(settings.steps * settings.batch.prompts)
        loss = self.loss_config(settings)
        states: dict[str, dict[str, Any]] = {env.label: {} for env in self._envs}
        return BuiltMethod(Sft(examples, backend, loss, weight_sync), tasks, states)


def _with_steps(plan: Plan, steps: int) -> Plan:
    return replace(plan, settings=plan.settings.model_copy(update={"steps": steps}))


def _schedule_rollouts(
    envs: Sequence[RunEnv],
    worker: RolloutWorker,
    settings: Settings,
    group_size: int,
    steps_ahead: int,
    stack: ExitStack,
) -> tuple[TaskSampler, RolloutScheduler]:
    orders: dict[str, TaskOrder] = {env.label: env.order for env in envs}
    tasks = TaskSampler(orders, {env.label: env.weight for env in envs})
    rollouts = RolloutScheduler(
        tasks,
        worker,
        batch_size=settings.batch.prompts,
        group_size=group_size,
        steps=settings.steps,
        steps_ahead=steps_ahead,
    )
    stack.callback(rollouts.close)
    return tasks, rollouts


def _env_loss(env: RunEnv, policy_factory: PolicyFactory) -> EnvLossSettings:
    settings = env.plan.settings
    sampled = settings.sampling.max_tokens * env.rollout_env.config.max_turns
    token_limit = min(sampled, policy_factory.max_context(settings) or sampled)
    return EnvLossSettings(token_limit, settings.teacher)
