"""Building the advantage and the loss that the settings name."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from grpohub.backends.protocol import LossConfig
from grpohub.config.run_config import RunConfig
from grpohub.config.schema import Settings
from grpohub.errors import UsageError, blame
from grpohub.registry.files import absolute, label_of
from grpohub.registry.parts import ADVANTAGE_INPUTS, Advantage, bind, check_options

log = logging.getLogger(__name__)


def build_algorithm(
    config: RunConfig, all_have_teachers: bool
) -> tuple[Advantage, Callable[..., Any], dict[str, Any]]:
    """The advantage, the loss, and their settings with every option filled in.

    If every environment has a teacher, the advantage need not give a signal.
    """
    chosen = config.settings.algorithm
    function, advantages = _chosen(config, "advantages", chosen.advantage, ADVANTAGE_INPUTS)
    advantage = Advantage(chosen.advantage, function)
    has_no_groups = config.settings.batch.group_size == 1
    if has_no_groups and not (all_have_teachers or _works_without_groups(advantage)):
        raise UsageError(
            f"the advantage {chosen.advantage!r} compares episodes of one task, so nothing can be "
            "learned with batch.group_size = 1; make it 2 or more, or "
            "--set algorithm.advantage=running-baseline."
        )
    loss, losses = _chosen(config, "losses", chosen.loss)
    names = chosen.model_copy(
        update={"advantage": absolute(chosen.advantage), "loss": absolute(chosen.loss)}
    )
    return advantage, loss, {"algorithm": names, "advantages": advantages, "losses": losses}


def build_loss_config(loss: Callable[..., Any], settings: Settings) -> LossConfig:
    """The loss with the terms that go with any: the correction, the KL penalty and the entropy."""
    from grpohub.algorithm.objective import CORRECTIONS, Objective

    algorithm = settings.algorithm
    correction = None
    if algorithm.correction != "none":
        bounds: dict[str, Any] = {
            "low": algorithm.correction_low,
            "high": algorithm.correction_high,
        }
        correction = functools.partial(CORRECTIONS[algorithm.correction], **bounds)
    ppo = settings.losses.get("ppo", {})
    return LossConfig(
        objective=Objective(loss, correction, settings.kl.weight, algorithm.entropy_bonus),
        temperature=settings.sampling.temperature,
        average=algorithm.average,
        clip_range=(ppo.get("low", 0.2), ppo.get("high", 0.2)),
    )


def _chosen(
    config: RunConfig, kind: str, name: str, supplied: Sequence[str] = ()
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Tables for parts that were not chosen are checked too, so that a typo cannot hide there."""
    label = label_of(name)
    tables = getattr(config.settings, kind)
    parts = {label: config.scope.find(kind, name)}
    parts |= {other: config.scope.find(kind, other) for other in tables if other != label}
    options = {
        key: check_options(
            part, tables.get(key, {}), f"{kind}.{key}", config.request.flag_texts, supplied
        )
        for key, part in parts.items()
    }
    for other in config.request.flags.get(kind, {}).keys() - {label}:
        log.warning("The options under %s.%s do nothing, since %r is in use.", kind, other, label)
    return bind(parts[label], options[label], f"{kind}.{label}"), {label: options[label]}


def _works_without_groups(advantage: Advantage) -> bool:
    if advantage.takes("episodes"):
        return True
    state: dict[str, Any] = {}
    with blame(f"the advantage {advantage.name!r} fails on a group of one"):
        return any(advantage([reward], state=state).any() for reward in (0.0, 1.0, -1.0, 1e9, -1e9))
