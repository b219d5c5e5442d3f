"""`gym:ID`: any Gymnasium environment with discrete actions, played in text."""

from grpohub_gym.adapter import TextAdapter

__all__ = ["TextAdapter"]
