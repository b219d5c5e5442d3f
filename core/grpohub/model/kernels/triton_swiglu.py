"""SwiGLU in Triton, forward and backward. It reads the halves of a fused projection in place."""

# Triton's compiler reads a kernel's annotations, and takes none but `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpohub.model.triton_launching import on_device_of, strided

BLOCK = 1024


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) times up."""
    return _SwiGlu.apply(gate, up)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        output = up.new_empty(up.shape)
        _launch(gate, up, None, output, None)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        grad_gate = gate.new_empty(gate.shape)
        grad_up = up.new_empty(up.shape)
        _launch(gate, up, gradient.contiguous(), grad_up, grad_gate)
        return grad_gate, grad_up


def _launch(
    gate: Tensor, up: Tensor, gradient: Tensor | None, result: Tensor, grad_gate: Tensor | None
) -> None:
    size = gate.shape[-1]
    with on_device_of(gate):
        swiglu_kernel[(triton.cdiv(gate.numel(), BLOCK),)](
            *strided(gate.reshape(-1, size)),
            *strided(up.reshape(-1, size)),
            gradient,
            result,
            grad_gate,
            gate.numel() // size,
            SIZE=size,
            BLOCK=BLOCK,
        )


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(
    gate,
    gate_stride,
    up,
    up_stride,
    gradient,
    result,
    grad_gate,
    rows,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = index // SIZE
    column = index % SIZE
    mask = row < rows
    gates = tl.load(gate + row * gate_stride + column, mask=mask, other=0.0).to(tl.float32)
    ups = tl.load(up + row * up_stride + column, mask=mask, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gates)
    if gradient is None:
        output = gates * sigmoid * ups
    else:
        incoming = tl.load(gradient + index, mask=mask, other=0.0).to(tl.float32)
        output = gates * sigmoid * incoming
        through_gate = incoming * ups * sigmoid * (1 + gates * (1 - sigmoid))
        tl.store(grad_gate + index, through_gate.to(grad_gate.dtype.element_ty), mask=mask)
    tl.store(result + index, output.to(result.dtype.element_ty), mask=mask)
