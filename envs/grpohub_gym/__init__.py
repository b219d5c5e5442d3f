"""`gym:ID`: any Gymnasium environment with discrete actions, as a text environment."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpohub_gym.adapter import TextAdapter

__all__ = ["TextAdapter"]


def __getattr__(name: str) -> Any:
    """Every command imports this package for its hook, and must not wait for Gymnasium."""
    if name not in __all__:
        raise AttributeError(f"module 'grpohub_gym' has no attribute {name!r}")
    from grpohub_gym.adapter import TextAdapter

    return TextAdapter
