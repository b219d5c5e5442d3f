"""When a run saves checkpoints, and which of them it keeps."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.runs import checkpoints

LORA_EVERY = 10
ALL_WEIGHTS_EVERY = 50
ALL_WEIGHTS_KEEP = 2


class Retention(NamedTuple):
    """`checkpoint.every` and `checkpoint.keep`, with `auto` decided."""

    every: int
    newest: int | None
    """How many of the newest are kept. With None, older ones are kept at doubling distances."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        every = settings.checkpoint.every
        keep = settings.checkpoint.keep
        if settings.lora.rank:
            return cls(LORA_EVERY if every == "auto" else every, None if keep == "auto" else keep)
        return cls(
            ALL_WEIGHTS_EVERY if every == "auto" else every,
            ALL_WEIGHTS_KEEP if keep == "auto" else keep,
        )

    def kept(self, run: Path, with_bests: bool) -> set[Path]:
        """The checkpoints to keep, besides the run's best."""
        found = checkpoints.every(run)
        if self.newest is not None:
            return set(found[-self.newest :])
        steps = at_doubling_distances(list(map(checkpoints.step_of, found)), self.every)
        chosen = {path for path in found if checkpoints.step_of(path) in steps}
        # A run that goes back to a checkpoint gets back the best that it had then.
        return with_their_bests(run, chosen) if with_bests else chosen


def at_doubling_distances(steps: Sequence[int], every: int) -> set[int]:
    """The last of these ascending steps, and the first in each block of the run.

    A block is 1, 2, 4, ... times `every` steps long, starts at a multiple of its length, and is as
    long as it can be while it ends at least that length before the last step. As a run grows,
    blocks only merge, so no step is dropped that a later pruning would have kept.
    """
    interval = max(every, 1)
    firsts: dict[int, int] = {}
    for step in steps:
        firsts.setdefault(_block_start(step // interval, steps[-1] // interval), step)
    return {*firsts.values(), *steps[-1:]}


def _block_start(position: int, last: int) -> int:
    start = position
    length = 2
    while (wider := position - position % length) + 2 * length <= last:
        start = wider
        length *= 2
    return start


def with_their_bests(run: Path, chosen: Iterable[Path]) -> set[Path]:
    """These checkpoints, and those of the run that their states name as best."""
    paths = set(chosen)
    for checkpoint in list(paths):
        # A damaged state names none.
        with suppress(UsageError):
            training = checkpoints.read_state(checkpoint).training
            bests = filter(None, (training.best, *training.earlier_bests))
            paths |= {checkpoints.path_of(run, best.step) for best in bests}
    return set(filter(Path.exists, paths))
