"""Scoring a curated set against a query's facts."""

from collections.abc import Collection, Sequence

import pydantic

import grpohub as gh


def precision_recall(
    curated: Collection[str], facts: Sequence[Collection[str]]
) -> tuple[float, float]:
    """The share of curated chunks that are gold, and of facts with a curated gold chunk."""
    kept = set(curated)
    precision = len(kept & set().union(*facts)) / len(kept) if kept else 0.0
    return precision, sum(not kept.isdisjoint(gold) for gold in facts) / len(facts)


@gh.reward
def f_beta(episode: gh.Episode, beta: pydantic.PositiveFloat = 4.0, empty: float = -0.2) -> float:
    """(1 + b²)PR / (b²P + R) of the curated chunks, or `empty` if there are none.

    It reads the ids in `info["curated"]`, and each fact's gold ids in `task.data["facts"]`.
    """
    facts = episode.task.data["facts"]
    curated = episode.info.get("curated")
    if not curated:
        return empty
    precision, recall = precision_recall(curated, facts)
    return (1 + beta**2) * precision * recall / (beta**2 * precision + recall) if recall else 0.0
