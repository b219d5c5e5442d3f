"""What running code in a jail gives."""

from dataclasses import dataclass

MAX_OUTPUT = 2**23
"""The limit on stdout, and on stderr, in bytes."""
KILLED = 137


@dataclass(frozen=True)
class SandboxResult:
    """What the code wrote, and how it ended."""

    stdout: str
    stderr: str
    exit_code: int
    """128 plus the signal's number if it was killed: 137 at the limit on time or output."""
    timed_out: bool


def result_of(stdout: bytes, stderr: bytes, exit_code: int, timed_out: bool) -> SandboxResult:
    """The result of code that was killed if its output passed the limit."""
    flooded = max(len(stdout), len(stderr)) > MAX_OUTPUT
    note = f"\nKilled: the output passed the limit of {MAX_OUTPUT:,} bytes.\n"
    return SandboxResult(
        stdout=_as_text(stdout),
        stderr=_as_text(stderr) + (note if flooded else ""),
        exit_code=KILLED if timed_out or flooded else exit_code,
        timed_out=timed_out,
    )


def _as_text(output: bytes) -> str:
    return output[:MAX_OUTPUT].decode(errors="replace")
