"""The base classes of environments."""

import copy
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import gymnasium
import pydantic

from grpohub.api.parts import Reward
from grpohub.api.spaces import AnyText, TextOrMessages
from grpohub.types.episode import Attachment, Stop
from grpohub.types.messages import Observation
from grpohub.types.task import Task
from grpohub.types.task_images import pil_images_in

_loaded: list[tuple[type, pydantic.BaseModel, Any]] = []
_loading = threading.RLock()


def forget_loads() -> None:
    """Make each environment call `load` again. Existing instances keep what they have."""
    with _loading:
        _loaded.clear()


class EnvConfig(pydantic.BaseModel):
    """An environment's options, set with `--set env.NAME=VALUE`."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Env(gymnasium.Env[Observation, str]):
    """A Gymnasium environment for a language model. One instance serves one rollout.

    `reset`, `step`, `on_end`, `solve` and `close` may be `async def`. Where `max_turns`, `rewards`
    or `defaults` depend on the options, set them on the instance in `__init__`.
    """

    Config: ClassVar[type[EnvConfig]] = EnvConfig
    max_turns: int = 32
    rewards: Mapping[str, float | Reward] = {"env": 1.0}
    """Label to weight or `Reward`. The reward `env` is the sum of the step rewards."""
    defaults: Mapping[str, Any] = {}
    """Settings that suit this environment, by dotted key."""
    task: Task

    def __init__(self, config: EnvConfig | None = None) -> None:
        self.config: Any = self.Config() if config is None else config
        self.observation_space = TextOrMessages()
        self.action_space = AnyText()
        self.metrics: dict[str, float] = {}
        self.attachments: dict[str, Attachment] = {}

    @classmethod
    def load(cls, config: Any) -> Any:
        """Build what is costly, once per run and config. Instances see it as `self.shared`."""
        return None

    @cached_property
    def shared(self) -> Any:
        """What `load` returned. Rollouts run on several threads, and all get the same object."""
        with _loading:
            for cls, config, value in _loaded:
                if cls is type(self) and config == self.config:
                    return value
            value = self.load(self.config)
            _loaded.append((type(self), self.config, value))
            return value

    def tasks(self, split: str) -> Sequence[Task]:
        """The tasks of the split "train" or "eval". The sequence may be lazy."""
        raise NotImplementedError(f"{type(self).__name__} must define tasks(self, split)")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Seed `self.np_random`, set `self.task`, and return the task's prompt."""
        super().reset(seed=seed)
        self.metrics = {}
        self.attachments = {}
        if options and options.get("task") is not None:
            self.task = options["task"]
        else:
            tasks = self.tasks("train")
            self.task = tasks[int(self.np_random.integers(len(tasks)))]
        # This runs on the event loop, where copying pixels would hold up every other episode.
        uncopied = {id(image): image for image in pil_images_in(self.task.prompt)}
        return copy.deepcopy(self.task.prompt, uncopied), {}

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Take the model's reply; return observation, reward, terminated, truncated and info."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, action)")

    def on_end(self, stop: Stop) -> float | None:
        """Called when a limit on turns or context ends the episode. May return a step reward."""
        return None

    def solve(self) -> str | None:
        """A good next reply, or None if the environment knows none."""
        return None

    def provenance(self) -> Mapping[str, str | float]:
        """Facts that the options do not show, such as where the data is from, for `run.json`."""
        return {}

    def attach(self, name: str, data: bytes, media_type: str) -> None:
        """Pass bytes, such as an image, to the rewards as `episode.attachments[name]`."""
        self.attachments[name] = Attachment(bytes(data), media_type)


class SingleTurnEnv(Env):
    """One prompt and one reply. A subclass needs only `tasks` and `rewards`."""

    max_turns = 1
    rewards: Mapping[str, float | Reward] = {}

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        return "", 0.0, True, False, {}

    def solve(self) -> str | None:
        """The task's answer as text, or the first of several accepted answers."""
        return answer_as_text(self.task.answer)


def answer_as_text(answer: Any) -> str | None:
    """A task's answer as a reply. Of several accepted answers, it is the first."""
    if isinstance(answer, set | frozenset):
        return min(map(str, answer), default=None)
    if isinstance(answer, tuple) and all(isinstance(item, str) for item in answer):
        return next(iter(answer), None)
    return None if answer is None else str(answer)
