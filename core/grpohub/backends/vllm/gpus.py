"""Dividing the GPUs of `vllm.devices` between tensor, pipeline and data parallelism."""

import math
from collections.abc import Sequence

from grpohub.errors import UsageError

TENSOR = "--tensor-parallel-size"
PIPELINE = "--pipeline-parallel-size"
DATA = "--data-parallel-size"
_SHORT_FLAGS = {"-tp": TENSOR, "-pp": PIPELINE, "-dp": DATA}


def check_devices(gpus: Sequence[int], arguments: Sequence[str], present: int, ranks: int) -> None:
    """Refuse GPUs that the machine lacks, that its ranks use, or that `arguments` do not fit.

    The machine has `present` GPUs, and torchrun's ranks are on the first `ranks` of them.
    """
    if len(set(gpus)) < len(gpus):
        raise UsageError(f"vllm.devices = {list(gpus)} names a GPU twice; name each once.")
    parallel_flags(gpus, arguments)
    if gpus and max(gpus) >= present:
        raise UsageError(
            f"vllm.devices names GPU {max(gpus)}, but there are {present}. They are numbered from "
            "0, within CUDA_VISIBLE_DEVICES. Without vllm.devices, the server shares the "
            "trainer's device."
        )
    if gpus and min(gpus) < ranks:
        raise UsageError(
            f"vllm.devices names GPU {min(gpus)}, but a rank trains on it: with --nproc-per-node "
            f"{ranks}, the ranks take each machine's GPUs below {ranks}. Start fewer ranks, or "
            f"name GPUs from {ranks} on."
        )


def parallel_flags(gpus: Sequence[int], arguments: Sequence[str]) -> list[str]:
    """The flags that put every GPU to use, beside the sizes that the user's `arguments` give.

    What those leave goes to tensor parallelism, or to data parallelism if they fix the former.
    """
    given = given_sizes(arguments)
    flags = []
    if gpus:
        used = math.prod(given.values())
        free_flag = next((flag for flag in (TENSOR, DATA) if flag not in given), None)
        if len(gpus) % used or (free_flag is None and used != len(gpus)):
            sizes = " and ".join(f"{flag} {size}" for flag, size in given.items())
            raise UsageError(
                f"vllm.args has {sizes}, which does not fit the {len(gpus)} GPUs of vllm.devices. "
                "The parallel sizes must multiply to the number of GPUs."
            )
        if free_flag is not None:
            given[free_flag] = len(gpus) // used
            flags += [free_flag, str(given[free_flag])]
    if given.get(DATA, 1) > 1:
        # By default each replica gets an API server, and vLLM then refuses to load adapters.
        flags += ["--api-server-count", "1"]
    return flags


def gpus_per_replica(gpus: Sequence[int], arguments: Sequence[str]) -> int:
    """The number of GPUs that hold one copy of the model between them."""
    sizes = given_sizes([*arguments, *parallel_flags(gpus, arguments)])
    return sizes.get(TENSOR, 1) * sizes.get(PIPELINE, 1)


def given_sizes(arguments: Sequence[str]) -> dict[str, int]:
    """The parallel sizes among these arguments, by their long flags."""
    sizes = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, attached = argument.partition("=")
        flag = _SHORT_FLAGS.get(flag, flag.replace("_", "-"))
        if flag not in (TENSOR, PIPELINE, DATA):
            continue
        value = attached if equals else following
        if not value.isdecimal() or int(value) < 1:
            raise UsageError(f"in vllm.args, {flag} takes a positive integer, not {value!r}.")
        sizes[flag] = int(value)
    return sizes
