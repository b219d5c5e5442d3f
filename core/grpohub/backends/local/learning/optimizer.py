"""AdamW or Muon, with a schedule and gradient clipping."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from grpohub.backends.local.learning.shards import Shards

log = logging.getLogger(__name__)

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
"""Each maps the share of the run that is done to a multiplier of the learning rate."""

# Muon divides a matrix by its norm or by this. Its default would shrink tightly clipped ones.
MUON_EPS = 1e-18


def scheduled_lr(lr: float, warmup: int, schedule: str, updates: int, progress: float) -> float:
    """The learning rate after this many updates, when this share of the run is done."""
    return lr * min(1.0, (updates + 1) / max(warmup, 1)) * SCHEDULES[schedule](progress)


class Optimizer:
    """Applies accumulated gradients. Muon takes `matrices`, and AdamW the other parameters."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        matrices: Sequence[Tensor] = (),
        *,
        lr: float,
        warmup: int = 0,
        schedule: str = "constant",
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        clip: float = 0.0,
        clip_by: str = "whole",
        shards: Shards | None = None,
    ) -> None:
        self._parameters = list(parameters)
        self._shards = shards or Shards()
        self._lr = lr
        self._warmup = warmup
        self._schedule = schedule
        self._clip = clip
        self._clip_per_parameter = clip_by == "parameter"
        self._optimizers: list[torch.optim.Optimizer] = []
        if matrices:
            # Muon's updates are scaled to AdamW's size, so that one learning rate suits both.
            options = {"eps": MUON_EPS, "adjust_lr_fn": "match_rms_adamw"}
            self._optimizers.append(torch.optim.Muon(matrices, lr, weight_decay, **options))  # type: ignore[arg-type]
        muon_ids = set(map(id, matrices))
        if rest := [parameter for parameter in self._parameters if id(parameter) not in muon_ids]:
            self._optimizers.append(
                torch.optim.AdamW(rest, lr, betas, eps=eps, weight_decay=weight_decay, fused=True)
            )
        self._optimizer_of = {
            id(p): optimizer
            for optimizer in self._optimizers
            for p in optimizer.param_groups[0]["params"]
        }
        self.updates = 0

    def lr(self, progress: float) -> float:
        """The learning rate of the next update, when this share of the run is done."""
        return scheduled_lr(self._lr, self._warmup, self._schedule, self.updates, progress)

    def step(self, progress: float = 0.0) -> float:
        """Update the weights if there is a finite gradient. Returns its norm before clipping."""
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if not gradients:
            return 0.0
        norms = self._shards.norms(gradients)
        norm = torch.linalg.vector_norm(norms)
        if math.isfinite(norm):
            if self._clip:
                # torch's clip adds 1e-6 to the norm, which is wrong by far for a clip that small.
                sizes = norms if self._clip_per_parameter else norm.expand_as(norms)
                scales = self._clip / sizes.clamp(min=self._clip)
                for gradient, scale in zip(gradients, scales, strict=True):
                    self._shards.local(gradient).mul_(scale)
            for optimizer in self._optimizers:
                optimizer.param_groups[0]["lr"] = self.lr(progress)
                optimizer.step()
            self.updates += 1
        else:
            log.warning("The gradient is not finite, so this update is skipped.")
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        return float(norm)

    def tensors(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The optimizer's state, under the parameters' names."""
        return {
            f"{name}/{key}": value
            for name, parameter in named.items()
            for optimizer in self._optimizers
            for key, value in optimizer.state.get(parameter, {}).items()
        }

    def restore(self, parameter: Tensor, field: str, whole: Tensor) -> None:
        self._optimizer_of[id(parameter)].state[parameter][field] = self._shards.like(
            parameter, whole
        )
