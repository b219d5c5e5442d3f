"""A process's peak memory."""

import resource
import sys


def peak_bytes() -> int:
    """The most that this process has had resident, mapped files included."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
