"""A Gymnasium environment behind a text adapter."""

import functools
import inspect
import pkgutil
import runpy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import pydantic

import grpohub as gh
from grpohub_gym.adapter import TextAdapter
from grpohub_gym.planning import best_actions, worst_reward
from grpohub_gym.toy_text import ADAPTERS, asks_for_random_map, random_map

SEEDS = {"train": range(100_000), "eval": range(100_000, 100_256)}
RANDOM_MOVES = 256

Observation = str | list[dict[str, Any]]


@dataclass(frozen=True)
class _Shared:
    arguments: dict[str, Any]
    adapter: type[TextAdapter]
    policy: list[int] | None
    unreadable: float
    has_random_map: bool


class GymEnv(gh.Env):
    """A Gymnasium environment with discrete actions, in text, one action a turn.

    A task is a seed. Evaluation has seeds of its own, though start states may repeat.
    """

    class Config(gh.EnvConfig):
        kwargs: dict[str, Any] = {}
        """Arguments for `gymnasium.make`, as in --set env.kwargs.is_slippery=false."""
        adapter: str | None = None
        """A subclass of `grpohub_gym.TextAdapter`, as `file.py:Class` or `module:Class`."""
        unreadable: float | None = None
        """The reward for a reply that names no action. If not given, 1 less than the worst
        reward of a move."""

        @pydantic.field_validator("adapter")
        @classmethod
        def _make_absolute(cls, name: str | None) -> str | None:
            path, _, attribute = (name or "").rpartition(":")
            return (
                f"{Path(path).expanduser().resolve()}:{attribute}" if path.endswith(".py") else name
            )

    gym_id: ClassVar[str]
    config: Config
    defaults = {
        "sampling.max_tokens": 4,
        "optimizer.lr": 3e-4,
        "optimizer.schedule": "constant",
        "eval.tasks": 16,
    }
    wrapped_env: gymnasium.Env[Any, Any] | None = None

    @classmethod
    def load(cls, config: Config) -> _Shared:
        try:
            has_random_map = asks_for_random_map(cls.gym_id, config.kwargs)
            first_map = random_map(seed=0) if has_random_map else {}
            wrapped_env = gymnasium.make(cls.gym_id, **config.kwargs | first_map)
        except gymnasium.error.Error as error:
            raise gh.UsageError(f"Gymnasium cannot make {cls.gym_id!r}: {error}") from error
        with wrapped_env:
            if not isinstance(wrapped_env.action_space, gymnasium.spaces.Discrete):
                raise gh.UsageError(
                    f"gym: needs discrete actions, but {cls.gym_id} has {wrapped_env.action_space}."
                )
            render_kwargs = (
                {"render_mode": "ansi"} if "ansi" in wrapped_env.metadata["render_modes"] else {}
            )
            default_adapter = ADAPTERS.get(type(wrapped_env.unwrapped).__name__, TextAdapter)
            table = getattr(wrapped_env.unwrapped, "P", None)
            numbered = isinstance(wrapped_env.observation_space, gymnasium.spaces.Discrete)
            transitions = table if numbered and isinstance(table, dict) else {}
            # Saying nothing must not pay better than any move, or a policy learns to say nothing.
            if config.unreadable is not None:
                unreadable = config.unreadable
            elif transitions:
                unreadable = worst_reward(transitions) - 1
            else:
                unreadable = _worst_reward_of_random_moves(wrapped_env) - 1
        return _Shared(
            render_kwargs | config.kwargs,
            _adapter(config.adapter) if config.adapter else default_adapter,
            best_actions(transitions) if transitions else None,
            unreadable,
            has_random_map,
        )

    def tasks(self, split: str) -> Sequence[gh.Task]:
        seeds = SEEDS[split]
        return gh.LazyTasks(len(seeds), lambda number: self._task(seeds[number]))

    def _task(self, seed: int) -> gh.Task:
        with closing(self._make(seed)) as wrapped_env:
            adapter = self.shared.adapter(wrapped_env)
            return gh.Task(
                str(seed),
                _first_prompt(adapter, wrapped_env.reset(seed=seed)[0]),
                data={"seed": seed},
            )

    def _make(self, seed: int) -> gymnasium.Env[Any, Any]:
        # FrozenLake draws its map when it is made, where the seed of `reset` has no effect.
        own_map = random_map(seed) if self.shared.has_random_map else {}
        return gymnasium.make(self.gym_id, **self.shared.arguments | own_map)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed, options=options)
        self.close()
        self.wrapped_env = self._make(int(self.task.data["seed"]))
        self._best_actions: list[int] | None = None
        self.adapter: TextAdapter = self.shared.adapter(self.wrapped_env)
        self.observation, info = self.wrapped_env.reset(seed=int(self.task.data["seed"]))
        self.metrics = {"return": 0, "unreadable": 0}
        return _first_prompt(self.adapter, self.observation), info

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        assert self.wrapped_env is not None
        if (chosen := self.adapter.parse(action)) is None:
            self.metrics["unreadable"] += 1
            return self.adapter.instructions(), self.shared.unreadable, False, False, {}
        self.observation, reward, terminated, truncated, info = self.wrapped_env.step(chosen)
        self.metrics["return"] += float(reward)
        shown = _shown(self.adapter, self.observation)
        return shown, float(reward), bool(terminated), bool(truncated), info

    def solve(self) -> str | None:
        if self.shared.has_random_map and self._best_actions is None:
            assert self.wrapped_env is not None
            self._best_actions = best_actions(self.wrapped_env.get_wrapper_attr("P"))
        policy = self._best_actions or self.shared.policy
        return None if policy is None else self.adapter.name(policy[self.observation])

    def close(self) -> None:
        if self.wrapped_env is not None:
            self.wrapped_env.close()
            self.wrapped_env = None


@functools.cache
def gym_env(gym_id: str) -> type[GymEnv]:
    """The environment for the name gym:ID."""
    if not gym_id:
        raise gh.UsageError(
            "name a Gymnasium environment after the colon, as in gym:FrozenLake-v1."
        )
    return type(
        "GymEnv", (GymEnv,), {"gym_id": gym_id, "__doc__": GymEnv.__doc__, "__module__": __name__}
    )


def _worst_reward_of_random_moves(env: gymnasium.Env[Any, Any]) -> float:
    """The lowest reward that they earn, or 0 if that is lower."""
    env.reset(seed=0)
    env.action_space.seed(0)
    worst = 0.0
    for _ in range(RANDOM_MOVES):
        _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        worst = min(worst, float(reward))
        if terminated or truncated:
            env.reset()
    return worst


def _first_prompt(adapter: TextAdapter, observation: Any) -> Observation:
    return _shown(adapter, observation, f"{adapter.goal} {adapter.instructions()}")


def _shown(adapter: TextAdapter, observation: Any, preface: str = "") -> Observation:
    described = adapter.describe(observation)
    if isinstance(described, str):
        return f"{preface}\n{described}" if preface else described
    parts = described if isinstance(described, list) else [{"type": "image", "image": described}]
    words = [{"type": "text", "text": preface}] if preface else []
    return [{"role": "user", "content": [*words, *parts]}]


def _adapter(name: str) -> type[TextAdapter]:
    path, _, attribute = name.rpartition(":")
    found = (
        runpy.run_path(path).get(attribute) if path.endswith(".py") else pkgutil.resolve_name(name)
    )
    if not (inspect.isclass(found) and issubclass(found, TextAdapter)):
        raise gh.UsageError(
            f"setting 'env.adapter': {name} is no subclass of grpohub_gym.TextAdapter."
        )
    return found
