"""The defaults that depend on other settings."""

import math
from fractions import Fraction

from grpohub.api.env import Env
from grpohub.api.validation import validate
from grpohub.config import schema
from grpohub.config.dicts import SettingsDict
from grpohub.config.schema import Settings
from grpohub.errors import UsageError

DERIVED_KEYS = (
    *("sampling.backend", "sampling.lag", "sampling.max_kl"),
    *("algorithm.correction_high", "eval.temperature"),
)
"""The settings that `with_derived` fills in. Each comes after those that it depends on."""


def with_derived(settings: Settings) -> Settings:
    sampling = settings.sampling
    filled: SettingsDict = {}
    if sampling.urls and "backend" not in sampling.model_fields_set:
        filled["sampling.backend"] = "vllm"
    lag = sampling.lag
    if sampling.overlap and "lag" not in sampling.model_fields_set:
        lag = filled["sampling.lag"] = settings.algorithm.updates
    if sampling.max_kl is None:
        # Weights drift roughly in proportion to the lag, and the KL grows with the drift squared.
        filled["sampling.max_kl"] = 0.05 * (1 + lag) ** 2
    if settings.algorithm.correction_high is None:
        bounds = {"tis": 2.0, "icepop": 5.0}
        filled["algorithm.correction_high"] = bounds.get(settings.algorithm.correction)
    if settings.eval.temperature is None:
        filled["eval.temperature"] = 0.0 if settings.eval.draws == 1 else sampling.temperature
    return settings.updated(filled)


def rollout(settings: Settings, env: Env) -> schema.Rollout:
    """The table `rollout`, with the environment's own limit on turns unless another is given."""
    if env.max_turns is None and settings.rollout.max_turns is None:
        raise UsageError(f"{type(env).__name__}.max_turns must be a number, so that episodes end.")
    values = {"max_turns": env.max_turns, **settings.rollout.model_dump(exclude_none=True)}
    return validate(schema.Rollout, values, "rollout")


def learning_rate(settings: Settings, explicit: SettingsDict) -> float:
    if settings.lora.rank == 0 and explicit.get("optimizer", {}).get("lr") is None:
        # An environment's default learning rate is meant for LoRA, and is far too high here.
        return schema.ALL_WEIGHTS_LR
    return schema.LORA_LR if settings.optimizer.lr is None else settings.optimizer.lr


def steps_for_epochs(
    settings: Settings, epoch_size: int, steps_done: int = 0, tasks_done: int = 0
) -> int:
    """The length of a run that takes `epochs` times this many tasks. Its last batch is full too.

    The steps that a resumed run has done may have had another batch size.
    """
    # The fraction keeps 0.1 epochs of 30 tasks from being a little over 3 tasks.
    tasks = Fraction(str(settings.epochs)) * epoch_size
    return steps_done + math.ceil((tasks - tasks_done) / settings.batch.prompts)
