"""One episode as one of Harbor's trials, whose agent waits while the policy uses the shell."""

import asyncio
import contextlib
import functools
import logging
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from harbor.agents.nop import NopAgent
from harbor.agents.options import AgentOptions
from harbor.environments.base import BaseEnvironment, SandboxBuildFailedError
from harbor.models.task.task import Task
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.errors import VerifierTimeoutError
from harbor.trial.trial import Trial
from harbor.verifier.verifier import (
    RewardFileEmptyError,
    RewardFileNotFoundError,
    VerifierOutputParseError,
)

import grpohub as gh
from grpohub_harbor.guard import Guard
from grpohub_harbor.shell import ExecShell, WorkspaceShell, open_shell
from grpohub_harbor.transfer import TRANSFER_SECONDS, CommandError
from grpohub_harbor.workspace import WorkspaceEnvironment

AGENT_SECONDS = 10**7
"""The task's own limit would count the time in which the trainer samples and learns."""
MAX_TEST_OUTPUT = 4000
NO_VERDICT = (
    RewardFileEmptyError,
    RewardFileNotFoundError,
    VerifierOutputParseError,
    VerifierTimeoutError,
)
"""How Harbor reports tests that hang or crash, as they do on work that is wrong."""


class Verdict(NamedTuple):
    rewards: dict[str, float] | None
    """None if the tests gave none."""
    output: str


class WaitingAgent(NopAgent):
    """To Harbor, this is the agent. Its turn lasts until `is_done` is set."""

    options_model = AgentOptions

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.has_turn = asyncio.get_running_loop().create_future()
        self.is_done = asyncio.Event()

    @staticmethod
    def name() -> str:
        return "grpohub"

    async def run(self, instruction: str, environment: BaseEnvironment, context: Any) -> None:
        self.has_turn.set_result(None)
        await self.is_done.wait()


class Session:
    """Harbor starts the task's environment, and later verifies it and stops it."""

    shell: WorkspaceShell | ExecShell

    def __init__(self, task: Task, runtime: EnvironmentConfig, keep_processes: bool) -> None:
        self._task = task
        self._keep_processes = keep_processes
        self._config = TrialConfig(
            task=TaskConfig(path=task.task_dir),
            trial_name=f"grpohub-{uuid.uuid4().hex[:16]}",
            trials_dir=_trials_folder(os.getpid()),
            agent=AgentConfig(
                import_path=f"{__name__}:{WaitingAgent.__name__}",
                override_timeout_sec=AGENT_SECONDS,
            ),
            environment=runtime,
        )
        self._folder = self._config.trials_dir / self._config.trial_name
        self._running: asyncio.Task[Any] | None = None
        self._errors: list[BaseException] = []

    async def start(self) -> None:
        self._trial = await Trial.create(self._config)
        # Its failures are raised here, and the rest of its log would repeat for every episode.
        self._trial.logger.propagate = False
        # Harbor would keep only an error's text, and its causes show whose failure it is.
        self._trial._record_exception = self._errors.append
        self._environment = self._trial.agent_environment
        self._running = asyncio.create_task(self._trial.run())
        has_turn = self._trial.agent.has_turn
        await asyncio.wait([has_turn, self._running], return_when=asyncio.FIRST_COMPLETED)
        if not has_turn.done():
            self._running.result()
            cause = self._errors[0]
            raise self._failure(gh.RunError, "its environment did not start", cause) from cause
        self._guard = Guard(self._environment, self._folder / "guarded.tar")
        try:
            await self._guard.remember()
        except CommandError as error:
            raise gh.UsageError(
                f"task {self._task.name!r}: its image needs bash and GNU's find, tar and "
                f"coreutils, to keep the tests from the policy: {error}"
            ) from None
        self.shell = await open_shell(self._environment)

    async def verify(self) -> Verdict:
        """Run the tests. Raises `ValueError` if they cannot be run, as on a disk that is full.

        grpohub counts that against the reply, unless one of its causes is an outage or no other
        episode of the task gets through.
        """
        assert self._running is not None
        try:
            await self._take_back_from_policy()
        except (CommandError, gh.ToolError) as error:
            raise self._failure(ValueError, "it was left unfit for the tests", error) from error
        self._trial.agent.is_done.set()
        own_limits = self._trial.verifier_timeout_sec + self._trial.environment_build_timeout_sec
        result = await asyncio.wait_for(self._running, own_limits + TRANSFER_SECONDS)
        output = _end_of(self._trial.paths.test_stdout_path)
        if result.verifier_result is not None:
            return Verdict(result.verifier_result.rewards, output)
        if isinstance(cause := self._errors[0], NO_VERDICT):
            return Verdict(None, f"{output}\n{type(cause).__name__}".strip())
        raise self._failure(ValueError, "its tests could not be run", cause) from cause

    async def close(self) -> None:
        try:
            if self._running is not None and not self._running.done():
                # Harbor would otherwise still fetch logs, through a shell that the policy had.
                if isinstance(self._environment, WorkspaceEnvironment):
                    await self._environment.stop(delete=True)
                self._running.cancel()
                await asyncio.wait([self._running])
        finally:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
            # Harbor names loggers after each trial, and `logging` would keep them for good.
            loggers = logging.root.manager.loggerDict
            for name in [name for name in list(loggers) if self._config.trial_name in name]:
                del loggers[name]

    async def _take_back_from_policy(self) -> None:
        if not self._keep_processes:
            if isinstance(self._environment, WorkspaceEnvironment):
                await self._environment.restart()
            else:
                await self._guard.kill_processes()
        await self._guard.restore()

    def _failure(self, kind: type[Exception], summary: str, cause: BaseException) -> Exception:
        if isinstance(cause, gh.UsageError | SandboxBuildFailedError):
            kind = gh.UsageError
        return kind(f"task {self._task.name!r}: {summary}: {type(cause).__name__}: {cause}")


def _end_of(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - MAX_TEST_OUTPUT))
        return file.read().decode(errors="replace")
    return ""


@functools.cache
def _trials_folder(pid: int) -> Path:
    """A folder that is removed once this process has ended, even by SIGKILL."""
    folder = tempfile.mkdtemp(prefix="grpohub-harbor-")
    # The pipe's other end stays open for as long as this process lives. The remover is no child of
    # it, since a run ends those.
    reader, _ = os.pipe()
    subprocess.run(
        ["sh", "-c", 'exec 3<&0; (read -r nothing <&3; rm -rf -- "$0") &', folder],
        stdin=reader,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(reader)
    return Path(folder)
