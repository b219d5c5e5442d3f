"""A run's length, given as `steps` or as `epochs`."""

import math
from fractions import Fraction

from grpohub.config.layers import Layer
from grpohub.config.schema import Settings
from grpohub.errors import UsageError

_KEYS = ("steps", "epochs")


def check_one_length(layer: Layer) -> None:
    if all(layer.get(key) is not None for key in _KEYS):
        raise UsageError("give a run's length as `steps` or as `epochs`, not both.")


def without_replaced_epochs(earlier: Layer, later: Layer) -> Layer:
    """The earlier layer without its `epochs`, which would otherwise win over later `steps`."""
    if "steps" not in later:
        return earlier
    return {key: value for key, value in earlier.items() if key != "epochs"}


def steps_for_epochs(
    settings: Settings, epoch_size: int, steps_done: int = 0, tasks_done: int = 0
) -> int:
    """The length of a run that takes `epochs` times this many tasks. Its last batch is full too.

    The steps that a resumed run has done may have had another batch size.
    """
    # The fraction keeps 0.1 epochs of 30 tasks from being a little over 3 tasks.
    tasks = Fraction(str(settings.epochs)) * epoch_size
    return steps_done + math.ceil((tasks - tasks_done) / settings.batch.prompts)
