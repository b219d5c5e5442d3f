"""`model=(model, tokenizer)`: turning a model in memory into a name that the rest can load.

A model that transformers can build again is saved into the run's folder, so that checkpoints,
exports, vLLM and other ranks all find the very weights that were given. The folder's name has
their hash, so no other weights can take its place. Any other model is copied in memory, as if it
came from a plugin, and its name has the hash too.
"""

from __future__ import annotations

import functools
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from grpohub.config.request import RunRequest
from grpohub.config.schema import Settings
from grpohub.errors import RunError, UsageError, describe
from grpohub.registry.scope import object_name
from grpohub.runs import checkpoints, disk
from grpohub.runs.checksums import Checksum, checksums_of, folder_damage
from grpohub.runs.reading import read_record

if TYPE_CHECKING:
    from grpohub.model.model_object import ModelObject

log = logging.getLogger(__name__)

_SAVED_BASE = re.compile(r"base-[0-9a-f]{16}")
_RESTORE = (
    "Restore that folder from a copy, or resume its run from Python with the same `model`, which "
    "saves it again."
)
_CHECKSUMS = "checksums.json"
_Checksums = pydantic.RootModel[dict[str, Checksum]]


def name_model(model: Any) -> tuple[str, dict[str, Any]]:
    """The setting `model` for the argument of that name, and the object that it stands for."""
    if isinstance(model, str | os.PathLike):
        return str(model), {}
    from grpohub.model.model_object import ModelObject

    given = ModelObject(model)
    name = object_name(given.description)
    if given.custom_part is None:
        return name, {name: given}
    log.warning(
        "The model has %s, so it cannot be saved as a transformers model. Checkpoints load only "
        "onto this object; vLLM and `grpohub export` do not work.",
        given.custom_part,
    )
    return name, {name: functools.partial(given.copy, name)}


def model_to_save(request: RunRequest) -> ModelObject | None:
    """The model object that was given. A custom model has only a factory, and is not saved."""
    given = request.objects.get(str(request.values.get("model")))
    return None if callable(given) else given


@contextmanager
def saved_in_run(model: ModelObject, settings: Settings, run: Path) -> Iterator[str]:
    """The model's folder inside the run's. It is removed again if the run never starts."""
    _check_backend(settings.backend)
    run_is_new = not run.exists()
    base = run.resolve() / _base_name(model)
    try:
        name = _save(model, base)
        log.info("A copy of the model is trained, which starts from %s. Yours is unchanged.", name)
        yield name
    finally:
        if not (run / "run.json").exists():
            shutil.rmtree(base, ignore_errors=True)
            if run_is_new:
                with suppress(OSError):
                    run.rmdir()


def name_on_resume(model: ModelObject, saved_name: str, run: Path) -> str:
    """The name that the run knows this model by. A checkpoint brings its own adapter."""
    if _base_name(model) not in Path(saved_name).parts:
        raise UsageError(
            f"{run} did not start from this model object: its weights, config or tokenizer differ. "
            "Leave `model` out to resume with the run's own."
        )
    return saved_name


def moved_with_run(name: str, run: Path) -> str:
    """Where the model of this name is now, if it was saved in the run's folder."""
    path = Path(name)
    for base in (path, path.parent):
        if _SAVED_BASE.fullmatch(base.name) and (run / base.name).is_dir():
            return str(run.resolve() / path.relative_to(base.parent))
    return name


def restore_base(model: ModelObject, checkpoint: Path, run: Path) -> None:
    """Save the model again if the checkpoint needs the run's copy, and that is gone or damaged."""
    if checkpoints.read_state(checkpoint).lora_targets:
        _save_base(model, run / _base_name(model))


@contextmanager
def saved_for_call(request: RunRequest) -> Iterator[RunRequest]:
    """The request with its model object in a temporary folder, for a call that makes no run."""
    model = model_to_save(request)
    if model is None:
        yield request
        return
    _check_backend(request.values.get("backend"))
    with tempfile.TemporaryDirectory(prefix="grpohub-") as folder:
        name = _save(model, Path(folder, _base_name(model)))
        yield replace(request, flags={**request.flags, "model": name})


def find_saved_base(base: str, adapter: Path) -> str:
    """An adapter's base. One that is saved in its run is found even if the run has moved."""
    name = Path(base).name
    if not (Path(base).is_absolute() and _SAVED_BASE.fullmatch(name)):
        return base
    places = [*(parent / name for parent in adapter.parents[:2]), Path(base)]
    if found := next((place for place in places if place.is_dir()), None):
        return str(found)
    raise UsageError(
        f"{adapter} was trained on a model object that was saved as {base}, which is gone. "
        + _RESTORE
    )


def check_saved_base(base: Path) -> None:
    """Refuse the damaged copy of a model object. Any other folder passes."""
    if _SAVED_BASE.fullmatch(base.name) and (damage := _find_damage(base)):
        raise UsageError(f"{damage} {_RESTORE}")


def _find_damage(base: Path) -> str | None:
    if not (base / _CHECKSUMS).exists():
        return None
    try:
        return folder_damage(base, read_record(_Checksums, base / _CHECKSUMS).root)
    except UsageError as error:
        return str(error)


def _check_backend(backend: str | None) -> None:
    if backend == "tinker":
        raise UsageError(
            "with backend = tinker, the server cannot take a model object's weights; name one of "
            "its models."
        )


def _base_name(model: ModelObject) -> str:
    return f"base-{model.digest}"


def _save_base(model: ModelObject, base: Path) -> None:
    def write(draft: Path) -> None:
        model.save_base(draft)
        checksums = _Checksums(checksums_of(draft)).model_dump_json(indent=2)
        (draft / _CHECKSUMS).write_text(checksums + "\n", encoding="utf-8")

    if damage := _find_damage(base):
        log.warning("%s The model object is saved again.", damage)
        shutil.rmtree(base)
    if not base.exists():
        _write_folder(base, write)


def _save(model: ModelObject, base: Path) -> str:
    _save_base(model, base)
    if not model.has_adapter:
        return str(base)
    adapter = base / "adapter"
    shutil.rmtree(adapter, ignore_errors=True)
    _write_folder(adapter, functools.partial(model.save_adapter, base=base))
    return str(adapter)


def _write_folder(folder: Path, write: Callable[[Path], None]) -> None:
    try:
        with disk.writing_folder(folder) as draft:
            write(draft)
    except Exception as error:  # safetensors and tokenizers have their own errors for a full disk
        raise RunError(f"cannot save the model to {folder}: {describe(error)}") from error
