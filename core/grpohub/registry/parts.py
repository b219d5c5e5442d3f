"""Parts with their options checked and filled in, as plain callables."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpohub.api.env import Env
from grpohub.api.validation import options_model, validate, values_of
from grpohub.errors import RunError, blame
from grpohub.registry.files import label_of
from grpohub.registry.reloading import load_anew
from grpohub.registry.scope import Scope
from grpohub.types.episode import Episode, turn_count

ADVANTAGE_INPUTS = ("episodes", "state")


def check_options(
    part: Callable[..., Any],
    options: Mapping[str, Any],
    table: str,
    flag_texts: Mapping[str, str] = {},
    supplied: Sequence[str] = (),
) -> dict[str, Any]:
    """Every option of a part, with defaults filled in. `table` is its place in the settings."""
    with blame(f"the options of {table!r} cannot be read from its signature"):
        model = options_model(part, supplied)
    return values_of(validate(model, options, table, flag_texts))


def bind(part: Callable[..., Any], options: Mapping[str, Any], table: str) -> Callable[..., Any]:
    """Give a function its options, or build a class with them."""
    if not inspect.isclass(part):
        # Unwrapped, a callable object still shows that it is async, and its `last_failure`.
        is_object = not inspect.isroutine(part) and not options
        return part if is_object else functools.partial(part, **options)
    with blame(f"{table!r} could not be built"):
        built: Any = part(**options)
    return built


@dataclass(frozen=True)
class Advantage:
    """An advantage function that takes and gives float64, and whose output is checked."""

    name: str
    function: Callable[..., Any]

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.function).parameters

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The state used by calls that pass none."""
        return {}

    def __call__(
        self,
        rewards: Sequence[float],
        episodes: Sequence[Episode] = (),
        state: dict[str, Any] | None = None,
    ) -> Any:
        """An array with a value for each episode, or a list with an array for each one's turns."""
        if not len(rewards):
            return np.zeros(0)
        inputs = {"episodes": list(episodes), "state": self.state if state is None else state}
        wanted = {name: value for name, value in inputs.items() if self.takes(name)}
        result = self.function(np.array(rewards, dtype=np.float64), **wanted)
        if episodes and _has_rows(result):
            return self._for_turns(result, episodes)
        advantages = np.asarray(result, dtype=np.float64)
        if advantages.shape != (len(rewards),) or not np.isfinite(advantages).all():
            raise RunError(
                f"advantage {self.name!r} must return one finite number for each reward, "
                f"but gave {result!r} for {list(rewards)!r}."
            )
        return advantages

    def _for_turns(self, result: Any, episodes: Sequence[Episode]) -> list[NDArray[np.float64]]:
        rows = [np.asarray(row, dtype=np.float64) for row in result]
        turns = list(map(turn_count, episodes))
        fit = (row.shape in ((), (count,)) for row, count in zip(rows, turns, strict=False))
        if len(rows) != len(turns) or not all(fit) or not all(np.isfinite(r).all() for r in rows):
            raise RunError(
                f"advantage {self.name!r} must return, for each episode, one finite number or one "
                f"for each turn, but gave {result!r} for episodes of {turns} turns."
            )
        return [np.broadcast_to(row, count) for row, count in zip(rows, turns, strict=True)]


def _has_rows(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(np.ndim(value) for value in result)
    return np.ndim(result) == 2


def make(name: str, /, **options: Any) -> Env:
    """An instance of the environment with this name."""
    load_anew()
    cls = Scope().env(name)
    return cls(validate(cls.Config, options, "env"))


def get_reward(name: str, /, **options: Any) -> Callable[..., Any]:
    """The reward with this name, as a function of an episode (or of a group's episodes)."""
    return _get("rewards", name, options)


def get_advantage(name: str, /, **options: Any) -> Callable[..., NDArray[np.float64]]:
    """The advantage with this name, as a function of a group's rewards."""
    return Advantage(name, _get("advantages", name, options, ADVANTAGE_INPUTS))


def get_loss(name: str, /, **options: Any) -> Callable[..., Any]:
    """The loss with this name, as a function of a `LossBatch`."""
    return _get("losses", name, options)


def _get(
    kind: str, name: str, options: Mapping[str, Any], supplied: Sequence[str] = ()
) -> Callable[..., Any]:
    part = Scope().find(kind, name)
    table = f"{kind}.{label_of(name)}"
    return bind(part, check_options(part, options, table, supplied=supplied), table)
