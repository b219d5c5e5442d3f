"""The planned memory of a micro-batch beside its peak in the real CUDA code, on a fake GPU.

It needs g++ and no GPU.
"""

from fake_cuda import fake_gpu

# isort: split

import functools
import tempfile
import time
import weakref
from typing import Annotated, Any

import torch
import transformers
import typer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import random_models
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.settings import TOKEN_BUDGET_ON_GPU
from grpohub.config.schema import Settings
from grpohub.memory.estimate import Models, estimate
from grpohub.memory.hardware import GB, Hardware
from grpohub.memory.lengths import Lengths
from grpohub.memory.planned_model import PlannedModel
from grpohub.model.device import Placement
from grpohub.model.layers import recompute_layers
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.tokens import Sample, with_turn

SHAPES = ["Qwen3-4B", "Qwen3-30B-A3B", "gpt-oss-20b", "Qwen3.6-35B-A3B"]
PROMPT = 700
REPLY = 500
GROUP_SIZE = 8
RANK = 16


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made within the block held on the device at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **(kwargs or {}))
        if op.namespace != "prim":
            for storage in _storages(output) - _storages((args, kwargs)):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return output

    def _add(self, size: int) -> None:
        self._alive += size
        self.peak = max(self.peak, self._alive)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_cuda}


def measure(shape: str, layers: int) -> list[int]:
    """The peak of one group's forward and backward pass, without and with checkpointing."""
    source = Source(shape, functools.partial(random_models.build, shape, num_hidden_layers=layers))
    placement = Placement(torch.device("cuda", 0), torch.bfloat16)
    group = [
        Sample(with_turn([], ModelInput([1] * PROMPT), [member] * REPLY, [-1.0] * REPLY), 1.0)
        for member in range(GROUP_SIZE)
    ]
    peaks = []
    with fake_gpu():
        with placement.device:
            model = TrainableModel(source, placement, Lora(RANK, RANK, "all-linear", seed=0))
        runner = LogprobRunner(model.network, 1.0, TOKEN_BUDGET_ON_GPU)
        for checkpointing in (False, True):
            if checkpointing:
                recompute_layers(model.model)
            with PeakMemory() as memory:
                for _, logprobs, _ in runner.passes(runner.micro_batches([group])):
                    logprobs.sum().backward()
            peaks.append(memory.peak)
    return peaks


def plan(shape: str, layers: int) -> list[float]:
    """The parts `activations` and `logits` of the same two passes."""
    options = random_models.SHAPES[shape] | {"num_hidden_layers": layers}
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**options).save_pretrained(folder)
        models = Models(PlannedModel(Source(folder)))
    # flash-linear-attention does not run on a fake GPU.
    hardware = Hardware("cuda", "bfloat16", 80 * GB, has_gpu_extra=False)
    group = {"batch.prompts": 1, "batch.group_size": GROUP_SIZE, "sampling.max_tokens": REPLY}
    sizes = []
    for checkpointing in (False, True):
        changes = {"lora.rank": RANK, "learner.activation_checkpointing": checkpointing, **group}
        found = estimate(models, Settings().updated(changes), hardware, Lengths(PROMPT, 0))
        sizes.append(found.phases["training"]["activations"] + found.phases["training"]["logits"])
    return sizes


def main(
    shape: Annotated[list[str], typer.Option(help="Repeatable.")] = SHAPES,
    layers: Annotated[int, typer.Option(help="Keep only this many layers.")] = 8,
) -> None:
    for name in shape:
        start = time.process_time()
        planned = plan(name, layers)
        print(f"{name}, planned in {time.process_time() - start:.1f} s of CPU:")
        pairs = zip(planned, measure(name, layers), strict=True)
        for label, (size, peak) in zip(("plain", "checkpointing"), pairs, strict=True):
            sizes = f"planned {size / GB:.2f} GB, measured {peak / GB:.2f} GB"
            print(f"  {label}: {sizes} ({size / peak - 1:+.0%})", flush=True)
