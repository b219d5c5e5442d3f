"""Choosing among a dataset's named parts: hub splits, JSON lists or a workbook's sheets."""

from collections.abc import Collection

import grpohub as gh
from grpohub_dataset.fields import folded, listed

DEFAULT_SPLIT = "train"


def choose_split(dataset: object, names: Collection[str], split: str) -> str:
    """The name that matches `split`. If no split was asked for, the only one will do."""
    for name in names:
        if folded(name) == folded(split):
            return name
    if split == DEFAULT_SPLIT and len(names) == 1:
        return next(iter(names))
    raise gh.UsageError(
        f"{dataset} has no split {split!r}, only {listed(names)}; name one with "
        "--set env.split=NAME to train on, or --set env.eval_split=NAME to evaluate on."
    )
