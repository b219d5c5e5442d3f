"""A loaded model with its adapter: which weights train, and how they are saved."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor

from grpohub.chat.images import TEXT_MODEL, ImageTokenizer
from grpohub.model import deferred, kernel_catalog, matmul, saving
from grpohub.model.adapter_folders import load_adapter, merge_adapter
from grpohub.model.adapters import fuse_adapters
from grpohub.model.device import Placement
from grpohub.model.kernels.probes import with_kernels
from grpohub.model.loading import load_base
from grpohub.model.memory import memory_for
from grpohub.model.multimodal import freeze_towers, is_within, tower_parameters, towers
from grpohub.model.new_adapters import has_fused_experts, with_new_adapter
from grpohub.model.precision import compute_dtypes
from grpohub.model.preprocessing import named_end_ids
from grpohub.model.probe import probe
from grpohub.model.tensor_files import LazyTensors, merged, rounded
from grpohub.model.vision.encoder import ImageEncoder
from grpohub.model.vision.processor import ImageProcessor
from grpohub.types.model_source import Source
from grpohub.types.sampling import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lora:
    """The shape of a new adapter."""

    rank: int
    alpha: float
    targets: str | Sequence[str]
    seed: int


class TrainableModel:
    """A model whose trainable weights are float32, whatever it computes in.

    With `lora` it trains an adapter: the source's own, or else a new one. Without, it trains all
    weights, unless it is `frozen`. If not `placed`, it stays on the CPU, with no `network`, until
    `place` is called. If it `defers`, the base's matrices are not read until then either.
    """

    def __init__(
        self,
        source: Source,
        placement: Placement,
        lora: Lora | None = None,
        *,
        frozen: bool = False,
        needs_template: bool = True,
        placed: bool = True,
        defers: bool = False,
        max_pixels: int | None = None,
    ) -> None:
        all_weights = lora is None and not frozen
        dtype = torch.float32 if all_weights else placement.dtype
        model, self._preprocessor = load_base(
            source, dtype, needs_template, trains=not frozen, dequantized=all_weights, defers=defers
        )
        self.tokenizer = self._preprocessor.tokenizer
        self.source = source
        self.placement = placement
        self.version = 0
        self.gather: Callable[[str], Tensor] | None = None
        """If the model is sharded, what gives rank 0 the whole parameter of a name."""
        self._adapter: Any = None
        self._saves_embeddings = False
        if source.adapter is not None:
            self._adapter, self._saves_embeddings = load_adapter(model, source.adapter)
        elif lora is not None:
            self._adapter = with_new_adapter(model, lora.rank, lora.alpha, lora.targets, lora.seed)
        if self._adapter is not None and source.revision:
            # PEFT's own loader then puts a checkpoint's adapter on the same commit.
            self._adapter.peft_config["default"].revision = source.revision
        if all_weights and self._adapter is not None:
            model = merge_adapter(self._adapter).requires_grad_(True)
            self._adapter = None
        if frozen and self._adapter is None:
            model.requires_grad_(False)
        freeze_towers(model)
        # transformers' own choice may copy an expert's weights for each of its tokens.
        if model.config.get_text_config()._experts_implementation == "auto":
            model.config._experts_implementation = "grouped_mm"
        if source.quantization == "nf4" and has_fused_experts(model):
            log.warning("NF4 holds only linear layers, so this model's experts are not quantised.")
        # Dropout stays off: with it, the trainer would score a policy that nothing sampled from.
        self.model = model.eval()
        fuse_adapters(model)
        self.image_processor: ImageProcessor | None = None
        self.image_encoder: ImageEncoder | None = None
        if tower_names := towers(model):
            files = self._preprocessor.processor_files
            self.image_processor = ImageProcessor(model.config, self.tokenizer, files, max_pixels)
            self.image_encoder = ImageEncoder(self.image_processor)
            named = model.named_modules()
            matmul.use_onednn(module for name, module in named if is_within(name, tower_names))
        merges = any(isinstance(layer, peft.tuners.lora.ParamWrapper) for layer in model.modules())
        if merges and placement.dtype == torch.bfloat16:
            log.warning("In bfloat16, small LoRA updates to the experts' weights round away.")
        if placed:
            self.place()

    def place(self) -> None:
        with memory_for("loading"):
            deferred.load(self.model.parameters(), self.placement.device)
            self.model.to(self.placement.device)
            self.probe()

    def frozen_copy(self, read: Callable[[str], Tensor]) -> "TrainableModel":
        """A copy for inference that takes no memory until it is placed. It shares the towers.

        `read` then gives it each parameter by name. Those that train here get the compute dtype.
        """
        # `deepcopy` takes what its memo holds for an object in place of copying it.
        memo: dict[int, Any] = {id(p): p for p in tower_parameters(self.model)}
        for name, parameter in self.model.named_parameters():
            dtype = self.placement.dtype if parameter.requires_grad else parameter.dtype
            like = torch.empty(parameter.shape, dtype=dtype, device="meta")
            reader = functools.partial(_read_rows, read, name)
            memo.setdefault(id(parameter), deferred.deferred(like, reader))
        frozen = copy.copy(self)
        frozen.model = copy.deepcopy(self.model, memo)
        return frozen

    def probe(self) -> None:
        network = probe(self.model, self.placement, len(self.tokenizer))
        network = replace(network, image_encoder=self.image_encoder)
        self.network = with_kernels(network, kernel_catalog.offered_kernels(self.placement))

    @property
    def images(self) -> ImageTokenizer:
        return self.image_processor or TEXT_MODEL

    @property
    def lora_rank(self) -> int:
        """The largest rank in the adapter, or 0 without an adapter."""
        if self._adapter is None:
            return 0
        config = self._adapter.peft_config["default"]
        return max([getattr(config, "r", 1), *getattr(config, "rank_pattern", {}).values()])

    @property
    def trainable(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    @property
    def matrices(self) -> list[Tensor]:
        """The trainable 2-D weights, without the embeddings and the output head."""
        modules = list(self.model.modules())
        tables = [m for m in modules if isinstance(m, torch.nn.Embedding)]
        vocabularies = {table.num_embeddings for table in tables}
        # Matching by size also finds a plugin's output head, and the adapters around them.
        vocabulary_layers = [
            m
            for m in modules
            if isinstance(getattr(m, "base_layer", m), torch.nn.Embedding)
            or getattr(m, "out_features", None) in vocabularies
        ]
        excluded = {id(p) for module in vocabulary_layers for p in module.parameters()}
        return [p for p in self.trainable.values() if p.ndim == 2 and id(p) not in excluded]

    @property
    def context_length(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def end_ids(self) -> set[int]:
        """Every token that the model or its tokenizer says ends a reply."""
        model = self.model
        generation_config = getattr(model, "generation_config", None)
        return named_end_ids(self.tokenizer, model.config, generation_config)

    def weights(self) -> Weights:
        """The current version. Its tensors change with the next update."""
        return Weights(self.version, self._whole(self.trainable))

    def _whole(self, parameters: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if self.gather is not None:
            return LazyTensors(parameters, self.gather)
        return {name: parameter.detach() for name, parameter in parameters.items()}

    def in_compute_dtypes(self, weights: Weights) -> Weights:
        """The weights in the dtypes that the forward pass uses. Each is rounded at its lookup."""
        dtypes = compute_dtypes(self.model, self.placement.dtype)
        return Weights(weights.version, rounded(weights.tensors, dtypes))

    def save(self, folder: Path) -> None:
        """Write what PEFT or transformers loads with `from_pretrained`."""
        self.save_weights(folder, self.weights())
        self._preprocessor.save(folder)

    def save_weights(self, folder: Path, weights: Weights, untied: bool = False) -> None:
        """Write these weights. With `untied`, a tied tensor is written under both its names."""
        parameters = merged(self._whole(dict(self.model.named_parameters())), weights.tensors)
        if self._adapter is not None:
            self._save_adapter(folder, parameters)
            return
        tensors = saving.model_tensors(self.model, parameters)
        if self.source.factory is None:
            saving.save_pretrained(self.model, folder, tensors, untied)
        else:
            saving.save_plugin_model(self.model, folder, tensors)

    def _save_adapter(self, folder: Path, parameters: Mapping[str, Tensor]) -> None:
        saved = set(self.trainable.values())
        if self._saves_embeddings:
            ends = self.model.get_input_embeddings(), self.model.get_output_embeddings()
            saved |= {parameter for end in filter(None, ends) for parameter in end.parameters()}
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        state = self._adapter.state_dict(keep_vars=True)
        for key, tensor in state.items():
            if tensor in saved:
                state[key] = parameters[names[tensor]].cpu()
        self._adapter.save_pretrained(
            folder, state_dict=state, save_embedding_layers=self._saves_embeddings
        )
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card

    @contextmanager
    def substituted(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Give the named parameters these values for a while, without copying them."""
        parameters = dict(self.model.named_parameters())
        originals = {name: parameters[name].data for name in tensors}
        try:
            for name, tensor in tensors.items():
                parameters[name].data = tensor
            yield
        finally:
            for name, tensor in originals.items():
                parameters[name].data = tensor


def _read_rows(read: Callable[[str], Tensor], name: str, rows: slice) -> Tensor:
    # With a single rank, gathering gives the shard itself.
    return read(name)[rows].clone()
