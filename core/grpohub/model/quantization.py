"""Quantised weights: NF4 for QLoRA, and checkpoints that were published quantised."""

import copy
import functools
import inspect
import logging
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from grpohub.errors import UsageError, blame
from grpohub.model import deferred

log = logging.getLogger(__name__)

BITSANDBYTES = "bitsandbytes"
_ADVICE = "Choose the model's 16-bit checkpoint; quantization = nf4 holds that in 4 bits."


def stored_quantization(config: Any) -> dict[str, Any] | None:
    """The checkpoint's own `quantization_config`, if it was saved quantised."""
    stored = getattr(config, "quantization_config", None)
    return stored or getattr(config.get_text_config(), "quantization_config", None)


def stored_method(config: Any) -> str | None:
    """The name of the method that the checkpoint was quantised with, if any."""
    if not (stored := stored_quantization(config)):
        return None
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):
        return BITSANDBYTES
    return str(stored.get("quant_method"))


def prepare_stored_quantization(name: str, config: Any, trains: bool) -> None:
    """Make `config` ask for dequantised weights where it can. Refuse what would train wrongly.

    Some quantised layers, such as MXFP4 experts, have no backward pass. They raise no error, and
    the gradient silently lacks their part.
    """
    if not (stored := stored_quantization(config)):
        return
    method = stored_method(config)
    if method == BITSANDBYTES:
        require_bitsandbytes(f"model {name!r} is quantised with bitsandbytes, so it")
        return
    if method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        # transformers would read the quantised numbers as if they were plain weights.
        raise UsageError(
            f"model {name!r} is quantised with {method}, which transformers cannot read. {_ADVICE}"
        )
    if "dequantize" in inspect.signature(AUTO_QUANTIZATION_CONFIG_MAPPING[method]).parameters:
        log.info("The %s weights of %s are dequantised as they load.", method, name)
        stored["dequantize"] = True
        return
    if not trains:
        return
    refusal = f"model {name!r} is quantised with {method}, which cannot be trained"
    try:
        is_trainable = AutoHfQuantizer.from_config(dict(stored), pre_quantized=True).is_trainable
    except Exception as error:  # Each method fails in its own way when its package is missing.
        raise UsageError(f"{refusal} here ({error}). {_ADVICE}") from error
    if not is_trainable:
        raise UsageError(f"{refusal}: its layers have no backward pass. {_ADVICE}")


def loads_quantized(config: Any) -> bool:
    """Whether the model gets quantised layers, after `prepare_stored_quantization`."""
    stored = stored_quantization(config)
    return bool(stored and not stored.get("dequantize"))


def require_bitsandbytes(subject: str) -> None:
    try:
        import bitsandbytes  # noqa: F401
    except ImportError as error:
        raise UsageError(
            f"{subject} needs grpohub's extra `qlora`: pip install bitsandbytes"
        ) from error


def check_nf4_applies(name: str, config: Any) -> None:
    """Refuse a checkpoint that is quantised already, unless it is in bitsandbytes' 4 bits."""
    require_bitsandbytes("quantization = nf4")
    if (stored := stored_quantization(config)) and not stored.get("load_in_4bit"):
        raise UsageError(
            f"quantization = nf4 needs unquantised weights, but model {name!r} is quantised with "
            f"{stored_method(config)}. Drop the setting, or choose the model's 16-bit checkpoint."
        )


def nf4_config(unquantized_modules: Sequence[str] | None) -> Any:
    """NF4 with double quantisation, as in QLoRA (arXiv 2305.14314). None skips only the head."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=unquantized_modules,
    )


def is_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def four_bit_layers(model: Any) -> dict[str, Any]:
    if not getattr(model, "is_loaded_in_4bit", False):
        return {}
    from bitsandbytes.nn import Linear4bit

    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear4bit)}


def set_compute_dtype(model: Any, dtype: torch.dtype) -> None:
    """Make the 4-bit layers compute in `dtype`, in the same way with and without gradients."""
    for layer in four_bit_layers(model).values():
        layer.compute_dtype = dtype
        layer.compute_type_is_set = True
        layer.weight.quant_state.dtype = dtype
        # On some CPUs, the first call in eval mode would repack the weight for an inference
        # kernel, which computes in bfloat16 and has no backward pass.
        layer.support_avx512bf16_for_cpu = False


def copy_repacked_weights(model: Any) -> None:
    """Give the model its own copy of each 4-bit weight that was repacked for inference on a CPU.

    `state_dict` undoes the repacking in place, which must not reach another model's weights.
    """
    for layer in four_bit_layers(model).values():
        if not getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
            continue
        layer.weight = copy.deepcopy(layer.weight)
        state = layer.weight.quant_state
        if not state.original_nested:
            # bitsandbytes 0.51 transposes the scales back only under double quantisation.
            state.absmax = state.absmax.T.flatten().float()


def dequantize(name: str, model: Any, dtype: torch.dtype) -> None:
    """Replace each quantised layer by a plain one with the weights that it computed with.

    Those of 4-bit layers are deferred, since they take eight times as much memory in float32.
    """
    if layers := four_bit_layers(model):
        for layer_name, layer in layers.items():
            model.set_submodule(layer_name, _plain_layer(layer, dtype))
        model.hf_quantizer.remove_quantization_config(model)
    else:
        _dequantize_whole(name, model, dtype)
    model.is_loaded_in_4bit = False
    model.is_loaded_in_8bit = False


def _dequantize_whole(name: str, model: Any, dtype: torch.dtype) -> None:
    verbosity = transformers.logging.get_verbosity()
    # transformers warns about the dtype, whichever one is given.
    transformers.logging.set_verbosity_error()
    try:
        with blame(f"model {name!r} cannot be dequantised, as exporting or lora.rank = 0 needs"):
            model.dequantize(dtype)
    finally:
        transformers.logging.set_verbosity(verbosity)


def _plain_layer(layer: Any, dtype: torch.dtype) -> Any:
    # transformers would turn GPT-2's layers into `Linear`, and save their weights transposed.
    is_transposed = getattr(layer, "source_cls", None) is Conv1D
    sizes = layer.in_features, layer.out_features
    with torch.device("meta"):
        plain = Conv1D(*sizes[::-1]) if is_transposed else torch.nn.Linear(*sizes)
    reader = functools.partial(_dequantized_rows, layer.weight, is_transposed, dtype)
    plain.weight = deferred.deferred(plain.weight.to(dtype), reader)
    plain.bias = layer.bias
    return plain


def _dequantized_rows(
    weight: Any, is_transposed: bool, dtype: torch.dtype, rows: slice
) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit

    whole = dequantize_4bit(weight.data, weight.quant_state).to(dtype)
    return (whole.T if is_transposed else whole)[rows].contiguous()
