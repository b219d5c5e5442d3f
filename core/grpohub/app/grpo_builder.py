"""Building GRPO in two stages, so that a mistake shows before the model loads."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from grpohub.app.algorithm import build_algorithm, build_loss_config
from grpohub.app.methods import BuiltMethod, schedule_rollouts
from grpohub.backends.distributed import pickle_for_ranks
from grpohub.backends.protocol import Groups, Logprobs, LossConfig, ModelParts
from grpohub.backends.ranks import current_rank
from grpohub.config.run_config import RunConfig
from grpohub.config.schema import Settings
from grpohub.config.validation import check_sense
from grpohub.errors import UsageError
from grpohub.model.sources import find_teachers
from grpohub.rollout.environments import EnvTasks
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.rollout.turn import RolloutPolicy
from grpohub.rollout.worker import RolloutWorker
from grpohub.training import difficulty
from grpohub.training.advice import Advice
from grpohub.training.batch import Advantages, EnvLossSettings
from grpohub.training.grpo import Grpo
from grpohub.training.health import HealthChecks
from grpohub.training.teachers import Teacher, Teachers
from grpohub.training.weight_sync import WeightSync


class GrpoBuilder:
    """Validates GRPO's settings on construction, before any model is loaded."""

    def __init__(
        self, config: RunConfig, envs: Sequence[EnvTasks], saved_difficulty: Path | None = None
    ) -> None:
        """`saved_difficulty` has what this run measured before it was resumed."""
        self._envs = [env for env in envs if env.spec.weight]
        self._per_env_metrics = config.is_mix
        self._to_measure = []
        for env in self._envs:
            check_sense(env.spec.settings)
            table = env.spec.settings.difficulty
            if path := table.file or (saved_difficulty if table.tasks else None):
                difficulty.narrow(env, difficulty.read(path.expanduser(), env))
            if table.tasks and not saved_difficulty:
                self._to_measure.append(env)
        if config.settings.sft.data is not None:
            raise UsageError("the setting sft.data is for `grpohub sft`; remove it to train.")
        self._teacher_tables, self.teacher_sources = find_teachers(config)
        all_have_teachers = len(self._teacher_tables) == len(self._envs)
        self._advantage, self._loss, tables = build_algorithm(config, all_have_teachers)
        self.config = config.updated(tables).updated_per_env(
            lambda spec: {"teacher": self._teacher_tables.get(spec.label, spec.settings.teacher)}
        )
        """The run's settings, with the algorithm's options and the teachers' names filled in."""
        self.epoch_size = sum(len(env.order) for env in self._envs)

    def loss_config(self, settings: Settings) -> LossConfig:
        return build_loss_config(self._loss, settings)

    def policy(self, factory: PolicyFactory, settings: Settings) -> RolloutPolicy:
        return factory.model_policy(settings, settings.sampling.temperature)

    def build(
        self,
        settings: Settings,
        parts: ModelParts,
        weight_sync: WeightSync,
        worker: RolloutWorker,
        stack: ExitStack,
    ) -> BuiltMethod:
        sampling = settings.sampling
        teachers = self._load_teachers(parts)
        loss = self.loss_config(settings)
        if current_rank():
            pickle_for_ranks(loss)
        if settings.kl.weight:
            parts.backend.update_reference()
        measured = []
        for env in self._to_measure:
            measurements = difficulty.measure(env, worker)
            difficulty.narrow(env, measurements)
            measured += measurements
        weight_sync.release_sampler_memory()
        # A batch that starts this many steps early is trained on at most `lag` updates later.
        steps_ahead = sampling.lag // settings.algorithm.updates if sampling.overlap else 0
        tasks, rollouts = schedule_rollouts(
            self._envs, worker, settings, settings.batch.group_size, steps_ahead, stack
        )
        env_losses = {env.label: _env_loss(env.spec.settings, parts.policies) for env in self._envs}
        advantages = Advantages(self._advantage, env_losses, settings.batch)
        advice = {
            env.label: Advice(env.spec.updated({"steps": settings.steps}), self._per_env_metrics)
            for env in self._envs
        }
        method = Grpo(
            rollouts=rollouts,
            advantages=advantages,
            teachers=teachers,
            backend=parts.backend,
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

    def _load_teachers(self, parts: ModelParts) -> Teachers:
        """Environments that name the same teacher share one copy of it."""
        env_settings = {env.label: env.spec.settings for env in self._envs}

        @functools.cache
        def load(name: str) -> Callable[[Groups], Logprobs]:
            max_context = max(
                parts.policies.max_context(env_settings[label]) or 0
                for label, table in self._teacher_tables.items()
                if table.model == name
            )
            return parts.load_teacher(name, self.teacher_sources[name], max_context)

        teachers = {
            label: Teacher(load(table.model), table.weight)
            for label, table in self._teacher_tables.items()
        }
        return Teachers(teachers, self._per_env_metrics)


def _env_loss(settings: Settings, policies: PolicyFactory) -> EnvLossSettings:
    assert settings.rollout.max_turns is not None
    sampled = settings.sampling.max_tokens * settings.rollout.max_turns
    per_episode = min(sampled, policies.max_context(settings) or sampled)
    return EnvLossSettings(per_episode, settings.teacher)
