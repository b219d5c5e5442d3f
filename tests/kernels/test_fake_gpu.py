"""The CUDA path at real shapes, on fake tensors. Its Triton kernels compile for real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

RUNNER = Path(__file__).parents[2] / "benchmarks/run.py"
ALWAYS_ON = ("paged decode attention", "fused projections", "FlashAttention", "fused log-softmax")

pytestmark = pytest.mark.long


def run_script(cache, *options, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)} | variables
    command = [sys.executable, RUNNER, "kernels", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_no_sync_and_no_late_compilation(counts):
    assert all(name in " ".join(counts["fast_paths"]) for name in ALWAYS_ON)
    assert counts["decode_syncs"] == counts["micro_batch_syncs"] == {}
    # The prefill and the decode step each read their tokens and their log-probs.
    assert counts["other_sampling_syncs"] == {"copy to the host": 4}
    assert counts["compiled_at_load"] > 0 and counts["compiled_later"] == []


def test_a_decode_step_of_qwen3_4b_has_at_most_900_kernels(tmp_path):
    (counts,) = run_script(tmp_path, "--shape", "Qwen3-4B")
    assert_no_sync_and_no_late_compilation(counts)
    assert counts["decode_kernels_by_name"]["attention_kernel"] == 36
    assert counts["decode_kernels"] <= 900


def test_real_shapes_never_wait_for_the_gpu_and_their_kernels_compile_for_it(
    tmp_path, with_extra_gpu
):
    # Four layers hold each kind that these models have.
    shapes = run_script(tmp_path, "--layers", "4", "--compile", **with_extra_gpu)
    assert ["flash-linear" in counts["fast_paths"][1] for counts in shapes] == [0, 0, 0, 1, 0]
    for counts in shapes:
        assert_no_sync_and_no_late_compilation(counts)
    kernels = [kernel for counts in shapes for kernel in counts["compiled"]]
    bound_by_memory = {"attention", "grouped_matmul", "delta_rule", "swiglu", "log_softmax"}
    names = bound_by_memory | {"write", "merge", "conv", "norm", "rotary"}
    found = {(kernel["name"], kernel["architecture"]) for kernel in kernels}
    assert found == {(f"{name}_kernel", sm) for name in names for sm in (80, 90)}
    for kernel in kernels:
        # Consumer GPUs of these generations give a program at most 99 KB.
        assert kernel["shared_bytes"] <= 99 * 1024
        if kernel["name"].removesuffix("_kernel") in bound_by_memory:
            assert kernel["has_16_byte_loads"]
