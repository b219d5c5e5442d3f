"""Loading a run's model, and building the rollout worker that samples from it."""

from contextlib import ExitStack

from grpohub.app.out_of_memory import advising_on_memory
from grpohub.app.preparing import PreparedRun
from grpohub.backends.build import build_for_training
from grpohub.backends.distributed import Coordinator
from grpohub.backends.protocol import ModelParts
from grpohub.chat.token_history import TokenHistory
from grpohub.config.run_config import RunConfig
from grpohub.errors import within
from grpohub.rollout.episode import reset_only
from grpohub.rollout.model_policies import PolicyFactory
from grpohub.rollout.worker import RolloutWorker


def load_model(
    run: PreparedRun, coordinator: Coordinator | None, stack: ExitStack
) -> tuple[RunConfig, ModelParts]:
    """The settings with their last defaults filled in, and the training backend and the sampler."""
    config = run.config
    first_rollouts = {
        tasks: reset_only(env.config, tasks.order.task(0))
        for tasks, env in zip(run.tasks, run.workers.envs, strict=True)
    }
    for rollout in first_rollouts.values():
        if rollout.server_error:
            raise rollout.server_error
    if run.command == "train":
        stack.enter_context(advising_on_memory(config, run.source))

    # This imports transformers, which takes seconds.
    from grpohub.app.start_plan import plan_memory

    # The run's own settings keep `auto`, so that a resume decides anew for the device that it has.
    settings = plan_memory(config, run.source, run.builder, first_rollouts)
    env_settings = [spec.settings for spec in config.envs]
    loss = run.builder.loss_config(settings)
    parts = build_for_training(
        settings,
        env_settings,
        run.source,
        loss,
        coordinator,
        stack,
        samples_rollouts=run.command == "train",
    )
    # A template that refuses a first prompt must do so before the run's folder is made.
    for rollout in first_rollouts.values():
        if rollout.stop is None:
            with within(f"task {rollout.task.id!r}"):
                TokenHistory(parts.policies.chat, rollout.tools).prompt(rollout.messages)
    config = config.updated(parts.defaults).updated_per_env(
        lambda spec: {"rollout.max_context": parts.policies.max_context(spec.settings)}
    )
    return config, parts


def build_worker(run: PreparedRun, policies: PolicyFactory) -> RolloutWorker:
    """The run's one worker, which serves both training and evaluation."""
    specs = run.config.envs
    training = {spec.label: run.builder.policy(policies, spec.settings) for spec in specs}
    temperature = run.config.settings.eval.temperature or 0.0
    held_out = {spec.label: policies.model_policy(spec.settings, temperature) for spec in specs}
    return run.workers.build({"train": training, "eval": held_out})
