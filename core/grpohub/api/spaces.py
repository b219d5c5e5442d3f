"""Gymnasium spaces for free text. Gymnasium's own `Text` needs a fixed alphabet and length."""

import string
from typing import Any

import gymnasium

from grpohub.types.messages import is_observation


class AnyText(gymnasium.Space[Any]):
    """Every string."""

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        letters = self.np_random.choice(list(string.ascii_lowercase + " "), size=8)
        return "".join(letters)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class TextOrMessages(AnyText):
    """Every string, and every list of chat messages, which may hold pictures."""

    def contains(self, x: Any) -> bool:
        return is_observation(x)
