"""Run real shapes through the CUDA path on a fake GPU, and count kernels, syncs and compilations.

It needs g++ and no GPU. With `--compile`, each Triton kernel is also compiled for A100 and H100.
"""

from fake_cuda import FakeGpu, Record, Variant, fake_gpu

# isort: split

import contextlib
import functools
import json
import logging
import random
import re
from collections.abc import Iterator
from typing import Annotated, Any
from unittest import mock

import torch
import typer

import grpohub as gh
import random_models
import workloads
from grpohub.algorithm.objective import Objective
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.learning.torch_backend import TorchBackend
from grpohub.backends.local.sampling import cuda_graphs, decoder_probe
from grpohub.backends.local.sampling.decoders import PagedDecoder
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.backends.protocol import LossConfig
from grpohub.config import schema
from grpohub.model.device import Placement
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.types.model_input import ModelInput
from grpohub.types.model_source import Source
from grpohub.types.sampling import Request
from grpohub.types.tokens import Sample, with_turn

SHAPES = ["Qwen2.5-0.5B", "Qwen3-4B", "Qwen3-30B-A3B", "Qwen3.6-35B-A3B", "gpt-oss-20b"]
ROWS = 128
GROUP_SIZE = 8
CONTEXT = 700


def count(shape: str, layers: int | None) -> tuple[dict[str, Any], list[Variant]]:
    """The counts for one shape with LoRA, and the Triton kernels that it compiles at load."""
    changes = {"num_hidden_layers": layers} if layers else {}
    source = Source(shape, functools.partial(random_models.build, shape, **changes))
    placement = Placement(torch.device("cuda", 0), torch.bfloat16)
    lora = Lora(workloads.LORA_RANK, 2 * workloads.LORA_RANK, "all-linear", seed=0)
    learner = schema.LearnerSettings(activation_checkpointing=True)
    with fake_gpu() as gpu, mock.patch.object(cuda_graphs, "graphs_for", lambda device: None):
        load = gpu.record
        with placement.device:
            policy = TrainableModel(source, placement, lora, placed=False)
        policy.place()
        backend = TorchBackend(policy, schema.Optimizer(lr=1e-5), learner)
        # One step at each batch size compiles what three do, and fake tensors are slow.
        with mock.patch.object(decoder_probe, "STEPS", 1):
            sampler = LocalSampler(policy, ROWS, cache_bytes=2**36)

        sampling = gpu.start_record()
        rng = random.Random(0)
        prompts = [rng.choices(range(1000), k=CONTEXT - n) for n in range(ROWS // GROUP_SIZE)]
        requests = [
            Request(ModelInput(ids), 2, 1.0, 0, frozenset()) for ids in prompts * GROUP_SIZE
        ]
        with _recording_decode(gpu) as decode:
            sampler.sample(requests)

        training = gpu.start_record()
        groups = [
            [_episode(prompt, rng.choices(range(1000), k=500 + n)) for n in range(GROUP_SIZE)]
            for prompt in prompts[:2]
        ]
        loss = LossConfig(Objective(gh.get_loss("ppo")), clip_range=(0.2, 0.2))
        with _recording_passes(gpu) as micro_batches:
            backend.forward_backward(groups, loss)
        backend.optim_step(0.0)
    later = (sampling, decode, training, micro_batches)
    return {
        "shape": shape,
        "fast_paths": [sampler.describe(1)[0], *backend.describe()],
        "decode_kernels": decode.kernels.total(),
        "decode_kernels_by_name": dict(decode.kernels.most_common()),
        "decode_syncs": dict(decode.syncs),
        "other_sampling_syncs": dict(sampling.syncs),
        "micro_batch_kernels": micro_batches.kernels.total() // len(groups),
        "micro_batch_syncs": dict(micro_batches.syncs),
        "other_training_syncs": dict(training.syncs),
        "compiled_at_load": len(load.compiled),
        "compiled_later": [variant.source.name for part in later for variant in part.compiled],
    }, load.compiled


def _episode(prompt: list[int], reply: list[int]) -> Sample:
    return Sample(with_turn([], ModelInput(prompt), reply, [-1.0] * len(reply)), 1.0)


@contextlib.contextmanager
def _recording_decode(gpu: FakeGpu) -> Iterator[Record]:
    """The forward pass of a decode step goes to a record of its own."""
    record = Record()
    decode = PagedDecoder.decode

    def recorded(*arguments: Any) -> Any:
        with mock.patch.object(gpu, "record", record):
            return decode(*arguments)

    with mock.patch.object(PagedDecoder, "decode", recorded):
        yield record


@contextlib.contextmanager
def _recording_passes(gpu: FakeGpu) -> Iterator[Record]:
    """The same for the trainer's whole loop over its micro-batches, with their backward passes."""
    record = Record()
    passes = LogprobRunner.passes

    def recorded(*arguments: Any) -> Iterator[Any]:
        with mock.patch.object(gpu, "record", record):
            yield from passes(*arguments)

    with mock.patch.object(LogprobRunner, "passes", recorded):
        yield record


def compiled_facts(variant: Variant, architecture: int) -> dict[str, Any]:
    kernel = variant.compile(architecture)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "architecture": architecture,
        "shared_bytes": kernel.metadata.shared,
        "has_16_byte_loads": bool(re.search(r"ld\.global\.v4\.b32|cp\.async\.cg", ptx)),
    }


def main(
    shape: Annotated[list[str], typer.Option(help="Repeatable.")] = SHAPES,
    layers: Annotated[int | None, typer.Option(help="Keep only this many layers.")] = None,
    compile: bool = False,
) -> None:
    """Print one line of JSON for each shape."""
    logging.getLogger("grpohub").addHandler(logging.StreamHandler())
    for name in shape:
        counts, variants = count(name, layers)
        if compile:
            own = [v for v in variants if v.source.fn.fn.__module__.startswith("grpohub")]
            counts["compiled"] = [compiled_facts(v, sm) for v in own for sm in (80, 90)]
        print(json.dumps(counts), flush=True)
