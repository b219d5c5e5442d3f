"""One decode step of recurrent layers in Triton, which updates each sequence's state in place.

The states' addresses are read on the device, so one CUDA graph serves any sequences. A row whose
address is 0 is padding: it starts from zeros, and nothing of it is stored.
"""

# Triton's compiler reads a kernel's annotations, and takes none but `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from grpohub.model.recurrent.delta_rule import NORM_EPS
from grpohub.model.recurrent.interface import ConvSpec, DeltaRuleInputs, DeltaRuleSpec
from grpohub.model.triton_launching import on_device_of, strided

CHANNEL_BLOCK = 512
VALUE_BLOCK = 32


class DecodeRecurrence:
    """The `Recurrence` of one new token for each of the states at these addresses."""

    def __init__(self, addresses: Tensor) -> None:
        self._addresses = addresses

    def convolve(
        self, offset: int, spec: ConvSpec, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        if spec.activation not in (None, "silu", "swish"):
            raise NotImplementedError(f"it has no activation {spec.activation}")
        output = x.new_empty(x.shape)
        with on_device_of(x):
            conv_kernel[len(x), triton.cdiv(spec.channels, CHANNEL_BLOCK)](
                *strided(x),
                weight.contiguous(),
                bias,
                output,
                self._addresses,
                offset,
                CHANNELS=spec.channels,
                WIDTH=spec.width,
                SILU=spec.activation is not None,
                BLOCK=CHANNEL_BLOCK,
            )
        return output

    def delta_rule(self, offset: int, spec: DeltaRuleSpec, inputs: DeltaRuleInputs) -> Tensor:
        output = inputs.value.new_empty(inputs.value.shape)
        grid = (len(output), spec.value_heads, triton.cdiv(spec.value_size, VALUE_BLOCK))
        with on_device_of(output):
            delta_rule_kernel[grid](
                *(argument for tensor in inputs for argument in strided(tensor)),
                output,
                self._addresses,
                offset,
                KEY_HEADS=spec.key_heads,
                VALUE_HEADS=spec.value_heads,
                KEY_SIZE=spec.key_size,
                VALUE_SIZE=spec.value_size,
                PADDED_KEY_SIZE=triton.next_power_of_2(spec.key_size),
                SCALE=spec.key_size**-0.5,
                EPS=NORM_EPS,
                BLOCK=VALUE_BLOCK,
            )
        return output


@triton.jit
def _layer_state(addresses, row, offset):
    """A pointer to the row's state in this layer, and whether the row has one."""
    address = tl.load(addresses + row)
    # torch aligns its allocations. Saying so lets the compiler use 16-byte loads.
    return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16) + offset, address != 0


@triton.jit
def conv_kernel(
    x,
    x_stride,
    weight,
    bias,
    output,
    addresses,
    offset,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_channel = channels < CHANNELS
    state, has_state = _layer_state(addresses, row, offset)
    is_kept = is_channel & has_state
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(WIDTH):
        if tap < WIDTH - 1:
            value = tl.load(state + tap * CHANNELS + channels, mask=is_kept, other=0.0)
        else:
            value = tl.load(x + row * x_stride + channels, mask=is_channel, other=0.0)
            value = value.to(tl.float32)
        taps = tl.load(weight + channels * WIDTH + tap, mask=is_channel, other=0.0)
        total += value * taps.to(tl.float32)
        if tap > 0:
            # Every thread must have read the input that this one replaces.
            tl.debug_barrier()
            tl.store(state + (tap - 1) * CHANNELS + channels, value, mask=is_kept)
    if bias is not None:
        total += tl.load(bias + channels, mask=is_channel, other=0.0).to(tl.float32)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(output + row * CHANNELS + channels, total.to(output.dtype.element_ty), mask=is_channel)


@triton.jit
def delta_rule_kernel(
    query,
    query_stride,
    key,
    key_stride,
    value,
    value_stride,
    log_decay,
    log_decay_stride,
    beta,
    beta_stride,
    output,
    addresses,
    offset,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    head = tl.program_id(1)
    key_dims = tl.arange(0, PADDED_KEY_SIZE)
    is_key = key_dims < KEY_SIZE
    value_dims = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    is_value = value_dims < VALUE_SIZE

    in_keys = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + key_dims
    in_values = head * VALUE_SIZE + value_dims
    q = tl.load(query + row * query_stride + in_keys, mask=is_key, other=0.0).to(tl.float32)
    k = tl.load(key + row * key_stride + in_keys, mask=is_key, other=0.0).to(tl.float32)
    v = tl.load(value + row * value_stride + in_values, mask=is_value, other=0.0).to(tl.float32)
    q *= tl.rsqrt(tl.sum(q * q, axis=0) + EPS) * SCALE
    k *= tl.rsqrt(tl.sum(k * k, axis=0) + EPS)
    decay = tl.exp(tl.load(log_decay + row * log_decay_stride + head).to(tl.float32))
    rate = tl.load(beta + row * beta_stride + head).to(tl.float32)

    state, has_state = _layer_state(addresses, row, offset)
    tile = state + (head * KEY_SIZE + key_dims[:, None]) * VALUE_SIZE + value_dims[None, :]
    is_kept = is_key[:, None] & is_value[None, :] & has_state
    matrix = tl.load(tile, mask=is_kept, other=0.0) * decay
    correction = rate * (v - tl.sum(matrix * k[:, None], axis=0))
    matrix += k[:, None] * correction[None, :]
    tl.store(tile, matrix, mask=is_kept)
    result = tl.sum(matrix * q[:, None], axis=0).to(output.dtype.element_ty)
    tl.store(output + row * VALUE_HEADS * VALUE_SIZE + in_values, result, mask=is_value)
