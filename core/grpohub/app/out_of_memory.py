"""Adding the advice of `grpohub plan` to an out-of-memory error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from grpohub.config.run_config import RunConfig
from grpohub.errors import RunError
from grpohub.model.memory import OutOfMemory
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)


@contextmanager
def advising_on_memory(config: RunConfig, source: Source) -> Iterator[None]:
    try:
        yield
    except OutOfMemory as error:
        try:
            lines = _advice(config, source)
        except Exception:
            # Memory is short, and whatever stops the plan must not hide the run's own error.
            log.debug("No memory plan could be made.", exc_info=True)
            raise error from error.__cause__
        raise RunError("\n".join([str(error), *lines])) from error


def _advice(config: RunConfig, source: Source) -> list[str]:
    from grpohub.memory.advice import advice_lines, advise, layout_advice
    from grpohub.memory.hardware import GB
    from grpohub.memory.planner import make_planner

    planner = make_planner(config, source=source)
    estimate = planner.estimate()
    lines = [
        f"`grpohub plan` estimates {estimate.total / GB:.2f} GB for this run, of the device's "
        f"{estimate.capacity / GB:.2f} GB."
    ]
    if estimate.fits:
        lines.append("So other processes may hold memory, or episodes be longer than it assumes.")
    lines += advice_lines(advise(planner), with_combination=not estimate.fits)
    return [*lines, layout_advice(planner)]
