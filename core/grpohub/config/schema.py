"""Every setting, as one pydantic tree."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from grpohub.config import limits
from grpohub.isolation.faults import MAX_REWARD
from grpohub.types.text_limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_LR = 2e-4
ALL_WEIGHTS_LR = 3e-6
HELD_OUT_REWARD = "eval/reward"


def _is_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must look like http://127.0.0.1:8000")
    return text


def _magnitude_at_most(limit: float) -> AfterValidator:
    def check(value: float) -> float:
        if abs(value) > limit:
            raise ValueError(f"its magnitude may be at most {limit:,.0f}")
        return value

    return AfterValidator(check)


def _one_error(choices: str) -> WrapValidator:
    """Gives one error, where pydantic would give one for each member of the union."""

    def check(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"it must be {choices}") from None

    return WrapValidator(check)


Beta = Annotated[float, Field(ge=0, lt=1)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
OnOffAuto = Annotated[bool | Literal["auto"], _one_error("auto, true or false")]
CountOrAuto = Annotated[PositiveInt | Literal["auto"], _one_error("auto or an integer from 1")]
StepsOrAuto = Annotated[NonNegativeInt | Literal["auto"], _one_error("auto or an integer from 0")]
Seconds = Annotated[float, Field(gt=0)]
Url = Annotated[str, AfterValidator(_is_url)]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class RewardSettings(Table):
    model_config = ConfigDict(extra="allow")

    name: str | None = None
    """The reward to use. The label, if not given."""
    weight: Annotated[float, _magnitude_at_most(limits.MAX_REWARD_WEIGHT)] = 1.0
    """The reward's weight in the total. At 0 it is only logged."""
    timeout: Seconds = 300
    """The time limit of one call, in seconds."""
    isolate: bool = False
    """Whether it runs in a process of its own, which is killed when a call overruns."""
    on_failure: Annotated[float, _magnitude_at_most(MAX_REWARD)] | None = None
    """The value to use when it cannot score. Without one, the episode is left out."""

    @property
    def options(self) -> dict[str, Any]:
        """The reward's own options: every key that is not a field above."""
        return dict(self.model_extra or {})


class Batch(Table):
    prompts: Annotated[int, Field(gt=0, le=limits.MAX_EPISODES)] = 4
    """Tasks in a step; for `sft`, examples."""
    group_size: Annotated[int, Field(gt=0, le=limits.MAX_GROUP_SIZE)] = 8
    """Rollouts per task (TRL's `num_generations`)."""
    drop: bool = True
    """Whether a group whose advantages are all zero is left out of the loss."""
    refill: bool = False
    """Whether dropped groups are replaced by rollouts of new tasks (DAPO's dynamic sampling)."""
    max_refills: Annotated[int, Field(gt=0, le=limits.MAX_REPEATS)] = 8
    """The maximum number of refills in one step."""
    mask_overlong: bool = False
    """Whether an episode that ran into a token limit gets no loss. It stays in the baseline."""


class Difficulty(Table):
    tasks: NonNegativeInt = 0
    """Training tasks to measure with the starting model. Only those in range are trained on."""
    file: Path | None = None
    """Measurements to use instead, such as an earlier run's `difficulty.jsonl`."""
    above: float = 0.0
    """A task's mean reward must be over this."""
    below: float = 1.0
    """A task's mean reward must be under this."""


class Rollout(Table):
    max_turns: PositiveInt | None = None
    """Maximum turns per episode. The environment's own limit, if not given."""
    max_context: PositiveInt | None = None
    """Maximum tokens per episode. The model's own limit, if not given."""
    timeout: Seconds = 300
    """The time limit of one call to the environment, in seconds."""
    concurrency: Annotated[int, Field(gt=0, le=limits.MAX_CONCURRENCY)] = 256
    """Maximum episodes running at once."""
    lockstep: bool = True
    """Whether each turn waits for all environments, which makes a CPU run bitwise reproducible."""
    workers: NonNegativeInt = 0
    """Ray actors that run and score episodes. With 0 they run in the trainer's process."""


class Ray(Table):
    address: Annotated[str, Field(min_length=1)] | None = None
    """A running Ray cluster for `rollout.workers`. Without it, the run starts a local one."""


class Chat(Table):
    system: str | None = None
    """A system message, put before the environment's own."""
    template: Annotated[str, Field(min_length=1)] | None = None
    """In place of the model's chat template: a Jinja file, another model's name, or `plain`."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    renderer: str | None = None
    """A renderer of the `renderers` package, to use in place of the chat template."""


class Vision(Table):
    max_pixels: PositiveInt | None = None
    """Larger pictures are scaled down to this. Unset, the model's processor alone decides."""


class Sampling(Table):
    max_tokens: PositiveInt = 256
    """Maximum new tokens per reply."""
    temperature: PositiveFloat = 1.0
    """The temperature of training rollouts. The trainer's log-probs use it too."""
    stop: Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    """Strings that end a reply. A closing tag stays in the reply, and others are cut off."""
    structured_output: bool = True
    """Whether replies are held to an agent's JSON schemas, strict tools and tool choice."""
    backend: Literal["local", "vllm"] = "local"
    """Where sampling runs: the trainer's own process, or vLLM. `url` alone chooses vLLM."""
    url: Url | list[Url] | None = None
    """One or more running vLLM servers. Without any, the run starts its own."""
    overlap: bool = False
    """Whether rollouts for later steps run while the trainer updates (asynchronous RL)."""
    lag: NonNegativeInt = 0
    """Policy lag: rollouts use weights this many optimizer steps old; with `overlap`, at most."""
    max_kl: PositiveFloat | None = None
    """The limit on the KL between sampler and trainer, `staleness/kl`, above which the run stops.

    If not given, 0.05 (1 + lag) squared.
    """
    max_rows: Annotated[int, Field(gt=0, le=limits.MAX_CONCURRENCY)] | None = None
    """The local sampler's maximum decode batch size. 64 on a CPU, 512 on a GPU."""
    cache_gb: PositiveFloat | None = None
    """Maximum GB for the local sampler's KV cache. On CUDA what is free, and elsewhere 2."""

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url or []

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one_string(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("url", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        several = isinstance(value, str) and "," in value
        return [url.strip() for url in value.strip("[]").split(",")] if several else value


class Vllm(Table):
    command: str = "vllm"
    """The program that starts the run's own server. It may be in another virtual environment."""
    args: str | list[str] = []
    """More flags for that server, which win over grpohub's."""
    devices: list[NonNegativeInt] = []
    """GPUs for that server alone, such as `[1]`. Without any, it shares the trainer's."""
    folder: Path | None = None
    """The folder used for weight sync. Servers must see it under the same path."""
    timeout: Seconds = 900
    """Seconds that a server's start, a weight sync or one reply may take."""
    retries: NonNegativeInt = 5
    """Retries of a failed call, with a backoff of 1, 2, 4 and up to 30 seconds."""

    @field_validator("args")
    @classmethod
    def _check_flags(cls, value: str | list[str]) -> list[str]:
        flags = shlex.split(value) if isinstance(value, str) else value
        for name in (flag.partition("=")[0].replace("_", "-") for flag in flags):
            if name in ("--host", "--port", "--uds"):
                raise ValueError(f"{name} is grpohub's to choose; or start a server yourself")
            if name == "--api-key":
                raise ValueError(f"{name} would be saved, and the run gives its server a key")
            if name == "--hf-token":
                raise ValueError(f"{name} would be saved; set HF_TOKEN instead")
        return flags


class Tinker(Table):
    url: Url | None = None
    """A server for the Tinker API. If not given, `TINKER_BASE_URL` or else the hosted service."""
    model: Annotated[str, Field(min_length=1)] | None = None
    """The server's name for the base model, if that differs from `model`."""
    timeout: Annotated[float, Field(gt=0, le=1e6)] = 1800
    """Seconds that the server may take for one call, or go without finishing any reply."""

    @field_validator("url")
    @classmethod
    def _refuse_credentials(cls, value: str | None) -> str | None:
        if value and ("@" in value or "?" in value):
            raise ValueError("it is saved, so it may have no password or query; set TINKER_API_KEY")
        return value


class Algorithm(Table):
    advantage: str = "grpo"
    """The advantage estimator. Its options go under `advantages.<name>`."""
    loss: str = "ppo"
    """The policy loss. Its options go under `losses.<name>`."""
    average: Literal["token", "sequence", "constant"] = "token"
    """Loss aggregation: over all tokens, per episode then over episodes, or over token limits."""
    correction: Literal["none", "tis", "icepop"] = "none"
    """Importance sampling by the trainer/sampler ratio: `tis` truncates it, `icepop` masks it."""
    correction_low: NonNegativeFloat = 0.5
    """IcePop's lower bound."""
    correction_high: PositiveFloat | None = None
    """The ratio's upper bound. If not given, 2 for `tis` and 5 for `icepop`."""
    entropy_bonus: float = 0.0
    """The entropy coefficient: each token's entropy times this is subtracted from its loss."""
    minibatches: PositiveInt = 1
    """Minibatches that a batch's groups are split into, with one optimizer step each."""
    epochs: Annotated[int, Field(gt=0, le=limits.MAX_REPEATS)] = 1
    """Passes over a batch."""

    @property
    def updates(self) -> int:
        """The maximum number of optimizer steps in one training step."""
        return self.minibatches * self.epochs


class Kl(Table):
    weight: NonNegativeFloat = 0.0
    """The KL coefficient (TRL's `beta`). The reference policy is the run's starting weights."""
    refresh: NonNegativeInt = 0
    """Steps after which the current weights become the reference. 0 is never."""


class Teacher(Table):
    model: Annotated[str, Field(min_length=1)] | None = None
    """A model to distil, named as `model` is. It must have the student's tokenizer."""
    weight: PositiveFloat = 1.0
    """The weight of each token's advantage, the teacher's log-prob minus the student's."""
    reward_weight: NonNegativeFloat = 1.0
    """The weight of the reward's advantage when there is a teacher. 0 is pure distillation."""


class Optimizer(Table):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` takes the weight matrices, and leaves embeddings, head and vectors to AdamW."""
    lr: NonNegativeFloat | None = None
    """The learning rate. If not given, 2e-4 for LoRA and 3e-6 for full fine-tuning."""
    warmup: NonNegativeInt = 5
    """Optimizer steps of linear learning rate warmup."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    """With `linear` or `cosine`, the learning rate decays towards 0 over the run's steps."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for the gradient's mean and for its square."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon. It damps updates once a tight clip makes gradients as small as this."""
    clip: NonNegativeFloat = 1.0
    """The maximum gradient norm. 0 turns clipping off."""
    clip_by: Literal["whole", "parameter"] = "whole"
    """Whether `clip` holds for the whole gradient, or for each parameter tensor's."""


class Lora(Table):
    rank: Annotated[int, Field(ge=0, le=limits.MAX_LORA_RANK)] = 16
    """The LoRA rank; 0 means full fine-tuning."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank. If not given, twice the rank."""
    targets: str | Annotated[list[str], Field(min_length=1)] = "all-linear"
    """Names of the layers to adapt."""


class LearnerSettings(Table):
    token_budget: PositiveInt | None = None
    """Tokens per trainer micro-batch, which sets peak memory. 1,280 on a CPU, 8,192 on a GPU."""
    prefix_tree: bool = True
    """Whether shared prefixes are computed once. Padded batches give the same gradient, slower."""
    activation_checkpointing: OnOffAuto = "auto"
    """Gradient checkpointing: much less memory, a third more time. `auto` uses it where needed."""
    fsdp: OnOffAuto = "auto"
    """Whether ranks shard the model. `auto` does if all weights train or it fits no one device."""


class Eval(Table):
    every: NonNegativeInt = 10
    """Steps between evaluations, besides the first and last. 0 turns all evaluation off."""
    tasks: PositiveInt = 64
    """The maximum number of held-out tasks to use."""
    draws: Annotated[int, Field(gt=0, le=limits.MAX_GROUP_SIZE)] = 1
    """Samples per task (the k of pass@k)."""
    temperature: NonNegativeFloat | None = None
    """If not given, 0 (greedy) for one sample per task and `sampling.temperature` for more."""
    patience: PositiveInt | None = None
    """The run ends after this many evaluations in a row with no new best `checkpoint.metric`."""
    request: dict[str, Any] = {}
    """With `eval --url`, fields to add to each request. `false` leaves a field out."""


class Sft(Table):
    data: Path | None = None
    """Conversations for `grpohub sft`, in place of the environment's `solve`."""
    commits: dict[str, str] | None = None
    """The commit of a hub dataset, by its name. A run saves the newest, and resumes with it."""
    version: Annotated[int, Field(ge=1, le=3)] = 3
    """The rules by which `sft.data` is read. A run keeps those that it started with."""


class Checkpoint(Table):
    every: StepsOrAuto = "auto"
    """Steps between checkpoints, besides the last, the best and a stop. 10 with LoRA, else 50."""
    keep: CountOrAuto = "auto"
    """How many of the newest to keep. With LoRA `auto` keeps some of every age, and else 2."""
    best: bool = True
    """Whether the weights of the best evaluation are saved and kept too."""
    metric: str = HELD_OUT_REWARD
    """The metric whose highest value is the best evaluation, also for `eval.patience`."""


class Settings(Table):
    environment: str = ""
    """The environment's name, or `file.py:Class`."""
    preset: str | None = None
    """A named set of the algorithm's settings."""
    model: Annotated[str, Field(min_length=1)] = DEFAULT_MODEL
    """A model on the hub, a folder, `RUN`, `RUN:best` or `RUN:STEP`, or a model plugin."""
    steps: PositiveInt = 100
    """Training steps. Each samples one batch and trains on it."""
    epochs: Annotated[float, Field(gt=0, le=limits.MAX_EPOCHS)] | None = None
    """In place of `steps`: passes over the training tasks, which may be a fraction."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """All of a run's randomness derives from it."""
    backend: Literal["local", "tinker"] = "local"
    """Where the weights are: on this machine, or on a Tinker server, which samples and trains."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`auto` takes CUDA, else MPS, else the CPU."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` takes `bfloat16` on a CUDA GPU that has hardware for it, else `float32`."""
    quantization: Literal["none", "nf4"] = "none"
    """`nf4` holds the frozen linear weights in 4 bits (QLoRA). It needs the extra `qlora`."""
    default_rewards: bool = True
    """Whether the environment's own rewards apply. `--reward` turns this off."""
    env: dict[str, Any] = {}
    rewards: dict[str, RewardSettings] = {}
    batch: Batch = Batch()
    difficulty: Difficulty = Difficulty()
    rollout: Rollout = Rollout()
    ray: Ray = Ray()
    chat: Chat = Chat()
    vision: Vision = Vision()
    sampling: Sampling = Sampling()
    vllm: Vllm = Vllm()
    tinker: Tinker = Tinker()
    algorithm: Algorithm = Algorithm()
    advantages: dict[str, dict[str, Any]] = {}
    losses: dict[str, dict[str, Any]] = {}
    kl: Kl = Kl()
    teacher: Teacher = Teacher()
    optimizer: Optimizer = Optimizer()
    lora: Lora = Lora()
    learner: LearnerSettings = LearnerSettings()
    sft: Sft = Sft()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    trackers: dict[str, dict[str, Any] | Literal[False]] = {}
    envs: dict[str, dict[str, Any]] = {}

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with these values, unvalidated. A key looks like `lora` or `lora.rank`."""
        settings = self
        for key, value in values.items():
            table, _, name = key.partition(".")
            if name:
                value = getattr(settings, table).model_copy(update={name: value})
            settings = settings.model_copy(update={table: value})
        return settings
