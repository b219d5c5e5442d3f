"""Measuring how a server reduces the loss, clips and samples, because servers differ in these."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from grpohub.backends.tinker.adapter import Adapter, WeightedSequence
from grpohub.backends.tinker.storage import TEMPORARY_SECONDS
from grpohub.errors import UsageError

NO_CLIP = 1e12
"""The hosted service computes the gradient's norm only if it is asked to clip."""

_SHORT = 8
_LONG = 32
_IDS = list(range(10, 11 + _LONG))
_RATIO_TOLERANCE = 0.1
_MOVED_LOGPROB = 0.05


@dataclass(frozen=True)
class Reduction:
    """What a server divides the tokens' summed losses by. The API documents a plain sum."""

    by_length: bool = False
    """Whether each sequence's loss is divided by its length, prompt included."""
    by_count: bool = False
    """Whether the total is divided by the number of sequences."""

    def divisor(self, length: int, count: int) -> int:
        return (length if self.by_length else 1) * (count if self.by_count else 1)


_REDUCTIONS = [Reduction(length, count) for length in (False, True) for count in (False, True)]


def measure_reduction(scratch: Adapter) -> Reduction | None:
    """None if the server reports no gradient norm. This spoils the optimizer state of `scratch`."""
    # Both sequences have the same gradient, because the long one's extra tokens weigh nothing.
    short = _sequence(scratch, _SHORT)
    long = _sequence(scratch, _LONG)
    alone = _gradient_norm(scratch, [short])
    if alone is None:
        return None
    together = _gradient_norm(scratch, [short, long]) or 0.0
    ratio = together / alone if alone else math.nan
    for reduction in _REDUCTIONS:
        shares = sum(1 / reduction.divisor(length, 2) for length in (_SHORT, _LONG))
        expected = shares * reduction.divisor(_SHORT, 1)
        if math.isclose(ratio, expected, rel_tol=_RATIO_TOLERANCE):
            return reduction
    raise UsageError(
        "the Tinker server neither sums the loss nor averages it by sequence (a second sequence "
        f"took the gradient norm from {alone:.4g} to {together:.4g}), so episodes would get the "
        "wrong weights; use another server, or backend = local."
    )


def clips_gradients(scratch: Adapter) -> bool:
    """Whether the server obeys `grad_clip_norm`. This spoils the weights of `scratch`."""
    sequence = _sequence(scratch, _SHORT)
    scratch.backward([sequence])
    # Without momentum, a gradient that is clipped to far below eps moves no weight.
    scratch.optim_step(learning_rate=1e-2, beta1=0.0, beta2=0.0, eps=1e-8, grad_clip_norm=1e-15)
    (after,) = scratch.logprobs([sequence.ids])
    return bool(np.abs(after - sequence.logprobs).mean() < _MOVED_LOGPROB)


def samples_in_place(scratch: Adapter) -> bool:
    """Whether sampling from older weights loads them into the adapter that saved them.

    SkyRL does that. This spoils the weights of `scratch`.
    """
    service = scratch.service
    old = _sequence(scratch, _SHORT)
    old_path = scratch.save_for_sampler(TEMPORARY_SECONDS)
    scratch.backward([old])
    scratch.optim_step(learning_rate=1e-2, beta1=0.0, beta2=0.0, grad_clip_norm=NO_CLIP)
    new = _sequence(scratch, _SHORT)
    prompt = service.sdk.ModelInput.from_ints(old.ids)
    params = service.sdk.SamplingParams(max_tokens=1, seed=0)
    # The new weights go first, so that the server does not take the old ones to be loaded still.
    for client in (scratch.sampling_client(), service.sampling_client(scratch.model, old_path)):
        service.call("sample a reply", functools.partial(client.sample, prompt, 1, params))
    after = _sequence(scratch, _SHORT).logprobs
    return bool(np.abs(after - old.logprobs).sum() < np.abs(after - new.logprobs).sum())


def _sequence(scratch: Adapter, length: int) -> WeightedSequence:
    ids = _IDS[: length + 1]
    (logprobs,) = scratch.logprobs([ids])
    return WeightedSequence(ids, logprobs, (np.arange(length) < _SHORT).astype(np.float32))


def _gradient_norm(scratch: Adapter, sequences: list[WeightedSequence]) -> float | None:
    scratch.backward(sequences)
    return scratch.optim_step(learning_rate=0.0, grad_clip_norm=NO_CLIP)
