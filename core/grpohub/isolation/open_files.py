"""Keeping the number of connections within the system's limit on open files."""

import contextlib
import sys

WANTED_LIMITS = (65_536, 10_240)
"""Soft limits to try in turn. macOS may refuse the first, although it reports no hard limit."""
SHARE_FOR_CONNECTIONS = 0.25
"""Of the limit, for sampling and for chat clients each. The rest is left to environments."""


def max_connections() -> int:
    """How many connections may be open at once. It first raises this process's soft limit."""
    return max(1, int(raise_limit() * SHARE_FOR_CONNECTIONS))


def raise_limit() -> int:
    """Raise this process's soft limit on open files, and return it."""
    if sys.platform == "win32":
        return WANTED_LIMITS[-1]
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return WANTED_LIMITS[0]
    for wanted in WANTED_LIMITS:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if limit <= soft:
            break
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return limit
    return soft
