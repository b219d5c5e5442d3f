"""Validating settings: each by itself, and whether they make sense together."""

from collections.abc import Iterator, Mapping
from typing import Any

from grpohub.api.validation import validate
from grpohub.config import limits, schema
from grpohub.config.schema import Settings
from grpohub.config.trl_names import trl_hint
from grpohub.errors import UsageError


def validate_settings(values: Mapping[str, Any], flag_texts: Mapping[str, str]) -> Settings:
    """The settings, or an error that names a wrong key, with a hint if it is one of TRL's."""
    return validate(Settings, values, "", flag_texts, _hint_for_key)


def _hint_for_key(key: str) -> str | None:
    table, _, name = key.rpartition(".")
    # In that table these are more likely slips for optimizer.betas and optimizer.eps.
    if table == "optimizer" and name in ("beta", "epsilon"):
        return None
    return trl_hint(name)


def check_episode_counts(settings: Settings) -> None:
    group = {"batch.group_size": settings.batch.group_size}
    step = {"batch.prompts": settings.batch.prompts, **group}
    limits.check_episode_count(step)
    if settings.sampling.overlap:
        steps_ahead = min(settings.sampling.lag // settings.algorithm.updates, settings.steps)
        limits.check_episode_count({**step, "the steps of sampling.lag": steps_ahead})
    measured = {"difficulty.tasks": settings.difficulty.tasks, **group}
    limits.check_episode_count(measured, limits.MAX_MEASURED_EPISODES)


def check_sense(settings: Settings) -> None:
    """Refuse settings of GRPO that are each valid, but contradict each other or do nothing."""
    if reasons := list(_objections(settings)):
        raise UsageError(" ".join(reasons))


def _objections(settings: Settings) -> Iterator[str]:
    batch = settings.batch
    algorithm = settings.algorithm
    difficulty = settings.difficulty
    teacher = settings.teacher
    if algorithm.minibatches > batch.prompts:
        yield (
            f"algorithm.minibatches = {algorithm.minibatches} cannot divide a batch of "
            f"{batch.prompts} groups; lower it, or raise batch.prompts."
        )
    if settings.sampling.overlap and settings.sampling.lag < algorithm.updates:
        yield (
            f"with sampling.overlap, rollouts are at least one step old, which sampling.lag = "
            f"{settings.sampling.lag} forbids; make it {algorithm.updates} or more."
        )
    if batch.refill and not batch.drop:
        yield "batch.refill replaces dropped groups, but batch.drop is off; change one of them."
    if settings.eval.patience and not settings.eval.every:
        yield "eval.patience counts evaluations, which eval.every = 0 turns off."
    if settings.kl.refresh and not settings.kl.weight:
        yield "kl.refresh does nothing while kl.weight is 0; set a weight, such as 0.04."
    high = algorithm.correction_high
    if algorithm.correction == "none" and high is not None:
        yield "algorithm.correction_high does nothing until algorithm.correction is set."
    if (
        algorithm.correction != "icepop"
        and algorithm.correction_low != schema.Algorithm().correction_low
    ):
        yield "algorithm.correction_low does nothing unless algorithm.correction is icepop."
    if not batch.refill and batch.max_refills != schema.Batch().max_refills:
        yield "batch.max_refills does nothing unless batch.refill is on."
    low = algorithm.correction_low if algorithm.correction == "icepop" else 0
    if high is not None and not low <= 1 <= high:
        yield "algorithm.correction_low and correction_high must lie on either side of 1."
    if teacher.model is None and teacher != schema.Teacher():
        yield "the weights under `teacher` do nothing without teacher.model."
    if settings.epochs and difficulty.tasks:
        yield (
            "with difficulty.tasks, the size of an epoch is unknown until the tasks are measured; "
            "give `steps` in place of `epochs`, or an earlier run's measurements as "
            "difficulty.file."
        )
    if difficulty.tasks and difficulty.file:
        yield "give difficulty.tasks to measure, or difficulty.file to read, not both."
    if not (difficulty.tasks or difficulty.file) and difficulty != schema.Difficulty():
        yield "a range under `difficulty` needs difficulty.tasks or difficulty.file."
    if difficulty.above >= difficulty.below:
        yield "difficulty.above must be less than difficulty.below."
