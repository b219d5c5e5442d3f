"""What `--model` means: a plugin, a run, a checkpoint, a folder, or a name on the hub."""

import re
from dataclasses import replace
from pathlib import Path

import pydantic

from grpohub.config import schema
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError, did_you_mean, within
from grpohub.model.given_models import check_saved_base, find_saved_base, moved_with_run
from grpohub.registry.files import absolute, split_reference
from grpohub.registry.registry import registry
from grpohub.registry.scope import Scope, is_object_name
from grpohub.runs import checkpoints, tinker_checkpoint
from grpohub.runs.inputs import read_start_inputs
from grpohub.runs.migrations import read_settings
from grpohub.runs.names import RunStep, check_no_tag, find_step, split_tag
from grpohub.runs.pinned_weights import pin_to, record_of
from grpohub.runs.reading import read_record
from grpohub.types.model_source import Source

TEACHER_SETTING = "setting 'teacher.model'"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class _AdapterConfig(pydantic.BaseModel):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int
    lora_alpha: pydantic.PositiveFloat | None = None
    target_modules: str | list[str] = "all-linear"


def find_source(config: RunConfig, name: str) -> tuple[Source, str]:
    """`_locate_source` for the policy. A run keeps its quantization unless the setting is given."""
    source, resolved_name = _locate_source(config.scope, config.settings.seed, name)
    quantization = config.settings.quantization
    if quantization != "none" or "quantization" in config.request.values:
        source = replace(source, quantization=quantization)
    return source, resolved_name


def _locate_source(scope: Scope, seed: int, name: str) -> tuple[Source, str]:
    """The model's source, and a name for it that stays valid in any directory and on resume."""
    if is_object_name(name) or split_reference(name) or registry().claims("models", name):
        return Source(absolute(name), scope.find("models", name), seed), absolute(name)
    if (found := find_step(name)) is not None:
        return from_step(found, scope), found.lasting_name
    check_no_tag(name)
    path, tag = split_tag(name)
    if tag is None and path.is_dir():
        return from_folder(path.resolve(), scope), str(path.resolve())
    hint = did_you_mean(name, registry().names("models"), cutoff=0.8)
    if path.exists() or not _HUB_NAME.fullmatch(name):
        raise UsageError(
            f"there is no model folder {name!r}{hint} --model takes a model on the Hugging Face "
            "hub, a model's folder, RUN, RUN:best, RUN:STEP, or a model in `grpohub list`."
        )
    if hint != "." and "/" not in name:
        raise UsageError(f"unknown model {name!r}{hint} See: grpohub list")
    return Source(name), name


def find_teachers(config: RunConfig) -> tuple[dict[str, schema.Teacher], dict[str, Source]]:
    """The teachers' resolved settings by environment, and each distinct teacher's source."""
    tables = {}
    sources = {}
    for spec in config.trained:
        table = spec.settings.teacher
        if table.model:
            with within(TEACHER_SETTING):
                source, name = _locate_source(config.scope, config.settings.seed, table.model)
            sources[name] = source
            tables[spec.label] = table.model_copy(update={"model": name})
    return tables, sources


def from_step(found: RunStep, scope: Scope) -> Source:
    if found.checkpoint is not None:
        return from_folder(found.checkpoint, scope)
    with within(f"the model that {found.run} started from cannot be loaded"):
        return find_start(found.run, scope)[0]


def find_start(run: Path, scope: Scope) -> tuple[Source, str]:
    """The source and the name of the model that a run started from, as the run loaded it."""
    saved = read_settings(run / "config.toml")
    name = moved_with_run(str(saved.get("model")), run)
    source, name = _locate_source(scope, saved.get("seed", 0), name)
    source = replace(source, quantization=saved.get("quantization", "none"))
    return pin_to_start(source, name, run), name


def pin_to_start(source: Source, name: str, run: Path) -> Source:
    """The source with the weights that `name` had when the run started from it."""
    if (weights := read_start_inputs(run).base_weights) is None:
        return source
    return pin_to(source, weights, f"{name} has other weights by now.")


def from_folder(folder: Path, scope: Scope) -> Source:
    checkpoints.check_loadable(folder)
    state = checkpoints.read_state(folder) if (folder / checkpoints.STATE).exists() else None
    if state and (folder / tinker_checkpoint.FILE).exists():
        saved = read_record(tinker_checkpoint.TinkerCheckpoint, folder / tinker_checkpoint.FILE)
        return tinker_checkpoint.TinkerSource(state.base, adapter=folder, checkpoint=saved)
    adapter = _adapter_config(folder)
    if state and state.plugin_seed is not None:
        _check_has_base(folder, state.base, scope)
        source = Source(state.base, scope.find("models", state.base), state.plugin_seed)
        if adapter:
            return _on_its_base(
                replace(source, weights=state.plugin_weights, adapter=folder), state
            )
        return replace(source, weights=folder)
    if adapter and (base := state.base if state else adapter.base_model_name_or_path):
        _check_has_base(folder, base, scope)
        base = find_saved_base(base, folder)
        check_saved_base(Path(base))
        source = Source(base, adapter=folder, revision=adapter.revision)
        if state is None:
            return source
        return _on_its_base(replace(source, quantization=state.quantization), state)
    if not (folder / "config.json").exists():
        raise UsageError(
            f"{folder} holds no model, adapter or run: it has no config.json, adapter_config.json "
            "that names a base model, or run.json."
        )
    check_saved_base(folder)
    return Source(str(folder))


def _on_its_base(source: Source, state: checkpoints.State) -> Source:
    """An adapter gives the trained model only on the weights that it was trained on."""
    if state.base_weights is None:
        return source
    refusal = (
        f"the adapter in {source.adapter} was trained on the weights of "
        f"{source.weights or source.base}, which have since changed or gone. Put the old weights "
        "back there, or train anew on the new ones in another --out."
    )
    return pin_to(source, state.base_weights, refusal)


def describe_factory(source: Source) -> str:
    """What messages call a model that `source.factory` builds."""
    if is_object_name(source.base):
        return f"the custom model {source.base}"
    return f"the model plugin {source.base!r}"


def _check_has_base(folder: Path, base: str, scope: Scope) -> None:
    if is_object_name(base) and not scope.has_object(base):
        raise UsageError(
            f"{folder} was trained on {base}, which transformers cannot build. It needs that model "
            "with the weights that it started from: pass it as `model` to resume, or load the "
            "checkpoint onto it with PEFT or safetensors."
        )


def _adapter_config(folder: Path) -> _AdapterConfig | None:
    path = folder / "adapter_config.json"
    return read_record(_AdapterConfig, path) if path.exists() else None


def lora_settings(config: RunConfig, source: Source) -> schema.Lora:
    """The LoRA settings. A source's adapter keeps training, so checkpoints need only the base."""
    requested = config.settings.lora
    if isinstance(source, tinker_checkpoint.TinkerSource):
        rank = source.checkpoint.rank
        if "rank" in config.request.values.get("lora", {}) and requested.rank != rank:
            raise UsageError(
                f"the adapter of {source.adapter} has lora.rank = {rank}, which training on from "
                "it cannot change; drop that setting."
            )
        return requested.model_copy(update={"rank": rank})
    if (
        source.adapter is None
        or requested.rank == 0
        or not (saved := _adapter_config(source.adapter))
    ):
        return requested
    is_checkpoint = (source.adapter / checkpoints.STATE).exists()
    targets = checkpoints.read_state(source.adapter).lora_targets if is_checkpoint else None
    adapter_lora = schema.Lora(
        rank=saved.r, alpha=saved.lora_alpha, targets=targets or saved.target_modules
    )
    for key in config.request.values.get("lora", {}):
        if getattr(requested, key) != getattr(adapter_lora, key):
            raise UsageError(
                f"the adapter in {source.adapter} has lora.{key} = "
                f"{getattr(adapter_lora, key)!r}, which training on from it cannot change. Drop "
                "that setting, or --set lora.rank=0 to merge the adapter and train all weights."
            )
    return adapter_lora


def starting_state(source: Source, lora: schema.Lora) -> checkpoints.State:
    """The state of step 0, which says what a run's checkpoints are trained on."""
    return checkpoints.State(
        step=0,
        base=source.base,
        base_weights=record_of(source),
        plugin_seed=source.seed if source.factory else None,
        plugin_weights=source.weights,
        lora_targets=lora.targets if lora.rank else None,
        quantization=source.quantization,
    )
