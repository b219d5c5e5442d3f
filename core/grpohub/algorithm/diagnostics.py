"""Metrics of how far two policies are apart."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from grpohub.api.parts import LossBatch


def k3(log_ratio: Tensor) -> Tensor:
    """The per-token KL estimate exp(d) - d - 1, with d clamped so that it cannot overflow."""
    d = log_ratio.clamp(-20, 20)
    return d.expm1() - d


class Staleness:
    """How far a step's ratios are from 1, and what a clip to this range would remove."""

    def __init__(self, low: float, high: float) -> None:
        self._range = (1 - low, 1 + high)
        self._tokens: list[Tensor] = []

    def add(self, batch: LossBatch, ranks: Tensor) -> None:
        """`ranks` [episodes, 1] has each one's place in its group, from 1 for the best."""
        log_ratio = batch.logprobs.detach() - batch.old_logprobs
        columns = [log_ratio, batch.advantages, ranks.expand_as(log_ratio), batch.mask]
        # They stay on the device, so that the host need not wait for it between micro-batches.
        self._tokens.append(torch.stack(columns).flatten(1))

    def take(self) -> list[Tensor]:
        """Return the tokens that were added since the last call, and forget them."""
        if not self._tokens:
            return []
        columns = torch.cat(self._tokens, 1).cpu()
        self._tokens = []
        return [columns[:-1, columns[-1].bool()]]

    def metrics(self, tokens_by_rank: Iterable[list[Tensor]]) -> dict[str, float | None]:
        """The staleness metrics over all ranks, given each rank's result of `take`."""
        if not (tokens := [part for rank_tokens in tokens_by_rank for part in rank_tokens]):
            return {}
        log_ratio, advantage, rank = torch.cat(tokens, 1).double().numpy()
        ratio = np.exp(log_ratio.clip(max=20))
        mass = np.abs(advantage)
        below = ratio < self._range[0]
        above = ratio > self._range[1]
        removed = mass * np.where(advantage > 0, above, below)
        parts = {"": mass >= 0, "/positive": advantage > 0, "/negative": advantage < 0}
        parts |= {f"/rank_{place:.0f}": rank == place for place in np.unique(rank)}
        values: dict[str, float | None] = {
            "ratio_p95": float(np.quantile(ratio, 0.95)),
            "ratio_p99": float(np.quantile(ratio, 0.99)),
            "clip_rate": float((below | above).mean()),
        }
        for name, part in parts.items():
            total = mass[part].sum()
            values[f"clipped_mass{name}"] = float(removed[part].sum() / total) if total else None
        return {f"staleness/{name}": value for name, value in values.items()}
