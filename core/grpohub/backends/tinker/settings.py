"""Choosing `backend`, and refusing what a Tinker server cannot do. Nothing here imports torch."""

import logging
from collections.abc import Iterator
from typing import Any

from grpohub.api.validation import validate
from grpohub.backends.ranks import current_rank
from grpohub.backends.tinker.address import URL_VARIABLE, default_url
from grpohub.config.schema import Settings, Tinker
from grpohub.errors import UsageError, within
from grpohub.model.sources import describe_factory
from grpohub.runs.tinker_checkpoint import TinkerSource, require_local_weights
from grpohub.types.model_source import Source

log = logging.getLogger(__name__)


class UnconfirmedTinker(Tinker):
    """Settings whose `url` only a run's folder names. That folder may be someone else's."""


def backend_settings(
    settings: Settings, source: Source, url_was_given: bool = True
) -> dict[str, Any]:
    """The values of `backend` and `tinker`. A Tinker run keeps its server unless one is given.

    `url_was_given` is False if `tinker.url` may come from the settings of a resumed run.
    """
    values = settings.tinker.model_dump(exclude_none=True)
    is_confirmed = url_was_given and "url" in values
    if isinstance(source, TinkerSource):
        if settings.backend == "local" and "backend" in settings.model_fields_set:
            require_local_weights(source, "backend = local", "--set backend=tinker.")
        values.setdefault("url", source.checkpoint.url)
        if source.checkpoint.model != source.base:
            values.setdefault("model", source.checkpoint.model)
    elif settings.backend != "tinker":
        return {"backend": settings.backend, "tinker": settings.tinker}
    values["url"] = values.get("url") or default_url()
    with within(f"the address in {URL_VARIABLE} or in the run's folder"):
        table = validate(Tinker if is_confirmed else UnconfirmedTinker, values, "tinker")
    return {"backend": "tinker", "tinker": table}


def check_settings(settings: Settings, source: Source, trains: bool) -> None:
    if settings.backend != "tinker":
        if settings.tinker != Tinker():
            log.warning(
                "backend is %s, so the settings under `tinker` do nothing.", settings.backend
            )
        return
    reasons = [*source_objections(source), *_sampling_objections(settings)]
    if trains:
        reasons += _training_objections(settings)
    if reasons:
        raise UsageError(f"with backend = tinker, {' Also, '.join(reasons)}")


def source_objections(source: Source) -> Iterator[str]:
    if source.factory is not None:
        yield f"the server cannot build {describe_factory(source)}; choose one of its models."
    elif source.adapter is not None and not isinstance(source, TinkerSource):
        yield (
            f"the adapter in {source.adapter} cannot be uploaded; start from one of the server's "
            "models, or from a run that was trained there."
        )


def _sampling_objections(settings: Settings) -> Iterator[str]:
    if settings.sampling.backend == "vllm" or settings.sampling.urls:
        yield "the server samples too; remove sampling.backend and sampling.url."
    if settings.quantization != "none":
        yield "the server chooses how it holds the weights; --set quantization=none."
    if settings.precision != "auto":
        yield "the server chooses the precision; --set precision=auto."


def _training_objections(settings: Settings) -> Iterator[str]:
    if current_rank() is not None:
        yield "one process drives the server; run it without torchrun."
    if not settings.lora.rank:
        yield "only a LoRA adapter can be trained; set lora.rank above 0."
    if settings.lora.alpha is not None:
        yield "the server chooses the adapter's scale; remove lora.alpha."
    if settings.lora.targets != "all-linear":
        yield "all attention and MLP layers are adapted; remove lora.targets."
    if settings.optimizer.name != "adamw":
        yield "the optimizer is AdamW; --set optimizer.name=adamw."
    if settings.optimizer.clip_by != "whole":
        yield "only the whole gradient can be clipped; --set optimizer.clip_by=whole."
