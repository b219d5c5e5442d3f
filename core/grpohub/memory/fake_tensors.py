"""Running a model on fake tensors, which have shapes and dtypes but no memory and no values.

They are CPU tensors even in a plan for CUDA, because a CPU build of torch cannot fake any other.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from grpohub.memory.hardware import Hardware
from grpohub.model.attention.varlen import flash_varlen
from grpohub.model.kernel_catalog import Kernels
from grpohub.model.recurrent.delta_rule import CHUNK, Lengths
from grpohub.model.recurrent.interface import DeltaRuleInputs

MAX_REAL_ELEMENTS = 2**14
MAX_OPERATORS = 6_000
"""A model that loops over its tokens would otherwise hold up a plan for minutes."""


class TooManyOperators(Exception):
    """A trace was stopped at `MAX_OPERATORS`."""


class _FakeCpuMode(FakeTensorMode):
    @property
    def avoid_device_init(self) -> bool:
        # Without a GPU, torch would replace its CUDA device guard for the rest of the process.
        return False


class FakeTensors(TorchDispatchMode):
    """Makes all tensors fake but small ones that no weight went into, such as indices.

    Code may read those on the host. Whatever it reads from a fake tensor is zero.
    """

    def __init__(self, model: nn.Module) -> None:
        """Replaces the meta model's weights by fake ones."""
        super().__init__()
        # A GPU kernel that was given a fake tensor's null pointer would break CUDA for the run.
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._fake = _FakeCpuMode(allow_non_fake_inputs=True)
        self._operators = 0
        with self._fake:
            for module in model.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    fake = torch.empty(weight.shape, dtype=weight.dtype)
                    setattr(module, name, nn.Parameter(fake, weight.requires_grad))
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        kwargs = kwargs or {}
        self._operators += 1
        if self._operators > MAX_OPERATORS:
            raise TooManyOperators(f"it runs more than {MAX_OPERATORS:,} operators")
        is_real = FakeTensor not in types
        if torch.Tag.data_dependent_output in op.tags:
            return op(*args, **kwargs) if is_real else False
        if op is torch.ops.aten._grouped_mm.default:
            # The fake operator takes only bfloat16, although the real one takes float32 too.
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        with self._fake:
            output = op(*args, **kwargs)
        if is_real and isinstance(output, Tensor) and output.numel() <= MAX_REAL_ELEMENTS:
            return op(*args, **kwargs)
        return output


def fake_kernels(hardware: Hardware) -> Kernels:
    """Stand-ins that save what the hardware's kernels save, and need neither CUDA nor Triton."""
    if not hardware.is_cuda:
        return Kernels()
    is_16_bit = hardware.dtype == torch.bfloat16
    return Kernels(
        varlen_attention=flash_varlen if is_16_bit else None,
        delta_rule=_delta_rule if is_16_bit and hardware.has_gpu_extra else None,
        rms_norm=lambda x, weight, eps, offset: _SavesInputs.apply(x, weight),
        swiglu=_SavesInputs.apply,
    )


class _SavesInputs(torch.autograd.Function):
    """A fused kernel whose output is like its first input."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return inputs[0].new_empty(inputs[0].shape)


def _delta_rule(
    inputs: DeltaRuleInputs, initial: Tensor, lengths: Lengths
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention also saves a matrix over the pairs of tokens in each chunk."""
    pairs = inputs.value.new_empty(*inputs.beta.shape, CHUNK)
    return _SavesInputs.apply(inputs.value, *inputs, initial, pairs), torch.empty_like(initial)
