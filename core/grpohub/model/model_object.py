"""A model that the user holds in memory: checking it, hashing it, and copying it.

Nothing here changes the user's model or tokenizer.
"""

import copy
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper

from grpohub.errors import UsageError, blame
from grpohub.model import multimodal
from grpohub.model.preprocessing import load_tokenizer
from grpohub.model.quantization import copy_repacked_weights, is_quantized

log = logging.getLogger(__name__)

_GIVE_TOKENIZER = "Pass model=(model, tokenizer)."
# The hooks of these packages move tensors or record outputs, and do not change the logits.
_NEUTRAL_PACKAGES = ("transformers", "peft", "accelerate")
_NOT_HASHED = ("_name_or_path", "transformers_version", "architectures", "dtype", "use_cache")


class ModelObject:
    """A transformers model or a PeftModel, with its tokenizer or processor."""

    def __init__(self, given: Any) -> None:
        is_pair = isinstance(given, tuple | list) and len(given) == 2
        model, preprocessor = given if is_pair else (given, None)
        _check_model(model)
        self._peft_model = model if isinstance(model, peft.PeftModel) else None
        self._base = _base_model(model)
        self._preprocessor = _find_tokenizer(self._base) if preprocessor is None else preprocessor
        is_processor = isinstance(self._preprocessor, transformers.ProcessorMixin)
        self._tokenizer = self._preprocessor.tokenizer if is_processor else self._preprocessor
        _check_tokenizer(self._tokenizer)
        self.digest = _digest(self._base, self._tokenizer)
        """A hash of the weights without any adapter, of the config, and of the tokenizer."""
        self.description = f"{type(self._base).__name__} {self.digest}"
        self.custom_part = next(_custom_parts(self._base), None)
        """What `from_pretrained` would not build again from a saved copy, if anything."""
        if self.custom_part and (self.has_adapter or is_quantized(self._base)):
            raise UsageError(
                f"the model has {self.custom_part}, so it must have plain weights. Merge an "
                "adapter with merge_and_unload(), and load the model without quantisation."
            )
        self._warn_of_surprises()

    @property
    def has_adapter(self) -> bool:
        return self._peft_model is not None

    def copy(self, name: str) -> tuple[Any, Any]:
        """A copy on the CPU to train, and its tokenizer or processor."""
        on_cpu: dict[int, Any] = {id(b): b.to("cpu", copy=True) for b in self._base.buffers()}
        for parameter in self._base.parameters():
            data = parameter.detach().to("cpu", copy=True)
            on_cpu[id(parameter)] = torch.nn.Parameter(data, parameter.requires_grad)
        model = copy.deepcopy(self._base, on_cpu)
        # PEFT saves this as an adapter's base, and the weights under the old name may differ.
        model.name_or_path = name
        model.config.name_or_path = name
        return model, copy.deepcopy(self._preprocessor)

    def save_base(self, folder: Path) -> None:
        """Write the model without any adapter, as `from_pretrained` loads it."""
        transformers.logging.disable_progress_bar()
        self._base.save_pretrained(folder)
        self._preprocessor.save_pretrained(folder)
        files: dict[str, bytes] = {}
        if self._preprocessor is self._tokenizer and (name := self._base.name_or_path):
            # Text needs no processor, but an export of a multimodal model should have it.
            with suppress(OSError, ValueError):
                files = multimodal.read_processor(self._base.config, name, None)
        for file, content in files.items():
            (folder / file).write_bytes(content)

    def save_adapter(self, folder: Path, base: Path) -> None:
        """Write the active adapter, as one for the model in the folder `base`."""
        model: Any = self._peft_model
        (name,) = model.active_adapters
        config = copy.deepcopy(model.peft_config[name])
        config.base_model_name_or_path = str(base)
        config.revision = None
        # Initialisations such as PiSSA change the base, and would do so again on each load.
        config.init_lora_weights = True
        config.save_pretrained(folder)
        weights = peft.get_peft_model_state_dict(model, None, name, save_embedding_layers=False)
        tensors = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in weights.items()}
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    def _warn_of_surprises(self) -> None:
        parameters = list(self._base.parameters())
        if any(parameter.is_cuda for parameter in parameters):
            log.warning(
                "grpohub works on a copy of the model, so yours takes GPU memory besides. Keep it "
                "on the CPU to save that."
            )
        is_partly_frozen = len({parameter.requires_grad for parameter in parameters}) > 1
        is_as_loaded = not (self.custom_part or self.has_adapter or is_quantized(self._base))
        if is_partly_frozen and is_as_loaded:
            log.warning(
                "Some of the model's weights have requires_grad = False, which has no effect: the "
                "settings under `lora` say what is trained."
            )


def _check_model(model: Any) -> None:
    if not isinstance(model, transformers.PreTrainedModel | peft.PeftModel):
        raise UsageError(
            "`model` takes a name, a folder, or (model, tokenizer) with a transformers model or a "
            f"PeftModel, but got a {type(model).__name__} as the model."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UsageError(
            "some of the model's weights are offloaded or on the meta device; load it on the CPU, "
            "without device_map."
        )
    if isinstance(model, peft.PeftModel):
        _check_adapter(model)
        model = model.get_base_model()
    elif any(isinstance(layer, BaseTunerLayer) for layer in model.modules()):
        raise UsageError(
            "the model has adapter layers, but is no PeftModel. Pass what get_peft_model or "
            "PeftModel.from_pretrained returned, or the adapter's folder."
        )
    if not _is_from_transformers(model):
        return
    if not model.can_generate():
        raise UsageError(
            f"a {type(model).__name__} cannot generate text; load it with AutoModelForCausalLM."
        )
    # A saved copy would lack these, and grpohub's fused layers would skip them.
    for name, module in model.named_modules():
        functions = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if "forward" in vars(module):
            functions.append(module.forward)
        if not all(map(_is_neutral, functions)):
            raise UsageError(
                f"{name or 'the model'} has a hook or a replaced `forward`, which training would "
                "not run. Remove it, or put a module of your own class in that layer's place."
            )


def _check_adapter(model: Any) -> None:
    names = model.active_adapters
    if len(names) != 1 or not isinstance(model.peft_config[names[0]], peft.LoraConfig):
        raise UsageError(
            "a PeftModel must have one active adapter, of the type LoRA; choose one with "
            "set_adapter, or pass model.merge_and_unload()."
        )
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    if not layers:
        raise UsageError("the PeftModel's adapter is unloaded; pass the model that this returned.")
    if any(layer.merged or layer.disable_adapters for layer in layers):
        raise UsageError(
            "the PeftModel's adapter is merged or disabled; call unmerge_adapter() or "
            "enable_adapter_layers() first, or pass model.merge_and_unload()."
        )


def _base_model(model: Any) -> Any:
    """The model without PEFT's layers, as new modules that share the user's tensors."""
    model = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    tensors = itertools.chain(model.parameters(), model.buffers())
    with blame("the model cannot be copied"):
        base = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    _unwrap_layers(base)
    copy_repacked_weights(base)
    vars(base).pop("peft_config", None)
    return base


def _unwrap_layers(parent: torch.nn.Module) -> None:
    for name, child in parent.named_children():
        while isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            is_tuner = isinstance(child, BaseTunerLayer)
            child = child.get_base_layer() if is_tuner else child.original_module
            setattr(parent, name, child)
        _unwrap_layers(child)


def _find_tokenizer(model: Any) -> Any:
    """The tokenizer that lies where the model was loaded from."""
    name = model.name_or_path
    if not name:
        raise UsageError(
            "the model was not loaded by name, so its tokenizer cannot be found. " + _GIVE_TOKENIZER
        )
    not_found = f"no tokenizer was found in {name!r}, where the model is from. {_GIVE_TOKENIZER}"
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = load_tokenizer(name, config)
    except Exception as error:  # A missing tokenizer fails in many ways.
        raise UsageError(not_found) from error
    # From a folder without tokenizer files, transformers may build an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(not_found)
    if config.get_text_config().vocab_size != model.config.get_text_config().vocab_size:
        raise UsageError(
            f"the model's vocabulary was resized, so the tokenizer of {name!r} may not be its "
            f"own. {_GIVE_TOKENIZER}"
        )
    return tokenizer


def _check_tokenizer(tokenizer: Any) -> None:
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(
            "in model=(model, tokenizer), the second must be a transformers tokenizer, not a "
            f"{type(tokenizer).__name__}."
        )


def _digest(model: Any, tokenizer: Any) -> str:
    config = {k: v for k, v in model.config.to_diff_dict().items() if k not in _NOT_HASHED}
    vocabulary = sorted(tokenizer.get_vocab().items())
    facts = [config, vocabulary, tokenizer.chat_template, tokenizer.eos_token]
    digest = hashlib.sha256(json.dumps(facts, default=str).encode())
    for name, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _custom_parts(model: Any) -> Iterator[str]:
    if not _is_from_transformers(model):
        yield f"a class of its own, {type(model).__name__}"
        return
    if is_quantized(model):  # The saved config says how to replace its layers.
        return
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    with (
        blame("the model's config does not describe a causal language model"),
        torch.device("meta"),
    ):
        rebuilt = multimodal.auto_class(config, None).from_config(config)
    for name, _ in sorted(_structure(model) ^ _structure(rebuilt)):
        yield f"a layer that its config does not describe, {name or type(model).__name__}"


def _structure(model: Any) -> set[tuple[str, str]]:
    layers = {(name, repr(type(module))) for name, module in model.named_modules()}
    return layers | {(name, str(list(p.shape))) for name, p in model.named_parameters()}


def _is_neutral(function: Any) -> bool:
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", "")).partition(".")[0] in _NEUTRAL_PACKAGES


def _is_from_transformers(model: Any) -> bool:
    return type(model).__module__.startswith("transformers.models.")
