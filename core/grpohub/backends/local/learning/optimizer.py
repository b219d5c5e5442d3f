"""AdamW or Muon, with a schedule and gradient clipping."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from grpohub.backends.local.learning.shards import Shards
from grpohub.config import schema

log = logging.getLogger(__name__)

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
"""Each maps the share of the run that is done to a multiplier of the learning rate."""

# Muon divides a gradient by its norm, or by this if that is larger. The default would shrink the
# update of a tightly clipped gradient.
MUON_EPS = 1e-18


def scheduled_lr(settings: schema.Optimizer, updates: int, progress: float) -> float:
    """The learning rate after this many updates, when this share of the run is done."""
    assert settings.lr is not None
    warmup = min(1.0, (updates + 1) / max(settings.warmup, 1))
    return settings.lr * warmup * SCHEDULES[settings.schedule](progress)


class Optimizer:
    """Applies accumulated gradients. Muon takes `matrices`, and AdamW the other parameters."""

    def __init__(
        self,
        settings: schema.Optimizer,
        parameters: Iterable[Tensor],
        matrices: Sequence[Tensor] = (),
        shards: Shards | None = None,
    ) -> None:
        self._settings = settings
        self._parameters = list(parameters)
        self._shards = shards or Shards()
        self._optimizers: list[torch.optim.Optimizer] = []
        decay = settings.weight_decay
        if matrices:
            # Muon's updates are scaled to AdamW's size, so that one learning rate suits both.
            muon = torch.optim.Muon(
                matrices, weight_decay=decay, eps=MUON_EPS, adjust_lr_fn="match_rms_adamw"
            )
            self._optimizers.append(muon)
        muon_ids = set(map(id, matrices))
        if rest := [parameter for parameter in self._parameters if id(parameter) not in muon_ids]:
            adamw = torch.optim.AdamW(
                rest, betas=settings.betas, eps=settings.eps, weight_decay=decay, fused=True
            )
            self._optimizers.append(adamw)
        self._optimizer_of = {
            id(p): optimizer
            for optimizer in self._optimizers
            for p in optimizer.param_groups[0]["params"]
        }
        self.updates = 0

    def lr(self, progress: float) -> float:
        """The learning rate of the next update, when this share of the run is done."""
        return scheduled_lr(self._settings, self.updates, progress)

    def step(self, progress: float = 0.0) -> float:
        """Update the weights if there is a finite gradient. Returns its norm before clipping."""
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if not gradients:
            return 0.0
        norms = self._shards.norms(gradients)
        norm = torch.linalg.vector_norm(norms)
        if math.isfinite(norm):
            if clip := self._settings.clip:
                # torch's clip adds 1e-6 to the norm, which is wrong by far for a clip that small.
                sizes = norms if self._settings.clip_by == "parameter" else norm.expand_as(norms)
                scales = clip / sizes.clamp(min=clip)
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

    def state(self, parameter: Tensor, field: str) -> Tensor:
        return self._optimizer_of[id(parameter)].state[parameter][field]

    def restore(self, parameter: Tensor, field: str, whole: Tensor) -> None:
        """Set one field of a parameter's state to a copy of a whole tensor."""
        state = self._optimizer_of[id(parameter)].state[parameter]
        state[field] = self._shards.like(parameter, whole)
