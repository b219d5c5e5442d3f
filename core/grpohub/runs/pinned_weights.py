"""Recording which weights a model's name stood for, and holding the name to them later."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpohub.errors import UsageError
from grpohub.runs.inputs import WeightsRecord
from grpohub.runs.weight_digests import weights_digest
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)

VALUES_PER_PARAMETER = 64
SUM_TOLERANCE = 1e-3


def pin(source: Source) -> Source:
    """The source in a form that `record_of` can identify once it has been loaded."""
    if source.factory is not None:
        if isinstance(source.factory, _CheckedFactory):
            return source
        return replace(source, factory=_CheckedFactory(source.factory))
    if source.revision or Path(source.base).is_dir():
        return source
    return replace(source, revision=_current_commit(source.base))


def record_of(source: Source, with_adapter: bool = False) -> WeightsRecord:
    folder = _weights_folder(source)
    factory = source.factory
    return WeightsRecord(
        revision=source.revision,
        digest=weights_digest(folder) if folder else None,
        weight_sum=factory.weight_sum if isinstance(factory, _CheckedFactory) else None,
        adapter_digest=weights_digest(source.adapter) if with_adapter and source.adapter else None,
    )


def pin_to(source: Source, record: WeightsRecord, refusal: str) -> Source:
    """The source with the recorded weights. If its name has others, `refusal` is raised."""
    now = record_of(source, with_adapter=record.adapter_digest is not None)
    if record.digest not in (None, now.digest) or record.adapter_digest != now.adapter_digest:
        raise UsageError(refusal)
    if source.factory is not None and record.weight_sum is not None:
        return replace(source, factory=_CheckedFactory(source.factory, record.weight_sum, refusal))
    return replace(source, revision=record.revision or source.revision)


def _weights_folder(source: Source) -> Path | None:
    if source.factory is not None:
        return source.weights
    return Path(source.base) if Path(source.base).is_dir() else None


def _current_commit(name: str) -> str | None:
    """The commit that loading this hub model would get: the newest, or offline the cached one."""
    import huggingface_hub

    try:
        # The cache keeps each file under snapshots/COMMIT.
        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    except Exception:
        # Loading the model fails for the same reason, and reports it.
        log.debug("The commit of %s could not be found.", name, exc_info=True)
        return None


@dataclass
class _CheckedFactory:
    """A model plugin's weights exist only once it is called, so they are compared then."""

    factory: Callable[[], tuple[Any, Any]]
    weight_sum: float | None = None
    refusal: str | None = None
    """Without it the sum is only noted, for a run that has yet to record it."""

    def __call__(self) -> tuple[Any, Any]:
        model, tokenizer = self.factory()
        # A memory plan builds the model without weights.
        if any(parameter.is_meta for parameter in model.parameters()):
            return model, tokenizer
        found = sum(map(_sample_sum, model.parameters()))
        if self.weight_sum is None:
            self.weight_sum = found
        elif self.refusal and not math.isclose(found, self.weight_sum, abs_tol=SUM_TOLERANCE):
            raise UsageError(self.refusal)
        return model, tokenizer


def _sample_sum(parameter: Any) -> float:
    values = parameter.detach().flatten()
    stride = max(1, len(values) // VALUES_PER_PARAMETER)
    return float(values[::stride].cpu().double().nan_to_num(0, 0, 0).sum())
