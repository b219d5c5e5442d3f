"""Building a `RolloutWorker` in two stages, so that a mistake shows before the model loads."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack

from grpohub.config.run_config import RunConfig
from grpohub.rollout.actors.pool import WorkerPool
from grpohub.rollout.actors.remote_groups import RayRolloutWorker
from grpohub.rollout.environments import build_rollout_env
from grpohub.rollout.turn import RolloutPolicy
from grpohub.rollout.worker import RolloutWorker
from grpohub.types.trajectory import PolicyName

log = logging.getLogger(__name__)


class WorkerBuilder:
    """Builds the rewards on construction, where they will run: here, or on Ray's workers."""

    def __init__(self, config: RunConfig, stack: ExitStack) -> None:
        """The workers last until `stack` closes."""
        self.envs = [
            build_rollout_env(spec, scored=not spec.settings.rollout.workers)
            for spec in config.envs
        ]
        self._pool: WorkerPool | None = None
        if on_workers := [spec for spec in config.envs if spec.settings.rollout.workers]:
            self._pool = WorkerPool(on_workers)
            stack.enter_context(self._pool.running(config.settings.ray.address))
        elif config.settings.ray.address:
            log.warning("ray.address has no effect while rollout.workers is 0.")

    def build(self, policies: Mapping[PolicyName, Mapping[str, RolloutPolicy]]) -> RolloutWorker:
        if self._pool is None:
            return RolloutWorker(self.envs, policies)
        return RayRolloutWorker(self.envs, policies, self._pool)
