"""The environment behind the name `verifiers:ID`."""

import asyncio
import functools
import importlib.metadata
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar

import grpohub as gh
from grpohub_verifiers import rewards
from grpohub_verifiers.adapter import Adapter, Score, VerifiersConfig
from grpohub_verifiers.loop import submit
from grpohub_verifiers.relay import EpisodeCalls

HELD_OUT_EVERY = 10


class Verifiers(gh.AgentEnv):
    """An installed verifiers environment, which runs its own rollouts and scores them."""

    Config = VerifiersConfig
    env_id: ClassVar[str]
    config: VerifiersConfig

    def __init__(self, config: VerifiersConfig | None = None) -> None:
        super().__init__(config)
        self._adapter: Adapter = self.shared
        self._episode: Future[list[Score]] | None = None
        self.rewards = rewards.named_rewards(self._adapter.weights)
        self.max_turns = self._adapter.max_turns or self.max_turns
        if not _is_legacy():
            # Each rollout starts a harness process, which takes seconds and its own memory.
            self.defaults = {"rollout.concurrency": 32}

    @classmethod
    def load(cls, config: VerifiersConfig) -> Adapter:
        if _is_legacy():
            from grpohub_verifiers.legacy import LegacyAdapter

            return LegacyAdapter(cls.env_id, config)
        from grpohub_verifiers.v1 import V1Adapter

        return V1Adapter(cls.env_id, config)

    def provenance(self) -> Mapping[str, str | float]:
        return {"verifiers": importlib.metadata.version("verifiers")}

    def tasks(self, split: str) -> Sequence[gh.Task]:
        datasets = self._adapter.datasets
        if split == "train" and split not in datasets:
            raise gh.UsageError(
                f"verifiers:{self.env_id} has only an evaluation dataset; use it with grpohub eval."
            )
        name = split if split in datasets else "train"
        indices: Sequence[int] = range(len(datasets[name]))
        if "eval" not in datasets and len(indices) > 1:
            indices = [i for i in indices if (i % HELD_OUT_EVERY == 0) == (split == "eval")]

        def task(number: int) -> gh.Task:
            index = indices[number]
            row = self._adapter.describe(datasets[name][index])
            data = {"dataset": name, "index": index}
            return gh.Task(f"{name}-{index}", row.prompt, row.answer, data)

        return gh.LazyTasks(len(indices), task)

    async def run(self, policy: gh.Endpoint) -> None:
        for role in self._adapter.roles:
            policy.as_role(role)
        self._calls = EpisodeCalls(policy)
        self._episode = submit(self._run_in_verifiers())
        await self._keep_scores()

    async def on_end(self, stop: Any) -> None:  # type: ignore[override]
        """At a limit the relay refuses further calls, and verifiers scores the episode so far."""
        await self._keep_scores()

    async def close(self) -> None:  # type: ignore[override]
        if self._episode:
            self._episode.cancel()

    async def _run_in_verifiers(self) -> list[Score]:
        task = self._adapter.datasets[self.task.data["dataset"]][self.task.data["index"]]
        try:
            return await self._adapter.run(task, self._calls)
        finally:
            self._calls.close()

    async def _keep_scores(self) -> None:
        assert self._episode is not None
        # The limit on turns cancels `run`, and the episode has to outlive that to be scored.
        scores = await asyncio.shield(asyncio.wrap_future(self._episode))
        weights = self._adapter.weights
        self.info = rewards.episode_info(scores, weights)
        self.role_rewards = rewards.role_rewards(scores)
        self.metrics = rewards.metrics(scores, weights)
        self.metrics["context_exceeded"] = float(self._calls.context_exceeded)


@functools.cache
def family(env_id: str) -> type[Verifiers]:
    """The environment for the name verifiers:ID."""
    members = {"env_id": env_id, "__doc__": Verifiers.__doc__, "__module__": __name__}
    return type("Verifiers", (Verifiers,), members)


@functools.cache
def _is_legacy() -> bool:
    return importlib.metadata.version("verifiers").startswith("0.3.")
