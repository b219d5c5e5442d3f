"""Where a model's weights come from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Source:
    """A base model, and what was trained on top of it."""

    base: str
    """A model on the hub, a folder, or the name of `factory`."""
    factory: Callable[[], tuple[Any, Any]] | None = None
    seed: int = 0
    """Seeds the factory, so that it builds the same weights again."""
    weights: Path | None = None
    """A folder of trained weights for the factory's model."""
    adapter: Path | None = None
    """A folder with a PEFT adapter for the base."""
    quantization: Literal["none", "nf4"] = "none"
    """How the base's linear weights are quantised as they load."""
    revision: str | None = None
    """The commit of a base on the hub. Without it, the newest is loaded."""
