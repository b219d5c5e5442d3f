"""Compiles the decode kernels for GPUs that need not be present, and prints facts about each."""

import json
import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from grpohub.policy.attention import triton_decode
from grpohub.policy.attention.interface import AttentionSpec

CASES = [
    (AttentionSpec(32, 8, 128, 128, torch.bfloat16, 1.0), 128),
    (AttentionSpec(14, 2, 64, 64, torch.bfloat16, 1.0), 8),
    (AttentionSpec(8, 4, 256, 256, torch.bfloat16, 1.0, window=4096, softcap=50.0), 8),
]


def compile_kernel(kernel, constants, arch):
    types = dict.fromkeys(("query", "key", "value", "output"), "*bf16")
    types |= dict.fromkeys(("addresses", "table_rows", "positions"), "*i64")
    types |= dict.fromkeys(("log_sums", "partial_outputs"), "*fp32")
    types |= {"page_table": "*i32", "layer": "i32", "table_stride": "i32", "scale": "fp32"}
    if kernel is triton_decode.attention_kernel and constants["SPLITS"] > 1:
        types["output"] = "*fp32"
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    # A launch tells the compiler which of its pointers are aligned, as torch's all are.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    source = ASTSource(kernel, signature, triton_decode.constants_of(kernel, constants), aligned)
    return triton.compile(source, GPUTarget("cuda", arch, 32), triton_decode.LAUNCH_OPTIONS)


def facts(arch, spec, rows):
    constants = triton_decode.kernel_constants(spec, rows)
    kernels = [triton_decode.write_kernel, triton_decode.attention_kernel]
    if constants["SPLITS"] > 1:
        kernels.append(triton_decode.merge_kernel)
    for kernel in kernels:
        compiled = compile_kernel(kernel, constants, arch)
        ptx = compiled.asm["ptx"]
        yield {
            "name": compiled.name,
            "arch": arch,
            "cubin_bytes": len(compiled.asm["cubin"]),
            "shared_bytes": compiled.metadata.shared,
            "has_16_byte_loads": bool(re.search(r"ld\.global\.v4\.b32|cp\.async\.cg", ptx)),
            "has_2_byte_loads": "ld.global.b16" in ptx,
        }


if __name__ == "__main__":
    print(json.dumps([row for arch in (80, 90) for case in CASES for row in facts(arch, *case)]))
