"""A fake H100: CUDA tensors have shapes but no values, and all that runs on them is recorded.

Tensors on the CPU stay real. Whatever the host reads from the device is zero. An operator that
mixes devices raises, and so does one whose output's shape depends on values.
"""

import fake_cuda_build  # noqa: F401

# isort: split

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, create_function_from_signature

H100 = GPUTarget("cuda", 90, 32)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_WITHOUT_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "device", "promote_types"),
}


class Variant(NamedTuple):
    """A Triton kernel as it is compiled for some arguments."""

    source: ASTSource
    options: dict[str, Any]

    def compile(self, architecture: int) -> Any:
        return triton.compile(self.source, GPUTarget("cuda", architecture, 32), self.options)


@dataclass
class Record:
    kernels: Counter[str] = field(default_factory=Counter)
    """The operators and Triton kernels that ran on the device, without views and allocations."""
    syncs: Counter[str] = field(default_factory=Counter)
    """The operators at which the host would wait for the device."""
    compiled: list[Variant] = field(default_factory=list)


class FakeGpu(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._variants: set[str] = set()
        self._binders: dict[JITFunction, Any] = {}
        self.record = Record()

    def start_record(self) -> Record:
        self.record = Record()
        return self.record

    def __torch_dispatch__(
        self, op: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        # In inference mode, operators such as `linear` and `to` arrive before they are taken apart.
        if (
            torch.is_inference_mode_enabled()
            and op.namespace == "aten"
            and op.has_kernel_for_dispatch_key(_COMPOSITE)
        ):
            with self:
                return op._op_dk(_COMPOSITE, *arguments, **named)
        tensors = [x for x in tree_leaves((arguments, named)) if isinstance(x, torch.Tensor)]
        target = named.get("device")
        if not (
            any(isinstance(x, FakeTensor) for x in tensors) or (target and target.type == "cuda")
        ):
            return op(*arguments, **named)
        name = op.overloadpacket.__name__
        if name in ("_local_scalar_dense", "equal"):
            self.record.syncs[name] += 1
            return name == "equal" or torch.zeros((), dtype=tensors[0].dtype).item()
        if name == "_to_copy" and target and target.type == "cpu":
            self.record.syncs["copy to the host"] += 1
            return torch.zeros(tensors[0].shape, dtype=named.get("dtype") or tensors[0].dtype)
        is_asynchronous = named.get("non_blocking") or (name == "copy_" and any(arguments[2:]))
        if any(x.ndim and not isinstance(x, FakeTensor) for x in tensors) and not is_asynchronous:
            self.record.syncs[f"{name} from the host"] += 1
        if not op.is_view and name not in _WITHOUT_KERNEL:
            self.record.kernels[name] += 1
        with self._fake:
            return op(*arguments, **named)

    def launch(self, kernel: Any, arguments: Any, named: dict[str, Any]) -> None:
        """Record a Triton launch, and the variant if Triton would have to compile it."""
        self.record.kernels[kernel.__name__] += 1
        backend = make_backend(H100)
        if kernel not in self._binders:
            binder = create_function_from_signature(kernel.signature, kernel.params, backend)
            self._binders[kernel] = binder
        arguments, named = tree_map(_as_pointer, (arguments, named))
        bound, specialization, options = self._binders[kernel](*arguments, **named)
        if (
            key := f"{kernel.fn.__module__} {kernel.__name__} {specialization} {options}"
        ) not in self._variants:
            self._variants.add(key)
            _, *parts = kernel._pack_args(backend, named, bound, specialization, options)
            self.record.compiled.append(Variant(ASTSource(kernel, *parts), options))


def _as_pointer(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cuda:
        raise RuntimeError(f"a Triton kernel was given a tensor on {value.device}")
    pointer = triton.MockTensor(value.dtype)
    offset = value.storage_offset() * value.element_size()
    pointer.data_ptr = lambda: offset
    return pointer


@contextlib.contextmanager
def fake_gpu() -> Iterator[FakeGpu]:
    gpu = FakeGpu()

    def launch(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **named: Any) -> None:
        gpu.launch(kernel, arguments, named)

    def launch_untuned(tuner: Any, *arguments: Any, **named: Any) -> None:
        tuner.fn.run(*arguments, **named, **tuner.configs[0].all_kwargs())

    # PEFT imports this on first use, and it would then look for a real driver.
    with contextlib.suppress(ImportError):
        import bitsandbytes  # noqa: F401

    replacements = {
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.is_bf16_supported": lambda *arguments, **named: True,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.get_device_capability": lambda device=None: (9, 0),
        "torch.cuda.device": lambda device: contextlib.nullcontext(),
        "torch._subclasses.fake_tensor.FakeTensorMode.avoid_device_init": True,
        # `Module.to` swaps fake parameters, which fails on those that anything else refers to.
        "torch.utils.swap_tensors": lambda old, new: setattr(old, "data", new.data),
        "torch.Generator": _CpuGenerator,
        # transformers skips some checks of values on fake tensors, which would hide their syncs.
        "transformers.utils.import_utils.is_fake_tensor": lambda tensor: False,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(mock.patch.object(JITFunction, "run", launch))
        stack.enter_context(mock.patch.object(Autotuner, "run", launch_untuned))
        stack.enter_context(mock.patch.object(FakeTensor, "data_ptr", lambda tensor: 0))
        # `torch.tensor` then builds its result on the CPU, and copies it where the mode sees that.
        torch._C._set_only_lift_cpu_tensors(True)
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        yield stack.enter_context(gpu)


class _CpuGenerator(torch.Generator):
    def __new__(cls, device: Any = None) -> Any:
        return super().__new__(cls)
