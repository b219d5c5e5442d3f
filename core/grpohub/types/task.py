"""A task, which is one problem of an environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpohub.types.messages import Observation


@dataclass(frozen=True)
class Task:
    """One problem. `prompt` is a user message or a list of chat messages."""

    id: str
    prompt: Observation
    answer: Any = None
    data: dict[str, Any] = field(default_factory=dict)


class LazyTasks(Sequence[Task]):
    """`count` tasks, each made by `make(number)` when it is asked for."""

    def __init__(self, count: int, make: Callable[[int], Task]) -> None:
        self._numbers = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        picked = self._numbers[index]
        return list(map(self._make, picked)) if isinstance(picked, range) else self._make(picked)
