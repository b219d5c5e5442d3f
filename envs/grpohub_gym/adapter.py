"""Turning a Gymnasium environment's observations into text or pictures, and text into actions."""

import re
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import PIL.Image

import grpohub as gh

LONGEST_OBSERVATION = 4000
SMALLEST_SCREEN = LONGEST_OBSERVATION // 3
"""An array of more values cannot be printed. One of fewer may be symbols, as in MiniGrid."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class TextAdapter:
    """Numbers the actions and prints the observation. Subclass it, and name it in `env.adapter`."""

    goal = "Earn as much reward as you can."
    """The goal, as the prompt states it."""
    actions: Sequence[str] = ()
    """One name for each action, in order. Their numbers, if not given."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env = env
        space: Any = env.action_space
        self.names = list(self.actions) or [str(space.start + n) for n in range(space.n)]
        self._first = int(space.start)
        if len(self.names) != space.n:
            raise gh.UsageError(
                f"the adapter names {len(self.names)} actions, but there are {space.n}."
            )

    def instructions(self) -> str:
        """Asks for an action: at the start, and after a reply that names none."""
        return f"Answer with one action: {', '.join(self.names)}."

    def describe(self, observation: Any) -> str | PIL.Image.Image | list[dict[str, Any]]:
        """The observation as text, as a picture, or as a list of text and image parts."""
        if isinstance(observation, PIL.Image.Image):
            return observation
        if _is_screen(observation):
            return PIL.Image.fromarray(observation)
        text = f"Observation: {_plain(observation)}"
        if len(text) > LONGEST_OBSERVATION:
            raise gh.UsageError(
                f"an observation prints as over {LONGEST_OBSERVATION} characters; describe it "
                "with an adapter of your own (see the option env.adapter)."
            )
        rendered = self.env.render() if self.env.render_mode == "ansi" else None
        return f"{_COLOUR.sub('', str(rendered)).strip()}\n{text}" if rendered else text

    def parse(self, reply: str) -> int | None:
        """The first action that the reply names, or None."""
        longest_first = sorted(range(len(self.names)), key=lambda n: -len(self.names[n]))
        choices = "|".join(f"({re.escape(self.names[n])})" for n in longest_first)
        found = re.search(rf"(?<![\w.-])(?:{choices})(?!\w|\.\d)", reply, re.IGNORECASE)
        return self._first + longest_first[(found.lastindex or 1) - 1] if found else None

    def name(self, action: int) -> str:
        """A reply that `parse` reads as this action."""
        return self.names[action - self._first]


def _is_screen(value: Any) -> bool:
    is_rgb = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)
    return is_rgb and value.size > SMALLEST_SCREEN


def _plain(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        raise gh.UsageError(
            "an observation holds a picture among other values; describe it with an adapter of "
            "your own (see the option env.adapter)."
        )
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value
