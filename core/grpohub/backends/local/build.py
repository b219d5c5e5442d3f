"""Choosing and building the training backend for weights on this machine."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from grpohub.backends.distributed import Coordinator
from grpohub.backends.local.learning.batches import TOKEN_BUDGET_ON_CPU, TOKEN_BUDGET_ON_GPU
from grpohub.backends.local.learning.fsdp_backend import FsdpBackend
from grpohub.backends.local.learning.torch_backend import BackendConfig, TorchBackend
from grpohub.backends.local.models import policy_loader
from grpohub.backends.protocol import TrainingBackend
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.model.quantization import is_quantized
from grpohub.model.trainable import TrainableModel
from grpohub.types.model_source import Source


def build_backend(
    settings: Settings,
    source: Source,
    coordinator: Coordinator | None,
    without_interrupts: Callable[[], AbstractContextManager[None]],
) -> tuple[TrainingBackend, TrainableModel]:
    """The backend, and the whole policy that it keeps up to date."""
    load_policy = policy_loader(settings, source)
    if coordinator is not None and source.quantization == "nf4":
        raise UsageError(
            "FSDP cannot shard the 4-bit weights of quantization = nf4; run one process without "
            "torchrun, or --set quantization=none."
        )
    policy = load_policy()
    if coordinator is not None and is_quantized(policy.model):
        raise UsageError(
            f"FSDP cannot shard the quantised weights of model {source.base!r}; run one process "
            "without torchrun, or choose the model's 16-bit checkpoint."
        )
    # With FSDP and vLLM nothing runs the whole policy, so it stays in main memory.
    if coordinator is None or settings.sampling.backend == "local":
        policy.place()
    config = BackendConfig(
        optimizer=settings.optimizer.model_dump(exclude={"name"}),
        muon=settings.optimizer.name == "muon",
        token_budget=token_budget(settings, policy),
        prefix_tree=settings.learner.prefix_tree,
        # A run whose memory could not be planned still has `auto` here.
        activation_checkpointing=settings.learner.activation_checkpointing is True,
    )
    if coordinator is None:
        return TorchBackend(policy, config), policy
    return FsdpBackend(coordinator, load_policy, config, policy, without_interrupts), policy


def token_budget(settings: Settings, policy: TrainableModel) -> int:
    on_cpu = policy.placement.device.type == "cpu"
    return settings.learner.token_budget or (TOKEN_BUDGET_ON_CPU if on_cpu else TOKEN_BUDGET_ON_GPU)
