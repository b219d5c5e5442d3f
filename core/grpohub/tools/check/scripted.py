"""Running scripted policies in an environment, under limits that suit a check."""

import inspect
from collections.abc import Awaitable, Callable, Sequence

from grpohub.chat.replies import Reply
from grpohub.config import schema
from grpohub.config.run_config import EnvSpec
from grpohub.isolation.faults import Fault
from grpohub.rollout.environments import build_rollout_env
from grpohub.rollout.turn import RolloutPolicy, Turn
from grpohub.rollout.worker import run_tasks
from grpohub.types.episode import Episode, Stop
from grpohub.types.trajectory import SeededTask

Script = Callable[[Turn], str | Awaitable[str | None]]
"""A function that returns an episode's next reply, or None to give up."""

TIMEOUT_SECONDS = 10
MAX_TURNS = 1000
JUNK = "qzx vwk jjq"


class SolveFailed(Exception):
    """The environment's `solve` raised, or returned something other than a reply."""


class _ScriptedPolicy(RolloutPolicy):
    """Gives each episode of a group its own script."""

    def __init__(self, scripts: Sequence[Script]) -> None:
        self._scripts = scripts

    async def reply(self, turn: Turn) -> Reply | Stop:
        result = self._scripts[turn.rollout.member](turn)
        text = result if isinstance(result, str) else await result
        return "max_turns" if text is None else turn.reply_from_text(text)


class ScriptRunner:
    """Runs episodes whose replies come from scripts instead of a model."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = _with_short_limits(spec)
        self.max_turns = self.spec.settings.rollout.max_turns or 1
        tables = {label: table for label, table in spec.settings.rewards.items() if table.weight}
        self.weights = {label: table.weight for label, table in tables.items()}
        """The weights of the rewards that count towards the total."""
        self.judges = {label for label in tables if tables[label].options.keys() & {"model", "url"}}
        """The labels of those rewards that ask a model."""
        self._scored = build_rollout_env(self.spec)
        self._unscored = build_rollout_env(self.spec, scored=False)

    def run(
        self, tasks: Sequence[SeededTask], *scripts: Script, scored: bool = True
    ) -> list[list[Episode]]:
        """Episodes by script, then by task. The episodes of a task form one group with one seed."""
        env = self._scored if scored else self._unscored
        groups = run_tasks(env, _ScriptedPolicy(scripts), tasks, len(scripts))
        return [[group.episodes[n] for group in groups] for n in range(len(scripts))]


async def solve(turn: Turn) -> str | None:
    try:
        return await turn.solve()
    except Fault as fault:
        raise SolveFailed(f"task {turn.rollout.task.id!r}: {fault}") from fault


def has_played(episode: Episode) -> bool:
    """Whether the script gave any reply. `solve` gives none on a task that it cannot solve."""
    return bool(episode.step_rewards) or episode.stop != "max_turns"


def always(text: str) -> Script:
    return lambda turn: text


def _with_short_limits(spec: EnvSpec) -> EnvSpec:
    """Shorten the default timeouts, under which a hang would take minutes to show.

    A reward that is a class keeps its timeout, because it may be a slow judge.
    """
    settings = spec.settings
    default_timeout = schema.Rollout().timeout
    limits = {"lockstep": True, "max_turns": min(settings.rollout.max_turns or 1, MAX_TURNS)}
    if settings.rollout.timeout == default_timeout:
        limits["timeout"] = TIMEOUT_SECONDS
    rewards = dict(settings.rewards)
    for label, table in settings.rewards.items():
        if table.timeout == default_timeout and not inspect.isclass(spec.rewards[label]):
            rewards[label] = table.model_copy(update={"timeout": TIMEOUT_SECONDS})
    return spec.updated({"rollout": settings.rollout.model_copy(update=limits), "rewards": rewards})
