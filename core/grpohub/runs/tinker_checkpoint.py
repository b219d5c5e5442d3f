"""What the checkpoint of a run on a Tinker server holds in place of tensors."""

from dataclasses import dataclass, field
from pathlib import Path

import pydantic

from grpohub.errors import UsageError
from grpohub.types.model_source import Source

FILE = "tinker.json"


class TinkerCheckpoint(pydantic.BaseModel):
    """The `tinker://` paths under which a server keeps a checkpoint."""

    url: str | None
    """The server. Older checkpoints have None for the SDK's default."""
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
    lagged_sampler_weights: dict[int, str] = {}
    """In place of those states, on a server that can sample from older weights."""
    run: Path | None = None
    """The folder of the run that saved these tensors. Only that run ever deletes them."""

    @property
    def lagged_paths(self) -> set[str]:
        return {*self.lagged.values(), *self.lagged_sampler_weights.values()}

    @property
    def paths(self) -> set[str]:
        own = filter(None, (self.state, self.sampler_weights, self.reference))
        return {*own, *self.lagged_paths}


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
