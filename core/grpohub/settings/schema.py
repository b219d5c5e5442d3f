"""Every setting, as one pydantic tree."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_LR = 1e-4
ALL_WEIGHTS_LR = 3e-6

Seconds = Annotated[float, Field(gt=0)]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class RewardSettings(Table):
    model_config = ConfigDict(extra="allow")

    name: str | None = None
    """The reward to use. The label, if not given."""
    weight: float = 1.0
    """Its factor in the sum. At 0 it is only tracked."""
    timeout: Seconds = 300
    """Seconds that one call may take."""
    isolate: bool = False
    """Whether it runs in a process of its own, which is killed when a call overruns."""
    on_failure: float | None = None
    """The value to use when it cannot score. Without one, the episode is left out."""

    @property
    def options(self) -> dict[str, Any]:
        """Every other key."""
        return dict(self.model_extra or {})


class Batch(Table):
    prompts: PositiveInt = 4
    """Tasks in a step; for `sft`, examples."""
    group_size: PositiveInt = 8
    """Episodes for each task."""


class Rollout(Table):
    max_turns: PositiveInt | None = None
    """Replies in an episode. The environment's own limit, if not given."""
    max_context: PositiveInt | None = None
    """Tokens in an episode. The model's own limit, if not given."""
    timeout: Seconds = 300
    """Seconds that one call to the environment may take."""
    concurrency: PositiveInt = 256
    """Episodes in play at once."""
    lockstep: bool = True
    """Whether each turn waits for all environments, which makes a CPU run repeat to the bit."""


class Chat(Table):
    system: str | None = None
    """A system message, put before the environment's own."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    renderer: str | None = None
    """A renderer of the `renderers` package, to use in place of the chat template."""


class Sampling(Table):
    max_tokens: PositiveInt = 256
    """Tokens in one reply."""
    temperature: PositiveFloat = 1.0
    """For training rollouts. The learner uses it too."""
    max_kl: PositiveFloat = 0.05
    """The run stops if `staleness/kl` exceeds this."""
    max_rows: PositiveInt = 64
    """Replies decoded at once."""
    cache_gb: PositiveFloat = 2.0
    """Memory for cached keys and values. One longer episode still fits."""


class Algorithm(Table):
    advantage: str = "grpo"
    """Its options go under `advantages.<name>`."""
    loss: str = "ppo"
    """Its options go under `losses.<name>`."""


class Optimizer(Table):
    name: Literal["adamw"] = "adamw"
    """The optimiser."""
    lr: NonNegativeFloat | None = None
    """If not given, 1e-4 for LoRA and 3e-6 for all weights."""
    warmup: NonNegativeInt = 5
    """Updates over which the rate rises linearly."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled decay."""
    clip: NonNegativeFloat = 1.0
    """The largest norm of the whole gradient. 0 turns clipping off."""


class Lora(Table):
    rank: NonNegativeInt = 16
    """0 trains all weights. The adapter's alpha is twice its rank."""
    targets: str | Annotated[list[str], Field(min_length=1)] = "all-linear"
    """Names of the layers to adapt."""


class Learner(Table):
    token_budget: PositiveInt | None = None
    """Tokens in a micro-batch, which sets peak memory. 768 on a CPU, 8,192 on a GPU."""
    prefix_tree: bool = True
    """False trains on plain padded batches: the same gradient, more slowly."""


class Eval(Table):
    every: NonNegativeInt = 10
    """Steps between evaluations, besides the first and last. 0 turns all evaluation off."""
    tasks: PositiveInt = 64
    """The most held-out tasks to use."""
    draws: PositiveInt = 1
    """Episodes for each task."""
    temperature: NonNegativeFloat | None = None
    """If not given, 0 (greedy) for one draw and `sampling.temperature` for more."""


class Sft(Table):
    data: Path | None = None
    """Conversations in JSON Lines for `grpohub sft`, in place of the environment's `solve`."""


class Checkpoint(Table):
    every: NonNegativeInt = 50
    """Steps between checkpoints, besides the last. 0 saves only the last."""
    keep: PositiveInt = 2
    """How many of the newest to keep."""


class Settings(Table):
    environment: str
    """The environment's name, or `file.py:Class`."""
    model: Annotated[str, Field(min_length=1)] = DEFAULT_MODEL
    """A model on the hub, a folder, a run, or a model plugin."""
    steps: PositiveInt = 100
    """Batches to sample and learn from."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """All of a run's randomness derives from it."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`auto` takes CUDA, else MPS, else the CPU."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` takes bfloat16 on a CUDA GPU that has hardware for it."""
    default_rewards: bool = True
    """Whether the environment's own rewards apply. `--reward` turns this off."""
    env: dict[str, Any] = {}
    rewards: dict[str, RewardSettings] = {}
    batch: Batch = Batch()
    rollout: Rollout = Rollout()
    chat: Chat = Chat()
    sampling: Sampling = Sampling()
    algorithm: Algorithm = Algorithm()
    advantages: dict[str, dict[str, Any]] = {}
    losses: dict[str, dict[str, Any]] = {}
    optimizer: Optimizer = Optimizer()
    lora: Lora = Lora()
    learner: Learner = Learner()
    sft: Sft = Sft()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
