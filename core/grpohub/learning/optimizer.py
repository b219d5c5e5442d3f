"""AdamW with warm-up and gradient clipping."""

import logging
import math
from collections.abc import Iterable

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class Optimizer:
    """Applies accumulated gradients. The rate rises linearly over the first `warmup` updates."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, warmup: int, weight_decay: float, clip: float
    ) -> None:
        self._parameters = list(parameters)
        self._lr, self._warmup, self._clip = lr, warmup, clip
        self._adamw = torch.optim.AdamW(self._parameters, lr, weight_decay=weight_decay, fused=True)
        self.updates = 0

    @property
    def lr(self) -> float:
        """The rate of the next update."""
        return self._lr * min(1.0, (self.updates + 1) / max(self._warmup, 1))

    def step(self) -> float:
        """Update the weights if there is a finite gradient. Returns its norm before clipping."""
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if not gradients:
            return 0.0
        norm = torch.nn.utils.get_total_norm(gradients)
        if math.isfinite(norm):
            if self._clip:
                torch.nn.utils.clip_grads_with_norm_(self._parameters, self._clip, norm)
            self._adamw.param_groups[0]["lr"] = self.lr
            self._adamw.step()
            self.updates += 1
        else:
            log.warning("The gradient is not finite, so this step's update is skipped.")
        self._adamw.zero_grad()
        return float(norm)
