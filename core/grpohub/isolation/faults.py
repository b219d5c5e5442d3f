"""What a plugin did wrong in a call: the error, the checks of its numbers, and the log."""

import logging
import math
import numbers
import reprlib
from typing import Any

from grpohub.secrets.redaction import redact_message

log = logging.getLogger(__name__)

MAX_REWARD = 1e9
"""The largest magnitude of a reward. Weighted, summed and squared, it still fits a float32."""


class Fault(Exception):
    """Plugin code raised, returned the wrong thing, or ran out of time."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(redact_message(message))
        self.timed_out = timed_out


def finite(value: Any, what: str) -> float:
    """A plugin's number as a float. Scalars of numpy and torch count as numbers."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, numbers.Real) or not _is_finite(number):
        raise Fault(f"{what} is {reprlib.repr(value)}, not a finite number")
    return float(number)


def _is_finite(number: numbers.Real) -> bool:
    try:
        return math.isfinite(number)
    except OverflowError:  # An integer may be too large for a float.
        return False


def reward_value(value: Any, what: str) -> float:
    """A plugin's reward as a float, which must be small enough to compute advantages from."""
    reward = finite(value, what)
    if abs(reward) > MAX_REWARD:
        raise Fault(
            f"{what} is {reward:g}, but a reward's magnitude may be at most {MAX_REWARD:,.0f}; "
            "scale it down"
        )
    return reward


class FaultLog:
    """Logs each kind of fault once, with its traceback."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, bool, type]] = set()

    def report(self, culprit: str, fault: Fault) -> str:
        """Log the fault if it is of a new kind, and return it as one line for the episode."""
        kind = (culprit, fault.timed_out, type(fault.__cause__))
        if kind not in self._seen:
            self._seen.add(kind)
            log.warning(
                "%s: %s (shown once)",
                culprit,
                fault,
                exc_info=fault.__cause__,
                extra={"once_per": repr(kind)},
            )
        return f"{culprit}: {fault}"
