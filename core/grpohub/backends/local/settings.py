"""The local backend's defaults, and refusing what it cannot do. Nothing here imports torch."""

from grpohub.backends.ranks import current_rank
from grpohub.config.schema import LearnerSettings, Sampling, Settings
from grpohub.errors import UsageError
from grpohub.model.sources import describe_factory
from grpohub.types.model_source import Source

MAX_ROWS_ON_CPU = 64
MAX_ROWS_ON_GPU = 512
TOKEN_BUDGET_ON_CPU = 1280
TOKEN_BUDGET_ON_GPU = 8192


def max_rows(sampling: Sampling, on_cpu: bool) -> int:
    return sampling.max_rows or (MAX_ROWS_ON_CPU if on_cpu else MAX_ROWS_ON_GPU)


def token_budget(learner: LearnerSettings, on_cpu: bool) -> int:
    return learner.token_budget or (TOKEN_BUDGET_ON_CPU if on_cpu else TOKEN_BUDGET_ON_GPU)


def uses_fsdp(settings: Settings) -> bool:
    """Whether ranks shard the model. The memory plan may have turned `auto` into True before."""
    asked = settings.learner.fsdp
    return not settings.lora.rank if asked == "auto" else asked


def check_settings(settings: Settings, source: Source, trains: bool) -> None:
    """Refuse what cannot work with 4-bit weights."""
    if settings.backend != "local" or source.quantization != "nf4":
        return
    if source.factory is not None:
        raise UsageError(
            f"quantization = nf4 cannot quantise {describe_factory(source)}, which builds "
            "its own layers; drop the setting, or use a model in a folder or on the hub."
        )
    if trains and not settings.lora.rank:
        raise UsageError(
            "weights in 4 bits cannot train, so quantization = nf4 needs an adapter; set lora.rank "
            "above 0, or --set quantization=none."
        )
    if settings.sampling.backend == "vllm":
        raise UsageError(
            "with quantization = nf4, vLLM would sample from the unquantised weights, which are "
            "another policy; use sampling.backend = local, or --set quantization=none."
        )
    if trains and current_rank() is not None and uses_fsdp(settings):
        raise UsageError(
            "FSDP cannot shard the 4-bit weights of quantization = nf4; --set learner.fsdp=false, "
            "or --set quantization=none."
        )
