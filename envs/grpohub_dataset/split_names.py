"""Choosing among a dataset's named parts: hub splits, JSON lists or a workbook's sheets."""

import logging
from collections.abc import Collection

import grpohub as gh
from grpohub_dataset.fields import folded, listed
from grpohub_dataset.side_effects import tell

DEFAULT_SPLIT = "train"
HELD_OUT_SPLIT = ""
"""Asks for the split that the dataset holds out, whatever it is called."""
HELD_OUT_NAMES = ("test", "validation", "valid", "val", "eval", "dev")


def is_named(split: str) -> bool:
    """Whether the user asked for this split, so that no other will do."""
    return split not in (DEFAULT_SPLIT, HELD_OUT_SPLIT)


def choose_split(dataset: object, names: Collection[str], split: str) -> str:
    """The name that matches `split`. If no split was asked for, the only one will do."""
    if not is_named(split) and len(names) == 1:
        return next(iter(names))
    if split == HELD_OUT_SPLIT:
        return _held_out_split(dataset, names)
    for name in names:
        if folded(name) == folded(split):
            return name
    raise gh.UsageError(
        f"{dataset} has no split {split!r}, only {listed(names)}; name one with "
        "--set env.split=NAME to train on, or --set env.eval_split=NAME to evaluate on."
    )


def _held_out_split(dataset: object, names: Collection[str]) -> str:
    by_folded_name = {folded(name): name for name in names}
    for wanted in HELD_OUT_NAMES:
        if name := by_folded_name.get(wanted):
            text = f"Evaluation uses the split {name!r} of {dataset}; see env.eval_split."
            tell(logging.INFO, text)
            return name
    raise gh.UsageError(
        f"{dataset} has no test or validation split, only {listed(names)}; name the one to "
        "evaluate on with --set env.eval_split=NAME."
    )
