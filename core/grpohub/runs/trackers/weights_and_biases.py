"""The tracker for Weights & Biases."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from grpohub.runs.trackers.completions import COLUMNS, Episodes, completions, require


class WeightsAndBiases:
    """Sends curves, and a table of `rows` completions. The key comes from `wandb login`."""

    def __init__(
        self,
        project: str = "grpohub",
        entity: str | None = None,
        mode: Literal["online", "offline"] | None = None,
        every: PositiveInt = 10,
        rows: NonNegativeInt = 16,
    ) -> None:
        require("wandb")
        self._options: dict[str, Any] = {"project": project, "entity": entity, "mode": mode}
        self._every = every
        self._rows = rows

    def start(self, run: Path, settings: Mapping[str, Any], step: int) -> None:
        import wandb

        # The id stays the same when a run is resumed, and differs between runs.
        identity = (run / "run.json").read_bytes() + run.resolve().name.encode(errors="replace")
        self._run = wandb.init(
            **self._options,
            id=hashlib.sha256(identity).hexdigest()[:16],
            resume="allow",
            name=run.resolve().name,
            dir=run,
            config=dict(settings),
            # W&B's system metadata includes the command line, which may hold a secret.
            settings=wandb.Settings(console="off", x_disable_meta=True, quiet=True),
        )
        # W&B's own step counter cannot go back to a checkpoint's step.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, Any], episodes: Episodes) -> None:
        import wandb

        values = {name: value for name, value in metrics.items() if value is not None}
        due = step == 1 or step % self._every == 0
        if due and (rows := completions(episodes, self._rows)):
            values["completions"] = wandb.Table(columns=list(COLUMNS), data=rows)
        self._run.log(values)

    def close(self) -> None:
        self._run.finish()
