"""The tracker for TensorBoard."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from grpohub.runs.trackers.completions import COLUMNS, Episodes, completions, require


class TensorBoard:
    """Writes curves to the run's folder `tensorboard`, and a table of `rows` completions."""

    def __init__(self, every: PositiveInt = 10, rows: NonNegativeInt = 16) -> None:
        require("tensorboard")
        self._every = every
        self._rows = rows

    def start(self, run: Path, settings: Mapping[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` lets the steps that a resumed run repeats replace the earlier ones.
        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=step, flush_secs=10)

    def log(self, step: int, metrics: Mapping[str, Any], episodes: Episodes) -> None:
        for name, value in metrics.items():
            if value is not None and name != "step":
                self._writer.add_scalar(name, value, step)
        due = step == 1 or step % self._every == 0
        if due and (rows := completions(episodes, self._rows)):
            # TensorBoard reads text as Markdown, but leaves a block of HTML alone.
            cells = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in (COLUMNS, *rows))
            table = "".join(f"<tr>{row}</tr>" for row in cells)
            self._writer.add_text("completions", f"<table>{table}</table>", step)

    def close(self) -> None:
        self._writer.close()


def _text(cell: object) -> str:
    return "<br>".join(html.escape(str(cell)).splitlines())
