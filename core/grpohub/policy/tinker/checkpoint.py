"""What a checkpoint holds in place of tensors. Nothing here imports torch or the SDK."""

from dataclasses import dataclass, field

import pydantic

from grpohub.api.errors import UsageError
from grpohub.policy.source import Source

FILE = "tinker.json"


class TinkerCheckpoint(pydantic.BaseModel):
    """The `tinker://` paths under which a server keeps a checkpoint."""

    url: str | None
    """The server, or None for the SDK's default."""
    model: str
    """The server's name for the base model."""
    rank: pydantic.PositiveInt
    state: str
    """The adapter with its optimizer's state."""
    sampler_weights: str
    """The adapter alone, to sample from or to download with Tinker's own tools."""
    reference: str | None = None
    """The state that is the KL reference."""
    lagged: dict[int, str] = {}
    """The states that are kept for `sampling.lag`, by version."""


@dataclass(frozen=True)
class TinkerSource(Source):
    """A checkpoint of a run with `backend = "tinker"`. `adapter` is its folder."""

    checkpoint: TinkerCheckpoint = field(kw_only=True)


def require_local_weights(source: Source, purpose: str, advice: str) -> None:
    if isinstance(source, TinkerSource):
        raise UsageError(
            f"{purpose} needs weights on this machine, but those of {source.adapter} are on a "
            f"Tinker server, as {source.checkpoint.sampler_weights}; {advice}"
        )
