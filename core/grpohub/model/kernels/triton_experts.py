"""A mixture of experts' grouped matmuls in Triton, for the few tokens of a decode step.

torch's grouped matmul waits for the host on most GPUs, which no CUDA graph can hold. Here each
program finds its expert's tokens on the device, and an expert without any reads no weights.
"""

# Triton's compiler reads a kernel's annotations, and takes none but `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpohub.model.triton_launching import on_device_of

BLOCK = 64


def experts_forward(experts: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """The forward pass of transformers' gated experts, without gradients.

    `x` is [tokens, hidden size]. `chosen` and `weights` are [tokens, experts for each token].
    """
    tokens, top_k = chosen.shape
    ordered, order = chosen.flatten().sort()
    numbers = torch.arange(len(experts.down_proj) + 1, device=x.device)
    bounds = torch.searchsorted(ordered, numbers)

    def project(inputs: Tensor, name: str, pairs_per_input: int) -> Tensor:
        weight = getattr(experts, name)
        weight = weight if experts.is_transposed else weight.mT
        count, in_features, out_features = weight.shape
        output = weight.new_empty(tokens * top_k, out_features)
        with on_device_of(x):
            grouped_matmul_kernel[triton.cdiv(out_features, BLOCK), count](
                inputs.to(weight.dtype).contiguous(),
                weight,
                *weight.stride(),
                getattr(experts, f"{name}_bias") if experts.has_bias else None,
                output,
                order,
                bounds,
                PAIRS_PER_INPUT=pairs_per_input,
                IN_FEATURES=in_features,
                OUT_FEATURES=out_features,
                # Only 16 bits have tensor cores, on which padding a few rows costs nothing.
                ROWS=BLOCK if weight.dtype.itemsize == 2 else 16,
                BLOCK=BLOCK,
                num_stages=3,
            )
        return output

    hidden = experts._apply_gate(project(x, "gate_up_proj", top_k))
    outputs = project(hidden, "down_proj", 1).view(tokens, top_k, -1)
    return (outputs * weights[..., None]).sum(1, dtype=x.dtype)


@triton.jit
def grouped_matmul_kernel(
    x,
    weight,
    expert_stride,
    in_stride,
    out_stride,
    bias,
    output,
    order,
    bounds,
    PAIRS_PER_INPUT: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    columns = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_column = columns < OUT_FEATURES
    expert = tl.program_id(1).to(tl.int64)
    weight += expert * expert_stride
    stop = tl.load(bounds + expert + 1)
    # A pair is a token with one of its experts. `order` lists the pairs by expert.
    for start in range(tl.load(bounds + expert), stop, ROWS):
        places = start + tl.arange(0, ROWS)
        is_pair = (places < stop)[:, None]
        pairs = tl.load(order + places, mask=places < stop, other=0)[:, None]
        inputs = x + pairs // PAIRS_PER_INPUT * IN_FEATURES
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for first in range(0, IN_FEATURES, BLOCK):
            dims = first + tl.arange(0, BLOCK)
            is_dim = dims < IN_FEATURES
            left = tl.load(inputs + dims[None, :], mask=is_pair & is_dim[None, :], other=0.0)
            tile = weight + dims[:, None] * in_stride + columns * out_stride
            right = tl.load(tile, mask=is_dim[:, None] & is_column, other=0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        if bias is not None:
            biases = tl.load(bias + expert * OUT_FEATURES + columns, mask=is_column, other=0.0)
            total += biases.to(tl.float32)
        result = total.to(output.dtype.element_ty)
        tl.store(output + pairs * OUT_FEATURES + columns, result, mask=is_pair & is_column)
