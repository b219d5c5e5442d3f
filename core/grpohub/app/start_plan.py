"""Planning a run's memory before its weights load: sharding, checkpointing, and refusal."""

import logging
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from grpohub.app.grpo_builder import GrpoBuilder
from grpohub.app.sft_builder import SftBuilder
from grpohub.backends.build import has_local_weights
from grpohub.config.run_config import RunConfig
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.memory.advice import advice_lines, advise, layout_advice
from grpohub.memory.hardware import find_hardware
from grpohub.memory.lengths import guess_lengths, with_example
from grpohub.memory.planner import Planner, read_planner
from grpohub.memory.refusal import why_refused
from grpohub.memory.token_counter import TokenCounter
from grpohub.model.loading import seeded
from grpohub.rollout.environments import EnvTasks
from grpohub.rollout.episode import Rollout
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)

_SFT_SETTINGS = {"batch.group_size": 1, "algorithm.minibatches": 1, "kl.weight": 0}
"""SFT trains on one example for each prompt, in one update and without a KL reference."""


def plan_memory(
    config: RunConfig,
    source: Source,
    builder: GrpoBuilder | SftBuilder,
    first_rollouts: Mapping[EnvTasks, Rollout],
) -> Settings:
    """Returns the settings with sharding and activation checkpointing decided, or refuses the run.

    Where no plan can be made, the settings are returned unchanged. `auto` then means no
    checkpointing, and sharding only if all weights train.
    """
    settings = config.settings
    # Only a plugin's own code can build its model, and that code may load weights or keep state.
    if not has_local_weights(settings) or source.factory is not None:
        return settings
    try:
        with _keeping_random_state():
            planner = _read_planner(config, source, builder, first_rollouts)
            reason = why_refused(planner)
        advice = [*advice_lines(advise(planner)), layout_advice(planner)] if reason else []
    except UsageError:
        # The run reports a wrong model, device or setting in its own words, when it gets there.
        log.debug("No memory plan could be made.", exc_info=True)
        return settings
    except Exception as error:
        log.info("No memory plan could be made (%r), so the run starts without one.", error)
        return settings
    if reason:
        raise UsageError("\n".join([f"this run cannot fit in memory: {reason}.", *advice]))
    for line in planner.reasons:
        log.info("%s", line)
    return settings.updated(planner.decisions)


def _read_planner(
    config: RunConfig,
    source: Source,
    builder: GrpoBuilder | SftBuilder,
    first_rollouts: Mapping[EnvTasks, Rollout],
) -> Planner:
    hardware = find_hardware(config.settings, None)
    count = TokenCounter(source, config.settings.vision.max_pixels)
    guessed = {
        env: guess_lengths(env.spec.settings, env.order, first, count)
        for env, first in first_rollouts.items()
        if env.spec.weight
    }
    if isinstance(builder, GrpoBuilder):
        teachers = [each for each in builder.teacher_sources.values() if each.factory is None]
        return read_planner(config, source, hardware, list(guessed.values()), teachers)
    if builder.conversations is not None:
        examples = dict.fromkeys(guessed, builder.conversations.longest())
    else:
        examples = {env: episode.messages for env, episode in builder.first_solved.items()}
    lengths = [with_example(guessed[env], example, count) for env, example in examples.items()]
    sft_config = config.updated(_SFT_SETTINGS)
    return read_planner(sft_config, source, hardware, lengths, teacher_sources=(), is_sft=True)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Making a lazy task or building a model may use the global generators that the run uses."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with seeded(0):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
