"""Giving freed memory back, and telling the user what to lower when memory runs out."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from grpohub.errors import RunError

# Only CUDA has an exception class for it, and a loss's errors come wrapped.
_OOM_PHRASES = ("can't allocate memory", "not enough memory", "out of memory")

_M_MMAP_THRESHOLD = -3
_RETURNED_BYTES = 2**20

_ADVICE = {
    "loading": "Choose a smaller model, train an adapter (lora.rank above 0), or shard the model "
    "over several GPUs with torchrun.",
    "sampling": "Lower sampling.cache_gb, sampling.max_rows or rollout.max_context.",
    "learning": "Lower learner.token_budget or rollout.max_context, or turn on "
    "learner.activation_checkpointing. A micro-batch holds at least one whole sequence.",
    "updating": "The optimizer's state does not fit: train an adapter, lower lora.rank, or shard "
    "the model over several GPUs with torchrun.",
}


class OutOfMemory(RunError):
    """A run stopped because an allocation failed."""


def return_freed_tensors() -> None:
    """From now on, the memory of a large tensor on the CPU goes back to the system when freed.

    glibc keeps freed blocks of up to 32 MB, and many of them are never used again.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _RETURNED_BYTES)


@contextmanager
def memory_for(work: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(phrase in str(error) for phrase in _OOM_PHRASES):
            raise
        raise OutOfMemory(f"out of memory while {work}. {_ADVICE[work]}") from error
