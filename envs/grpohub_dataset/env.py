"""One prompt and one answer for each row."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import grpohub as gh
from grpohub_dataset.conversations import StoredConversations
from grpohub_dataset.options import Options
from grpohub_dataset.splits import Splits
from grpohub_dataset.tools import read_tools

log = logging.getLogger("grpohub.dataset")


class Dataset(gh.SingleTurnEnv):
    """Answer the prompts of a CSV, JSON, JSON Lines, Parquet or Excel file, or of a hub dataset.

    A prompt is held out by a hash of its text and pictures, so it stays on its side when rows move
    or are added.
    """

    Config = Options
    config: Options
    rewards = {"exact-match": 1.0}
    _told_of_share = False

    def __init__(self, config: Options | None = None) -> None:
        super().__init__(config)
        if isinstance(self.config.answer, tuple):
            self.rewards = {"json-fields": 1.0}

    @cached_property
    def defaults(self) -> Mapping[str, Any]:  # type: ignore[override]
        """Whoever asks for a whole file does not want the usual sample of it."""
        return {"eval.tasks": len(self.shared["eval"])} if self.config.only_evaluates else {}

    @classmethod
    def load(cls, config: Options) -> Splits:
        return Splits(config)

    def tasks(self, split: str) -> Sequence[gh.Task]:
        if split == "eval":
            self._tell_of_share()
        return self.shared[split]

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """The tools of the task's row. The model may call them in its reply, and none runs."""
        row = self.task.data if hasattr(self, "task") else {}
        column = self.config.column_names.tools_column(row)
        return [] if column is None else read_tools(column, row[column])

    def conversations(self, as_json: Callable[[str, dict[str, Any]], bytes]) -> StoredConversations:
        """The rows of `env.path` as conversations to learn. `sft.data` is read through this."""
        return StoredConversations(self.config, as_json)

    def solve(self) -> str | None:
        answer = self.task.answer
        return answer[0] if isinstance(answer, tuple) else super().solve()

    def provenance(self) -> Mapping[str, str | float]:
        splits = ["eval"] if self.config.only_evaluates else ["train", "eval"]
        return {f"{split}_tasks": len(self.shared[split]) for split in splits}

    def _tell_of_share(self) -> None:
        if self._told_of_share or self.config.has_eval_source or self.config.only_evaluates:
            return
        self._told_of_share = True
        log.info(
            "%s of the %s rows are held out for evaluation. To evaluate on every row: "
            "grpohub eval with --set env.held_out=1",
            f"{len(self.shared['eval']):,}",
            f"{len(self.shared.table):,}",
        )
