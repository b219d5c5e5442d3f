"""Refusing an input that is given twice, because using only the last would drop the first."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from grpohub.errors import UsageError

_COMPARE = "grpohub compare ENV --model A --model B"
ADVICE = {
    "--model": f"To compare two models: {_COMPARE}",
    "--url": f"To compare two endpoints: {_COMPARE} --url URL_A --url URL_B",
    "--config": "To use both, put the settings in one file.",
    "--data": "To use both, join the files into one.",
}
"""The options that name an input. With others, such as --steps, the last one wins."""


class CheckedCommand(TyperCommand):
    """A command that refuses a second value for one of those options."""

    # The context's class is click's or typer's own copy of it, depending on typer's version.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        counts = Counter(option.opts[0] for option in occurrences if not option.multiple)
        for flag, advice in ADVICE.items():
            if counts[flag] > 1:
                raise UsageError(f"{self.name} takes one {flag}, but got {counts[flag]}. {advice}")
        return super().parse_args(ctx, args)
