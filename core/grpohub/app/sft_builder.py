"""Building SFT in two stages, so that a mistake shows before the model loads."""

import glob
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from grpohub.api.tool_env import ToolEnv
from grpohub.app.conversations import pinned_commits, read_conversations
from grpohub.app.methods import BuiltMethod, schedule_rollouts
from grpohub.backends.protocol import LossConfig, ModelParts
from grpohub.config.run_config import RunConfig
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.rollout.environments import EnvTasks, build_rollout_env
from grpohub.rollout.episode import reset_only
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.rollout.policies import SolvePolicy
from grpohub.rollout.tasks import Shuffle
from grpohub.rollout.turn import RolloutPolicy
from grpohub.rollout.worker import RolloutWorker, run_tasks
from grpohub.training.sft import (
    Examples,
    FileExamples,
    Sft,
    SolvedExamples,
    negative_log_likelihood,
)
from grpohub.training.weight_sync import WeightSync
from grpohub.types.episode import Episode
from grpohub.types.model_source import Source
from grpohub.types.tool_descriptions import ToolSchemas


class SftBuilder:
    """Validates SFT's settings and data on construction, before any model is loaded."""

    def __init__(self, config: RunConfig, envs: Sequence[EnvTasks]) -> None:
        self._envs = envs = [env for env in envs if env.spec.weight]
        self.teacher_sources: dict[str, Source] = {}
        sft = config.settings.sft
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
        self.config = config.updated({"sft": sft})
        self.conversations = read_conversations(path, sft.version, sft.commits) if path else None
        tasks = sum(len(env.order) for env in envs)
        self.epoch_size = tasks if self.conversations is None else len(self.conversations)
        self.first_solved: dict[EnvTasks, Episode] = {}
        if self.conversations is None:
            # One episode shows whether an environment has a `solve`.
            for env in envs:
                unscored = build_rollout_env(env.spec, scored=False)
                (group,) = run_tasks(unscored, SolvePolicy(), [env.order.task(0)])
                self.first_solved[env] = group.episodes[0]

    def loss_config(self, settings: Settings) -> LossConfig:
        from grpohub.algorithm.objective import Objective, per_token

        return LossConfig(Objective(per_token(negative_log_likelihood)))

    def policy(self, factory: PolicyFactory, settings: Settings) -> RolloutPolicy:
        return factory.demonstration_policy(settings)

    def build(
        self,
        settings: Settings,
        parts: ModelParts,
        weight_sync: WeightSync,
        worker: RolloutWorker,
        stack: ExitStack,
    ) -> BuiltMethod:
        tasks, rollouts = schedule_rollouts(self._envs, worker, settings, 1, 0, stack)
        examples: Examples = SolvedExamples(rollouts)
        if self.conversations is not None:
            spec = self._envs[0].spec
            examples = FileExamples(
                conversations=self.conversations,
                order=Shuffle(len(self.conversations), settings.seed, "sft"),
                batch_size=settings.batch.prompts,
                chat=parts.policies.chat,
                max_context=parts.policies.max_context(spec.settings) or sys.maxsize,
                system=spec.settings.chat.system,
                tools=_tools_for_a_file(self._envs[0]),
            )
            examples.check_lengths(settings.steps * settings.batch.prompts)
        loss = self.loss_config(settings)
        states: dict[str, dict[str, Any]] = {env.label: {} for env in self._envs}
        return BuiltMethod(Sft(examples, parts.backend, loss, weight_sync), tasks, states)


def _tools_for_a_file(tasks: EnvTasks) -> ToolSchemas:
    """The environment's tools. Its MCP servers may depend on a task, so the first one decides."""
    env = tasks.spec.env
    if not isinstance(env, ToolEnv):
        return getattr(env, "tool_schemas", ())
    first = reset_only(build_rollout_env(tasks.spec, scored=False).config, tasks.order.task(0))
    if first.server_error:
        raise first.server_error
    return first.tools or env.tool_schemas
