"""Reading all that a run's estimate needs, once, so that other settings can be tried cheaply."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from grpohub.backends.local.settings import check_settings
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.config.schema import Settings
from grpohub.errors import UsageError, within
from grpohub.memory.estimate import Estimate, Exact, Models, estimate
from grpohub.memory.hardware import GB, Hardware, find_hardware
from grpohub.memory.lengths import Lengths, guess_lengths, measure_lengths
from grpohub.memory.meta_model import build_meta_model
from grpohub.memory.model_shape import ModelShape, read_shape
from grpohub.memory.planned_model import PlannedModel
from grpohub.memory.token_counter import TokenCounter
from grpohub.model.named_folders import with_folders
from grpohub.model.quantization import BITSANDBYTES
from grpohub.model.sources import (
    TEACHER_SETTING,
    find_source,
    find_teachers,
    from_folder,
    lora_settings,
)
from grpohub.registry.scope import Scope
from grpohub.rollout.environments import build_rollout_env, training_order
from grpohub.rollout.episode import reset_only
from grpohub.runs.tinker_checkpoint import TinkerSource
from grpohub.runs.trained_chat import as_trained
from grpohub.types.model_source import Source

Changes = Mapping[str, Any]
"""New values by dotted key, as `--set` gives them."""
CHECKPOINTING = "learner.activation_checkpointing"
FSDP = "learner.fsdp"


@dataclass(frozen=True)
class Planner:
    models: Models
    hardware: Hardware
    envs: Sequence[tuple[Settings, Lengths]]
    """The settings and lengths of each environment that is trained on."""
    guessed: Sequence[Lengths]
    """The lengths that a run decides from, since it runs no episode first."""
    notes: Sequence[str]
    """What the estimate had to assume or leave out."""
    is_sft: bool = False
    sharded: bool = False
    """Whether the ranks shard the model, with `auto` decided."""
    checkpointing: bool = False
    """Whether the trainer recomputes its layers, with `auto` decided."""
    reasons: Sequence[str] = ()
    """Why each of those two was turned on, if it was `auto`."""

    @property
    def settings(self) -> Settings:
        """The run-wide settings, as they were asked for."""
        return self.envs[0][0]

    @property
    def decisions(self) -> Changes:
        return {FSDP: self.sharded, CHECKPOINTING: self.checkpointing}

    @property
    def is_plugin(self) -> bool:
        return self.models.policy.source.factory is not None

    def estimate(self, changes: Changes | None = None) -> Estimate:
        """The estimate with these settings changed. Of a mix, that of the largest environment.

        Raises `UsageError` for settings that a run would refuse.
        """
        return max(self.estimates(changes or {}), key=lambda each: (not each.fits, each.total))

    def estimates(self, changes: Changes, exact: Exact = "all") -> Iterator[Estimate]:
        """The estimate for each environment."""
        precision = changes.get("precision", self.hardware.precision)
        hardware = replace(self.hardware, precision=precision)
        for asked, lengths in self.envs:
            settings = asked.updated({**self.decisions, **changes})
            if self.stays_quantized(settings) and hardware.shards_model(settings):
                if changes.get(FSDP, asked.learner.fsdp) != "auto":
                    raise UsageError(
                        f"FSDP2 cannot shard quantised weights; leave {FSDP} at auto, so that each "
                        "rank holds the whole model."
                    )
                settings = settings.updated({FSDP: False})
            source = replace(self.models.policy.source, quantization=settings.quantization)
            check_settings(settings, source, trains=True)
            yield estimate(self.models, settings, hardware, lengths, exact, self.is_sft)

    def decided(self) -> "Planner":
        """This planner with the two decisions that a run makes at its start."""
        envs = [(env[0], lengths) for env, lengths in zip(self.envs, self.guessed, strict=True)]
        at_start = replace(self, envs=envs, sharded=False, checkpointing=False, reasons=())
        decided = at_start._with_sharding_decided()._with_checkpointing_decided()
        return replace(decided, envs=self.envs)

    def _with_sharding_decided(self) -> "Planner":
        """`auto` means on if all weights train, or if the run might not fit and sharding helps."""
        settings = self.settings
        ranks = self.hardware.ranks
        if ranks is None:
            return self
        if settings.learner.fsdp != "auto":
            return replace(self, sharded=settings.learner.fsdp)
        reason = f"FSDP2 shards the model over the ranks, because {{}}. See {FSDP}."
        if not settings.lora.rank:
            return replace(self, sharded=True, reasons=[reason.format("all weights train")])
        if ranks == 1 or self.is_plugin or self.stays_quantized(settings):
            return self
        # Activation checkpointing costs less time than sharding, so it is tried first.
        may_recompute = settings.learner.activation_checkpointing is not False
        recomputing = {CHECKPOINTING: may_recompute and bool(self.models.policy.shape.layers)}
        if not (whole := self._too_large(recomputing)):
            return self
        shard = self.estimate({**recomputing, FSDP: True})
        if shard.total >= whole.total or shard.least > max(whole.least, whole.capacity):
            return self
        need = f"{whole.cautious_total / GB:.2f} GB of {whole.capacity / GB:.2f} GB"
        cause = f"with a whole model on each the run could need {need}"
        return replace(self, sharded=True, reasons=[reason.format(cause)])

    def _with_checkpointing_decided(self) -> "Planner":
        """`auto` means on if the run might not fit without activation checkpointing."""
        asked = self.settings.learner.activation_checkpointing
        if asked != "auto":
            return replace(self, checkpointing=asked)
        if self.is_plugin or not self.models.policy.shape.layers:
            return self
        if not (without := self._too_large({})):
            return self
        workload = without.workload
        turns = f" (rollout.max_turns = {workload.turns})" if workload.turns > 1 else ""
        reason = (
            f"Activation checkpointing is on, because without it episodes of {workload.episode:,} "
            f"tokens{turns} could need {without.cautious_total / GB:.2f} GB of "
            f"{without.capacity / GB:.2f} GB. If yours are shorter, --set {CHECKPOINTING}=false "
            "is faster."
        )
        return replace(self, checkpointing=True, reasons=[*self.reasons, reason])

    def _too_large(self, changes: Changes) -> Estimate | None:
        """The largest estimate, if the run might not fit by it."""
        # A small run fits even by upper bounds, and then starts without waiting for a trace.
        for exact in get_args(Exact):
            largest = max(self.estimates(changes, exact), key=lambda each: each.cautious_total)
            if largest.cautious_total <= largest.capacity:
                return None
        return largest

    def stays_quantized(self, settings: Settings) -> bool:
        """Weights that train are dequantised as they load."""
        is_quantized = settings.quantization != "none" or self.models.policy.shape.stays_quantized
        return is_quantized and bool(settings.lora.rank)


def make_planner(
    config: RunConfig, gpu_gb: float | None = None, source: Source | None = None
) -> Planner:
    """For a card with `gpu_gb`, or else this machine. `source` replaces the setting `model`."""
    hardware = find_hardware(config.settings, gpu_gb)
    if source is None:
        source, model_name = find_source(config, config.settings.model)
        config = as_trained(with_folders(config), model_name)
    if config.settings.backend == "tinker" or isinstance(source, TinkerSource):
        raise UsageError(
            "`grpohub plan` estimates the memory for weights on this machine, and with backend = "
            "tinker there are none; to plan a local run, give its base model and backend = local."
        )
    trained = config.trained
    count = TokenCounter(source, config.settings.vision.max_pixels)
    guessed = []
    measured = []
    for spec in trained:
        env = build_rollout_env(spec, scored=False)
        order = training_order(spec)
        first = reset_only(env.config, order.task(0))
        guessed.append(guess_lengths(spec.settings, order, first, count))
        measured.append(measure_lengths(spec, env, order, first, count))
    teacher_sources = find_teachers(config)[1].values()
    planner = read_planner(config, source, hardware, guessed, teacher_sources)
    envs = [(env[0], lengths) for env, lengths in zip(planner.envs, measured, strict=True)]
    notes = list(planner.notes)
    if count.guesses:
        notes.append(
            "No tokenizer was found, so the prompts' tokens are estimated from their bytes."
        )
    return replace(planner, envs=envs, notes=notes)


def read_planner(
    config: RunConfig,
    source: Source,
    hardware: Hardware,
    lengths: Sequence[Lengths],
    teacher_sources: Iterable[Source],
    is_sft: bool = False,
) -> Planner:
    """Reads the models' configs, and decides on sharding and on activation checkpointing.

    `lengths` are those of the environments that are trained on.
    """
    lora = lora_settings(config, source)
    config = config.updated({"backend": "local", "lora": lora, "quantization": source.quantization})
    policy = PlannedModel(source)
    with within(TEACHER_SETTING):
        teachers = tuple(map(_shape_of, teacher_sources))
    judges, judge_notes = _local_judges(config.envs)
    envs = [(spec.settings, each) for spec, each in zip(config.trained, lengths, strict=True)]
    notes = [*_model_notes(policy.shape, config.settings), *judge_notes]
    models = Models(policy, teachers, judges)
    return Planner(models, hardware, envs, lengths, notes, is_sft).decided()


def _shape_of(source: Source) -> ModelShape:
    shape = read_shape(build_meta_model(source))
    return replace(shape, quantization=BITSANDBYTES) if source.quantization == "nf4" else shape


def _local_judges(specs: Sequence[EnvSpec]) -> tuple[tuple[tuple[ModelShape, str], ...], list[str]]:
    """The models of the rewards that name one through `local_model`, and notes on unknown ones."""
    named = {
        local_model(table.options)
        for spec in specs
        for label, table in spec.settings.rewards.items()
        if (local_model := getattr(spec.rewards[label], "local_model", None))
    }
    judges = []
    notes = []
    for name, device in sorted(named - {None}):
        try:
            source = from_folder(Path(name), Scope()) if Path(name).is_dir() else Source(name)
            judges.append((_shape_of(source), device))
        except UsageError:
            notes.append(f"The judge {name} is not counted, because its config could not be read.")
    return tuple(judges), notes


def _model_notes(model: ModelShape, settings: Settings) -> list[str]:
    notes = []
    if model.quantization not in (None, BITSANDBYTES):
        notes.append(f"The checkpoint's {model.quantization} weights are counted as dequantized.")
    if settings.quantization == "nf4" and model.has_fused_experts:
        notes.append(
            "NF4 leaves this model's experts as they are, since they are no linear layers."
        )
    return notes
