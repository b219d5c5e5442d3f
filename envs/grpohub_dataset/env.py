"""One prompt and one answer for each row."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import pydantic

import grpohub as gh
from grpohub_dataset.columns import ColumnNames
from grpohub_dataset.readers import read
from grpohub_dataset.task_table import TaskTable


class Dataset(gh.SingleTurnEnv):
    """Answer the prompts of a CSV, TSV, JSON, JSON Lines or Parquet file, or of a hub dataset.

    A prompt is held out by a hash of its text, so it stays on its side when rows move or are added.
    """

    class Config(gh.EnvConfig):
        path: str
        """The file, or the name of a dataset on the Hugging Face hub."""
        prompt: str = pydantic.Field("prompt", min_length=1)
        """The column of prompts, which are text or chat messages. Letter case does not matter."""
        answer: str = "answer"
        """The column of answers. Empty, if there is none."""
        held_out: float = pydantic.Field(0.1, gt=0, lt=1)
        """The share of prompts to evaluate on, unless `eval_path` or `eval_split` gives them."""
        eval_path: str | None = None
        """Another file or dataset, to evaluate on."""
        subset: str | None = None
        """The subset of a hub dataset that has several."""
        split: str = "train"
        """The split of a hub dataset to train on."""
        eval_split: str | None = None
        """The split of a hub dataset to evaluate on."""

        @pydantic.field_validator("path", "eval_path")
        @classmethod
        def _make_absolute(cls, name: str | None) -> str | None:
            path = Path(name or "").expanduser()
            return str(path.absolute()) if name and path.exists() else name

        @pydantic.model_validator(mode="after")
        def _splits_are_of_the_hub(self) -> Self:
            trains = self.subset or self.split != "train"
            for chosen, name in (
                (trains, self.path),
                (self.eval_split, self.eval_path or self.path),
            ):
                if chosen and Path(name).is_file():
                    raise ValueError("subset, split and eval_split are for hub datasets, not files")
            return self

    config: Config
    rewards = {"exact-match": 1.0}

    @classmethod
    def load(cls, config: Config) -> dict[str, Sequence[gh.Task]]:
        wanted = ColumnNames(config.prompt, config.answer)
        train = TaskTable(
            config.path, read(config.path, wanted, config.subset, config.split), wanted
        )
        if not (config.eval_path or config.eval_split):
            return train.split(config.held_out)
        name = config.eval_path or config.path
        other = TaskTable(
            name, read(name, wanted, config.subset, config.eval_split or "train"), wanted
        )
        return {"train": train.without(other), "eval": other.everything()}

    def tasks(self, split: str) -> Sequence[gh.Task]:
        return self.shared[split]

    def provenance(self) -> Mapping[str, str | float]:
        return {f"{split}_tasks": len(tasks) for split, tasks in self.shared.items()}
