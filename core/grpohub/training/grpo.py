"""A step of GRPO: roll out groups, compute their advantages, and update the policy."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grpohub.backends.protocol import Groups, LossConfig, TrainingBackend
from grpohub.config import schema
from grpohub.evaluation.metrics import Metrics, by_env, means, rollout_metrics
from grpohub.rollout.scheduler import RolloutScheduler
from grpohub.runs.folder import RunFolder
from grpohub.training.advice import Advice
from grpohub.training.batch import Advantages, TrainingGroup, minibatches, with_field
from grpohub.training.health import HealthChecks
from grpohub.training.loop import Step
from grpohub.training.teachers import Teachers
from grpohub.training.weight_sync import WeightSync


@dataclass
class Grpo:
    rollouts: RolloutScheduler
    advantages: Advantages
    teachers: Teachers
    backend: TrainingBackend
    loss: LossConfig
    weight_sync: WeightSync
    health: HealthChecks
    advice: Mapping[str, Advice]
    """For each environment that is trained on, by label."""
    batch_settings: schema.Batch
    algorithm: schema.Algorithm
    kl: schema.Kl
    per_env_metrics: bool

    def train_step(self, step: Step, folder: RunFolder) -> None:
        timers_before = self.rollouts.timers()

        # Sample and score a group of episodes for each task, and compare them within their group.
        batch = self.advantages.compute(self.rollouts.next_batch(step.number))
        metrics: Metrics = {}
        if self.batch_settings.refill:
            batch = self._refill(batch)
            metrics["groups/surplus"] = self.rollouts.end_step()
        self.weight_sync.release_sampler_memory()
        metrics |= self._record(step.number, batch, folder)
        self.health.check_batch(batch)
        lag = self.health.check_lag(batch, self.backend.version)

        # Add what the loss needs besides the advantages.
        training_began = time.perf_counter()
        groups, teacher_metrics = self.teachers.add_advantages([g for g in batch if g.kept])
        groups = self._add_logprobs(groups)

        # Update the policy, unless its log-probs show that the sampler had other weights.
        updates: list[Metrics] = []
        sampler_kl = None
        for minibatch in minibatches(groups, self.algorithm.minibatches, self.algorithm.epochs):
            loss_metrics = self.backend.forward_backward(minibatch, self.loss)
            if not updates:
                sampler_kl = loss_metrics["staleness/kl"] if groups else self._sampler_kl(batch)
                self.health.check_sampler_kl(sampler_kl)
            step.begin_update()
            updates.append(loss_metrics | self.backend.optim_step(step.progress))
            self.weight_sync.record_version()
        if self.kl.refresh and step.number % self.kl.refresh == 0:
            self.backend.update_reference()

        metrics |= teacher_metrics | means(updates) | self.backend.staleness_metrics()
        metrics["staleness/kl"] = sampler_kl
        metrics["tokens/trained"] = sum(update["tokens/trained"] for update in updates)
        metrics["staleness/lag"] = lag
        metrics["time/learn"] = time.perf_counter() - training_began
        for key, seconds in self.rollouts.timers().items():
            metrics[key] = max(0.0, seconds - timers_before[key])
        step.commit(metrics)
        self.weight_sync.sync()

    def _refill(self, batch: list[TrainingGroup]) -> list[TrainingGroup]:
        """Add groups in place of the dropped ones, as DAPO's dynamic sampling does."""
        for rounds_left in range(self.batch_settings.max_refills, 0, -1):
            kept = sum(group.kept for group in batch)
            missing = self.batch_settings.prompts - kept
            if not missing:
                break
            # Starting all the groups that will probably be needed saves waiting for them in turn.
            share_kept = (kept + 1) / (len(batch) + 2)
            expected = min(math.ceil(missing / share_kept), missing * rounds_left)
            batch = batch + self.advantages.compute(self.rollouts.refill(missing, expected))
        return batch

    def _add_logprobs(self, groups: Groups) -> Groups:
        """Each of these forward passes runs only if the loss needs it."""
        temperature = self.loss.temperature
        if self.algorithm.correction != "none" and self.algorithm.updates > 1:
            before_updates = self.backend.logprobs(groups, temperature)
            groups = with_field(groups, "start_logprobs", before_updates)
        if self.kl.weight:
            reference = self.backend.logprobs(groups, temperature, reference=True)
            groups = with_field(groups, "ref_logprobs", reference)
        return groups

    def _sampler_kl(self, batch: Sequence[TrainingGroup]) -> float | None:
        """The KL between sampler and trainer on one episode, for a step that trains on none."""
        import torch

        from grpohub.algorithm.diagnostics import k3

        sample = next((sample for group in batch for sample in group.samples), None)
        if sample is None:
            return None
        ((logprobs,),) = self.backend.logprobs([[sample]], self.loss.temperature)
        return float(k3(torch.tensor(logprobs) - torch.tensor(sample.logprobs)).mean())

    def _record(self, step: int, batch: Sequence[TrainingGroup], folder: RunFolder) -> Metrics:
        """Write the episodes to the run folder, and return their metrics."""
        env_metrics = {}
        for label, advice in self.advice.items():
            if groups := [group for group in batch if group.env == label]:
                env_metrics[label] = _batch_metrics(groups)
                advice.observe(groups, env_metrics[label])
        folder.add_episodes(
            step,
            [(group.env, group.episodes) for group in batch],
            [group.advantages for group in batch],
            [[trajectory.versions for trajectory in group.trajectories] for group in batch],
        )
        if self.per_env_metrics:
            return _batch_metrics(batch) | by_env(env_metrics)
        (metrics,) = env_metrics.values()
        return metrics


def _batch_metrics(groups: Sequence[TrainingGroup]) -> Metrics:
    dropped = sum(not group.kept for group in groups)
    return rollout_metrics(groups) | {"groups/played": len(groups), "groups/dropped": dropped}
