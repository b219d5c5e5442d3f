"""Reading all that a run's estimate needs, once, so that other settings can be tried cheaply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pydantic

from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.config.schema import Settings
from grpohub.errors import UsageError, within
from grpohub.memory.estimate import Estimate, Judge, Models, estimate
from grpohub.memory.hardware import GB, Hardware, find_hardware
from grpohub.memory.meta_model import build_meta_model
from grpohub.memory.model_shape import ModelShape, read_shape
from grpohub.memory.weights import SavedAdapter
from grpohub.memory.workload import Lengths, guess_lengths, measure_lengths, token_counter
from grpohub.model.sources import TEACHER_SETTING, find_source, find_teachers, lora_settings
from grpohub.rollout.environments import build_rollout_env, training_order
from grpohub.rollout.episode import reset_only
from grpohub.runs.tinker_checkpoint import TinkerSource
from grpohub.runs.trained_chat import as_trained
from grpohub.types.model_source import Source

Changes = Mapping[str, Any]
"""New values by dotted key, as `--set` gives them."""
CHECKPOINTING = "learner.activation_checkpointing"


@dataclass(frozen=True)
class Planner:
    models: Models
    hardware: Hardware
    envs: Sequence[tuple[Settings, Lengths]]
    """The environments that are trained on."""
    notes: Sequence[str]
    """What the estimate had to assume or leave out."""
    is_plugin: bool = False
    """Whether a model plugin builds the policy's layers, which then cannot be quantized."""
    why_checkpointing: str | None = None
    """The reason, if activation checkpointing was `auto` and has been turned on."""

    @property
    def settings(self) -> Settings:
        """The settings of the environment that needs the most memory."""
        return max(self.envs, key=lambda env: self._estimate(env[0], env[1], {}).total)[0]

    def estimate(self, changes: Changes | None = None) -> Estimate:
        """The estimate with these settings changed. Of a mix, that of the largest environment."""
        estimates = (self._estimate(*env, changes or {}) for env in self.envs)
        return max(estimates, key=lambda found: (not found.fits, found.total))

    def changed(self, changes: Changes) -> "Planner":
        envs = [(_with_changes(settings, changes), lengths) for settings, lengths in self.envs]
        return replace(self, envs=envs)

    def with_checkpointing_decided(self) -> "Planner":
        """Replaces `auto` by whether the run might not fit without activation checkpointing."""
        if self.settings.learner.activation_checkpointing != "auto":
            return self
        estimates = (self._estimate(*env, {}) for env in self.envs)
        without = max(estimates, key=lambda found: found.cautious_total)
        is_possible = self.models.policy.can_checkpoint and not self.is_plugin
        if not is_possible or without.cautious_total <= without.capacity:
            return self.changed({CHECKPOINTING: False})
        workload = without.workload
        turns = f" (rollout.max_turns = {workload.turns})" if workload.turns > 1 else ""
        reason = (
            f"Activation checkpointing is on, because without it episodes of {workload.episode:,} "
            f"tokens{turns} could need {without.cautious_total / GB:.2f} GB of "
            f"{without.capacity / GB:.2f} GB. If yours are shorter, --set {CHECKPOINTING}=false "
            "is faster."
        )
        return replace(self.changed({CHECKPOINTING: True}), why_checkpointing=reason)

    def _estimate(self, settings: Settings, lengths: Lengths, changes: Changes) -> Estimate:
        settings = _with_changes(settings, changes)
        hardware = replace(
            self.hardware, precision=changes.get("precision", self.hardware.precision)
        )
        return estimate(self.models, settings, hardware, lengths)


def make_planner(
    config: RunConfig, gpu_gb: float | None = None, source: Source | None = None
) -> Planner:
    """For a card with `gpu_gb`, or else this machine. `source` replaces the setting `model`."""
    hardware = find_hardware(config.settings, gpu_gb)
    if source is None:
        source, model_name = find_source(config, config.settings.model)
        config = as_trained(config, model_name)
    if config.settings.backend == "tinker" or isinstance(source, TinkerSource):
        raise UsageError(
            "`grpohub plan` estimates the memory for weights on this machine, and with backend = "
            "tinker there are none; to plan a local run, give its base model and backend = local."
        )
    trained = config.trained
    count = token_counter(source)
    guessed = []
    measured = []
    for spec in trained:
        env = build_rollout_env(spec, scored=False)
        order = training_order(spec)
        first = reset_only(env.config, order.task(0))
        guessed.append(guess_lengths(spec.settings, order, first, count))
        measured.append(measure_lengths(spec, env, order, count))
    teacher_sources = find_teachers(config)[1].values()
    # A run decides without running episodes, so the plan decides from the same guessed lengths.
    planner = read_planner(config, source, hardware, guessed, teacher_sources)
    planner = planner.with_checkpointing_decided()
    envs = [(env[0], lengths) for env, lengths in zip(planner.envs, measured, strict=True)]
    notes = list(planner.notes)
    if count is None:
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
) -> Planner:
    """Reads the models' configs. `lengths` are those of the environments that are trained on."""
    lora = lora_settings(config, source)
    is_local = config.settings.sampling.backend == "local"
    if source.quantization == "nf4" and not (lora.rank and is_local):
        raise UsageError(
            "quantization = nf4 needs an adapter and the local sampler; set lora.rank above 0 and "
            "sampling.backend = local, or --set quantization=none."
        )
    policy = read_shape(build_meta_model(source))
    with within(TEACHER_SETTING):
        teacher_shapes = tuple(map(_teacher_shape, teacher_sources))
    judges, judge_notes = _local_judges(config.envs)
    adapter = SavedAdapter.read(source.adapter) if source.adapter else None
    resolved = {"lora": lora, "quantization": source.quantization}
    settings = [spec.settings.model_copy(update=resolved) for spec in config.trained]
    envs = list(zip(settings, lengths, strict=True))
    notes = [*_model_notes(policy, settings[0]), *judge_notes]
    models = Models(policy, adapter, teacher_shapes, judges)
    return Planner(models, hardware, envs, notes, is_plugin=source.factory is not None)


def _teacher_shape(source: Source) -> ModelShape:
    shape = read_shape(build_meta_model(source))
    return replace(shape, quantization="bitsandbytes") if source.quantization == "nf4" else shape


def _local_judges(specs: Sequence[EnvSpec]) -> tuple[tuple[Judge, ...], list[str]]:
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
            model = build_meta_model(Source(name))
        except UsageError:
            notes.append(f"The judge {name} is not counted, because its config could not be read.")
        else:
            judges.append(Judge(sum(p.numel() for p in model.parameters()), device))
    return tuple(judges), notes


def _model_notes(model: ModelShape, settings: Settings) -> list[str]:
    notes = []
    if model.quantization not in (None, "bitsandbytes"):
        notes.append(f"The checkpoint's {model.quantization} weights are counted as dequantized.")
    if settings.quantization == "nf4" and any(weight.is_experts for weight in model.weights):
        notes.append(
            "NF4 leaves this model's experts as they are, since they are no linear layers."
        )
    return notes


def _with_changes(settings: Settings, changes: Changes) -> Settings:
    for key, value in changes.items():
        settings = _changed(settings, key, value)
    return settings


def _changed(table: pydantic.BaseModel, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return table.model_copy(
        update={name: _changed(getattr(table, name), rest, value) if rest else value}
    )
