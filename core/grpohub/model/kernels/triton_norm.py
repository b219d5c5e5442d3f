"""RMSNorm in Triton, forward and backward. It reads strided inputs in place."""

# Triton's compiler reads a kernel's annotations, and takes none but `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpohub.model.triton_launching import on_device_of, strided

ELEMENTS_PER_PROGRAM = 2048


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """x / rms(x) times (offset + weight), computed in float32 and returned in the dtype of `x`."""
    return _RmsNorm.apply(x, weight, eps, offset)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = (eps, offset)
        return _launch(x, weight, eps, offset, None, needs_weight_gradient=False)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        eps, offset = ctx.options
        gradients = _launch(x, weight, eps, offset, gradient.contiguous(), ctx.needs_input_grad[1])
        return *gradients, None, None


def _launch(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    gradient: Tensor | None,
    needs_weight_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, or given its `gradient`, the gradients of `x` and of the weight."""
    size = x.shape[-1]
    padded_size = triton.next_power_of_2(size)
    rows_per_program = max(1, ELEMENTS_PER_PROGRAM // padded_size)
    rows = x.numel() // size
    programs = triton.cdiv(rows, rows_per_program)
    blocks = torch.atleast_2d(x).unsqueeze(0).flatten(0, -3)
    result = x.new_empty(x.shape)
    parts = x.new_empty(programs, size, dtype=torch.float32) if needs_weight_gradient else None
    with on_device_of(x):
        norm_kernel[(programs,)](
            *strided(blocks, outer=2),
            weight,
            gradient,
            result,
            parts,
            rows,
            blocks.shape[1],
            eps,
            OFFSET=offset,
            SIZE=size,
            PADDED_SIZE=padded_size,
            ROWS=rows_per_program,
        )
    return result, None if parts is None else parts.sum(0)


@triton.jit(do_not_specialize=["rows", "rows_per_block"])
def norm_kernel(
    x,
    block_stride,
    row_stride,
    weight,
    gradient,
    result,
    weight_gradients,
    rows,
    rows_per_block,
    eps,
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    row = (program * ROWS + tl.arange(0, ROWS))[:, None]
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    mask = (row < rows) & (dims < SIZE)
    start = row // rows_per_block * block_stride + row % rows_per_block * row_stride
    values = tl.load(x + start + dims, mask=mask, other=0.0).to(tl.float32)
    scale = OFFSET + tl.load(weight + dims, mask=dims < SIZE, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / SIZE + eps)
    normalized = values * inverse_rms
    if gradient is None:
        output = normalized * scale
    else:
        incoming = tl.load(gradient + row * SIZE + dims, mask=mask, other=0.0).to(tl.float32)
        scaled = incoming * scale
        along = tl.sum(scaled * normalized, axis=1)[:, None] / SIZE
        output = (scaled - normalized * along) * inverse_rms
        if weight_gradients is not None:
            part = tl.sum(incoming * normalized, axis=0)[None, :]
            tl.store(weight_gradients + program * SIZE + dims, part, mask=dims < SIZE)
    tl.store(result + row * SIZE + dims, output.to(result.dtype.element_ty), mask=mask)
