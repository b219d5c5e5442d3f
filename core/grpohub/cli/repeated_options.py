"""Noticing an option that is given twice, where using only the last could mislead."""

import logging
from collections import Counter
from typing import Any

from typer.core import TyperCommand

from grpohub.api.errors import UsageError

log = logging.getLogger(__name__)

_COMPARE = "grpohub compare ENV --model A --model B"
ADVICE = {
    "--model": f"To compare two models: {_COMPARE}",
    "--url": f"To compare two endpoints: {_COMPARE} --url URL_A --url URL_B",
    "--config": "To use both, put the settings in one file.",
    "--data": "To use both, join the files into one.",
}
"""The options that name an input. With others, such as --steps, the last one wins silently."""


class CheckedCommand(TyperCommand):
    """A command that says so when it gets one of those options twice and uses only one."""

    # The context's class is click's or typer's own copy of it, depending on typer's version.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        counts = Counter(option.opts[0] for option in occurrences if not option.multiple)
        for flag, advice in ADVICE.items():
            if counts[flag] < 2:
                continue
            problem = f"{self.name} takes one {flag}, but got {counts[flag]}"
            # One score would pass for a comparison. Elsewhere, scripts override a default this way.
            if (self.name, flag) == ("eval", "--model"):
                raise UsageError(f"{problem}. {advice}")
            log.warning("%s, so it uses the last. %s", problem, advice)
        return super().parse_args(ctx, args)
