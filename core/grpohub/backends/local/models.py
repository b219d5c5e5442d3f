"""Loading the policy that the settings ask for."""

import functools
from collections.abc import Callable

from grpohub.backends.ranks import current_rank
from grpohub.chat.renderer import renderer_config
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.model.chat_templates import read_template, set_template
from grpohub.model.device import Placement, choose_placement
from grpohub.model.sources import describe_factory
from grpohub.model.trainable import Lora, TrainableModel
from grpohub.types.model_source import Source
from grpohub.types.seeds import derive


def policy_loader(
    settings: Settings, source: Source, frozen: bool = False
) -> Callable[..., TrainableModel]:
    """A picklable function that loads the same policy on any rank, not yet on its device."""
    if source.quantization == "nf4":
        _check_qlora(settings, source, frozen)
    if settings.chat.renderer:
        renderer_config(settings.chat.renderer)
    rank = 0 if frozen else settings.lora.rank
    alpha = settings.lora.alpha or 2 * rank
    lora = Lora(rank, alpha, settings.lora.targets, derive(settings.seed, "lora"))
    return functools.partial(
        _load,
        source,
        (settings.device, settings.precision),
        lora=lora if rank else None,
        template=read_template(settings.chat.template) if settings.chat.template else None,
        frozen=frozen,
        needs_template=not (settings.chat.renderer or settings.chat.template),
    )


def _check_qlora(settings: Settings, source: Source, frozen: bool) -> None:
    if source.factory is not None:
        raise UsageError(
            f"quantization = nf4 cannot quantise {describe_factory(source)}, which builds "
            "its own layers; drop the setting, or use a model in a folder or on the hub."
        )
    if not frozen and not settings.lora.rank:
        raise UsageError(
            "weights in 4 bits cannot train, so quantization = nf4 needs an adapter; set lora.rank "
            "above 0, or --set quantization=none."
        )
    if settings.sampling.backend == "vllm":
        raise UsageError(
            "with quantization = nf4, vLLM would sample from the unquantised weights, which are "
            "another policy; use sampling.backend = local, or --set quantization=none."
        )


def _placement(device: str, precision: str) -> Placement:
    return choose_placement(rank.device(device) if (rank := current_rank()) else device, precision)


def _load(
    source: Source, where: tuple[str, str], lora: Lora | None, template: str | None, **options: bool
) -> TrainableModel:
    policy = TrainableModel(source, _placement(*where), lora, placed=False, **options)
    if template is not None:
        set_template(policy.tokenizer, template)
    return policy
