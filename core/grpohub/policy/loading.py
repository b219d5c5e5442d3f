"""Loading a model and its tokenizer from the hub, a folder or a plugin's factory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
import transformers

from grpohub.api.errors import UsageError, blame
from grpohub.policy.source import Source


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed code that uses torch's global generator, and restore that afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def load_base(source: Source, dtype: torch.dtype, needs_template: bool) -> tuple[Any, Any]:
    """The model without its adapter, and its tokenizer."""
    transformers.logging.disable_progress_bar()
    if source.factory is not None:
        return _build(source, source.factory, dtype, needs_template)
    with _loading(source.base):
        config = transformers.AutoConfig.from_pretrained(source.base, trust_remote_code=False)
    # An adapter may have been trained with added tokens, or with its own chat template.
    has_tokenizer = source.adapter and (source.adapter / "tokenizer_config.json").exists()
    location = str(source.adapter) if has_tokenizer else source.base
    with _loading(location):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location, config=config, trust_remote_code=False
        )
    _check_template(source.base, tokenizer, needs_template)
    # torch's fused attention has no soft-capping.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with _loading(source.base):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source.base,
            dtype=dtype,
            attn_implementation="eager" if capped else None,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"model {source.base!r} lacks {len(missing)} of the weights of a causal language "
            f"model, such as {missing[0]}; choose a whole causal model."
        )
    return model, tokenizer


def _build(
    source: Source, factory: Callable[[], tuple[Any, Any]], dtype: torch.dtype, needs_template: bool
) -> tuple[Any, Any]:
    with (
        blame(f"model {source.base!r} did not give a model and its tokenizer"),
        seeded(source.seed),
    ):
        model, tokenizer = factory()
        _check_template(source.base, tokenizer, needs_template)
        if source.weights is not None:
            safetensors.torch.load_model(model, source.weights / "model.safetensors")
        # Buffers, such as rotary frequencies, keep their precision.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
    return model, tokenizer


def _check_template(name: str, tokenizer: Any, needed: bool) -> None:
    if needed and not getattr(tokenizer, "chat_template", None):
        raise UsageError(
            f"model {name!r} has no chat template, so messages cannot be turned into tokens. "
            "Choose its instruction-tuned version, or set chat.template: to `plain`, which "
            "continues the prompt's text, to a Jinja file, or to another model's name."
        )


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UsageError(
            f"model {name!r} could not be loaded: {cause}\n--model takes a causal language model "
            "on the Hugging Face hub, its folder, a run folder, or a model in `grpohub list`."
        ) from error
