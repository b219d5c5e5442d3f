"""Loading a model and its tokenizer from the hub, a folder or a plugin's factory."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import safetensors.torch
import torch
import transformers

from grpohub.errors import UsageError, blame
from grpohub.model import deferred, multimodal, quantization
from grpohub.model.deferred_loading import deferring
from grpohub.model.preprocessing import Preprocessor, load_tokenizer
from grpohub.types.model_source import Source


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed code that uses torch's global generator, and restore that afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def load_base(
    source: Source,
    dtype: torch.dtype,
    needs_template: bool,
    *,
    trains: bool = False,
    dequantized: bool = False,
    defers: bool = False,
) -> tuple[Any, Preprocessor]:
    """The model without its adapter, and its tokenizer.

    If it `trains`, gradients must pass through it. If `dequantized`, it has only plain layers.
    If it `defers`, the matrices of plain layers are not read yet. A plugin's are in memory anyway.
    """
    transformers.logging.disable_progress_bar()
    if source.factory is not None:
        return _build(source, source.factory, dtype, needs_template)
    config = load_config(source.base, source.revision)
    if source.quantization == "nf4":
        quantization.check_nf4_applies(source.base, config)
    quantization.prepare_stored_quantization(source.base, config, trains)
    preprocessor = load_preprocessor(source, config, needs_template)
    loads_quantized = source.quantization == "nf4" or quantization.loads_quantized(config)
    with deferring() if defers and not loads_quantized else nullcontext():
        model = _load_weights(source, config, dtype)
    quantization.set_compute_dtype(model, dtype)
    if dequantized and quantization.is_quantized(model):
        quantization.dequantize(source.base, model, dtype)
        if not defers:
            deferred.load(model.parameters())
    if not quantization.is_quantized(model):
        # transformers leaves this in a multimodal model's text config after it dequantises.
        vars(model.config.get_text_config()).pop("quantization_config", None)
    return model, preprocessor


def load_preprocessor(source: Source, config: Any, needs_template: bool) -> Preprocessor:
    # An adapter may have been trained with added tokens, or with its own chat template.
    has_tokenizer = source.adapter and (source.adapter / "tokenizer_config.json").exists()
    location = str(source.adapter) if has_tokenizer else source.base
    revision = source.revision
    with _loading(location):
        processor_files = multimodal.read_processor(config, source.base, source.adapter, revision)
        preprocessor = Preprocessor(load_tokenizer(location, config, revision), processor_files)
    _check_template(source.base, preprocessor.tokenizer, needs_template)
    return preprocessor


def load_config(name: str, revision: str | None = None) -> Any:
    with _loading(name, revision):
        return transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )


def cast_weights(model: Any, dtype: torch.dtype) -> None:
    """Cast the weights, except quantised ones and those that the model's class keeps in float32."""
    kept = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(re.search(part, name) for part in kept):
            deferred.cast(parameter, dtype)
    sub_configs = (getattr(model.config, name, None) for name in model.config.sub_configs)
    for config in (model.config, *filter(None, sub_configs)):
        config.dtype = dtype


def _load_weights(source: Source, config: Any, dtype: torch.dtype) -> Any:
    with blame(f"the adapter in {source.adapter} could not be loaded"):
        auto_class = multimodal.auto_class(config, source.adapter)
    # torch's fused attention has no soft-capping.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": "eager" if capped else None}
    stored_method = quantization.stored_method(config)
    if source.quantization == "nf4" or stored_method == quantization.BITSANDBYTES:
        # Quantising on the CPU gives the same 4 bits on every machine, also in an export.
        options["device_map"] = "cpu"
    with _loading(source.base, source.revision):
        if source.quantization == "nf4" and stored_method is None:
            options["quantization_config"] = quantization.nf4_config(
                _not_for_nf4(config, auto_class)
            )
            if config.dtype != dtype:
                # Rounding the weights first would make their 4 bits depend on the precision.
                options["dtype"] = torch.float32
        model, report = auto_class.from_pretrained(
            source.base,
            config=config,
            revision=source.revision,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"model {source.base!r} lacks {len(missing)} of the weights of a causal language "
            f"model, such as {missing[0]}; choose a whole causal model."
        )
    if options["dtype"] != dtype:
        cast_weights(model, dtype)
    return model


def _not_for_nf4(config: Any, auto_class: Any) -> list[str] | None:
    """A multimodal model's towers, which an export must keep as they are, and its output head."""
    if not multimodal.is_multimodal(config):
        return None
    with torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config))
    head = model.get_output_embeddings()
    return multimodal.towers(model) + [name for name, m in model.named_modules() if m is head]


def _build(
    source: Source, factory: Callable[[], tuple[Any, Any]], dtype: torch.dtype, needs_template: bool
) -> tuple[Any, Preprocessor]:
    with (
        blame(f"model {source.base!r} did not give a model and its tokenizer"),
        seeded(source.seed),
    ):
        model, tokenizer = factory()
        preprocessor = Preprocessor.of(tokenizer, getattr(model, "config", None))
        _check_template(source.base, preprocessor.tokenizer, needs_template)
        if source.weights is not None:
            safetensors.torch.load_model(model, source.weights / "model.safetensors")
        # Buffers, such as rotary frequencies, keep their precision.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
    return model, preprocessor


def _check_template(name: str, tokenizer: Any, needed: bool) -> None:
    if needed and not getattr(tokenizer, "chat_template", None):
        raise UsageError(
            f"model {name!r} has no chat template, so messages cannot be turned into tokens. "
            "Choose its instruction-tuned version, or set chat.template: to `plain`, which "
            "continues the prompt's text, to a Jinja file, or to another model's name."
        )


@contextmanager
def _loading(name: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        commit = f" at its commit {revision}" if revision else ""
        raise UsageError(
            f"model {name!r} could not be loaded{commit}: {cause}\n--model takes a causal language "
            "model on the Hugging Face hub, its folder, a run, or a model in `grpohub list`."
        ) from error
