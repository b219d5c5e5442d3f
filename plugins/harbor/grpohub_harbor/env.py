"""The environment `harbor:PATH`, in which the policy works on a Harbor task through a shell."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import grpohub as gh
from grpohub_harbor.options import Options
from grpohub_harbor.solution import solution_command
from grpohub_harbor.tasks import TaskSet
from grpohub_harbor.trial import Session

KILLED = 137
NOTE_CHARS = 200
"""Room in a tool's result for the notes on cut output and on the exit code."""


class Harbor(gh.ToolEnv):
    """Harbor tasks. The policy has a shell, and the task's tests score what it leaves behind."""

    Config = Options
    config: Options
    folder: ClassVar[Path]
    defaults = {"sampling.max_tokens": 2048, "rollout.concurrency": 64}
    _session: Session | None = None

    @classmethod
    def load(cls, config: Options) -> TaskSet:
        return TaskSet(cls.folder, config)

    def provenance(self) -> Mapping[str, str | float]:
        return {"runtime": self.shared.runtime_name}

    def tasks(self, split: str) -> Sequence[gh.Task]:
        return self.shared.splits[split]

    async def reset(  # type: ignore[override]
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> Any:
        await self.close()
        start = super().reset(seed=seed, options=options)
        task = self.shared.tasks[self.task.id]
        self._session = Session(task, self.shared.runtime, self.config.keep_processes)
        # Harbor holds the build and the tests to the task's own time limits.
        with gh.pause_timeout():
            await self._session.start()
        return start

    @gh.tool
    async def bash(self, command: str) -> str:
        """Run a command in the task's shell. When the task is done, reply without a call.

        Args:
            command: Bash code. The working folder and exported variables last between commands.
        """
        assert self._session is not None
        seconds = self.config.command_timeout
        with gh.pause_timeout():
            output, exit_code = await self._session.shell.run(command, seconds)
        # A command's error is usually at the end of its output, so the middle is cut.
        half = (self.max_result_chars - NOTE_CHARS) // 2
        if (extra := len(output) - 2 * half) > 0:
            output = f"{output[:half]}\n[{extra:,} characters cut]\n{output[-half:]}"
        note = f"exit code {exit_code}"
        if exit_code == KILLED:
            note += f": killed. A command may take {seconds:g} s and print 8 MiB"
        return f"{output.rstrip()}\n[{note}]".lstrip("\n")

    async def on_reply(self, text: str) -> None:  # type: ignore[override]
        self.end(await self._score())

    async def on_end(self, stop: str) -> float:  # type: ignore[override]
        return await self._score()

    def solve(self) -> str | None:
        if self.metrics["tool_calls"]:
            return "Done."
        command = solution_command(self.shared.tasks[self.task.id])
        return command and self.write_call("bash", command=command)

    async def close(self) -> None:  # type: ignore[override]
        session = self._session
        self._session = None
        if session is not None:
            await session.close()

    async def _score(self) -> float:
        assert self._session is not None
        with gh.pause_timeout():
            rewards, output = await self._session.verify()
        self.info |= {"rewards": rewards, "test_output": output}
        self.metrics["no_verdict"] = not rewards
        if not rewards:
            return 0.0
        key = next(iter(rewards)) if len(rewards) == 1 else self.config.reward
        if key not in rewards:
            raise ValueError(
                f"the tests of task {self.task.id!r} give {sorted(rewards)!r:.200}, and no "
                f"{key!r}. Choose one with --set env.reward=KEY."
            )
        self.metrics |= {f"tests/{name}": rewards[name] for name in rewards if name != key}
        return float(rewards[key])


@functools.cache
def _family(folder: Path) -> type[Harbor]:
    return type(
        "Harbor", (Harbor,), {"folder": folder, "__doc__": Harbor.__doc__, "__module__": __name__}
    )


def family(path: str) -> type[Harbor]:
    """The environment for the name harbor:PATH."""
    folder = Path(path).expanduser().resolve()
    if not path or not folder.is_dir():
        raise gh.UsageError(f"after harbor: comes a folder of Harbor tasks, and {path!r} is none.")
    return _family(folder)
