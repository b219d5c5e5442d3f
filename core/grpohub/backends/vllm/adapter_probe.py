"""Finding the layers whose LoRA weights a server loads and then ignores.

For each kind of layer, a throw-away adapter has large random weights there and nowhere else. A
server that applies them gives other log-probs than it does without them.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from grpohub.backends.vllm.fingerprint import Fingerprint, mean_difference
from grpohub.errors import UsageError
from grpohub.model.trainable import TrainableModel
from grpohub.types.sampling import Weights

ServerFingerprints = Callable[[Weights], Mapping[str, Fingerprint]]
"""Each server's log-probs of the fixed text under an adapter, by the server's name."""

UPDATE_STD = 0.3
"""Of the entries that a probe adds to a weight matrix. Pretrained ones have about 0.01 to 0.2."""
CLEAR_CHANGE = 0.3
"""A mean change of the log-probs, in nats, that rounding to 16 bits cannot explain."""
SMALLEST_CHANGE = 0.02
"""A layer that changes the trainer's log-probs less than this has no say in a text's tokens."""
IGNORED_RATIO = 3
"""A server ignores a layer if the trainer's log-probs change this many times more than its own."""


def check_adapter_is_applied(
    model: TrainableModel,
    on_servers: ServerFingerprints,
    on_trainer: Callable[[Weights], Fingerprint],
) -> None:
    """Raise a `UsageError` that names the layers, if a server ignores any that train."""
    kinds = _layers_by_kind(model.model)
    current = model.weights()
    baselines = on_servers(current)
    ignored: dict[str, list[str]] = {server: [] for server in baselines}
    for kind, layers in kinds.items():
        probe = _with_random_layers(current, layers)
        for server, found in on_servers(probe).items():
            change = mean_difference(found, baselines[server])
            if change > CLEAR_CHANGE or math.isnan(change):
                continue
            # Some layers matter little, or not at all for text. The trainer tells how much.
            expected = mean_difference(on_trainer(probe), on_trainer(current))
            if expected > max(SMALLEST_CHANGE, IGNORED_RATIO * change):
                ignored[server].append(kind)
    for server, names in ignored.items():
        if names:
            applied = [kind for kind in kinds if kind not in names]
            raise UsageError(
                f"vLLM at {server} ignores LoRA weights on {', '.join(names)}, so it would not "
                f"sample from the trainer's policy. {_advice(model, names, applied)}"
            )


def _layers_by_kind(model: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """The adapted layers by name, grouped as in `model.layers.*.mlp.up_proj`."""
    kinds: dict[str, dict[str, Any]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            kind = re.sub(r"\.\d+(?=\.|$)", ".*", name)
            # PEFT adapts fused experts by nesting one wrapper for each of their parameters.
            if parameter := getattr(layer, "parameter_name", None):
                kind = f"{kind.replace('.base_layer', '')}.{parameter}"
            kinds.setdefault(kind, {})[name] = layer
    return kinds


def _with_random_layers(weights: Weights, layers: Mapping[str, Any]) -> Weights:
    """These weights, with both LoRA factors of `layers` drawn at random."""
    rng = torch.Generator().manual_seed(0)
    tensors = dict(weights.tensors)
    for layer_name, layer in layers.items():
        # An entry of scaling x B x A is the sum of `rank` products of two random numbers.
        growth = layer.scaling["default"] * math.sqrt(layer.r["default"])
        std = math.sqrt(UPDATE_STD / abs(growth))
        for name, parameter in layer.named_parameters(prefix=layer_name):
            if name in tensors and name.startswith(f"{layer_name}.lora_"):
                tensors[name] = (std * torch.randn(parameter.shape, generator=rng)).to(
                    tensors[name]
                )
    # No real version is negative, so the trainer cannot take these for its current weights.
    return Weights(-1, tensors)


def _advice(model: TrainableModel, ignored: Sequence[str], applied: Sequence[str]) -> str:
    if model.source.adapter is not None:
        return "Merge the adapter first with `grpohub export`, or set sampling.backend = local."
    otherwise = "train all weights with lora.rank = 0, or set sampling.backend = local."
    ignored_names = {kind.rpartition(".")[2] for kind in ignored}
    targets = dict.fromkeys(kind.rpartition(".")[2] for kind in applied)
    usable = [target for target in targets if target not in ignored_names]
    if not usable:
        return f"Use a vLLM that applies them (Qwen3.5 needs 0.33 or later), {otherwise}"
    return f"Set lora.targets = {usable}, {otherwise}"
