"""A Harbor environment on `gh.Workspace`, for machines without Docker."""

import asyncio
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.environments.tar_transfer import extract_dir_from_bytes

import grpohub as gh
from grpohub_harbor.dockerfile import ROOT_USERS, Recipe, read_dockerfile
from grpohub_harbor.images import ImageCache, build, check_base, this_machine
from grpohub_harbor.transfer import CommandError, execute, pack, put, require, unpack

Result = TypeVar("Result")

DEFAULT_MEMORY_MB = 2048
UNLIMITED_SECONDS = 86_400
UNLOCK_FILES = (
    r"find / -xdev ! -type l \( ! -readable -o -type d ! -executable \) -exec chmod u+rX {} \;"
)
"""In a container the tests are root, which reads a file whatever its mode."""

_images = ImageCache()


class WorkspaceOptions(EnvironmentOptions):
    images: list[str] = []
    """Patterns of more images that this machine may stand in for."""
    packages: list[str] = []
    """Python packages that the tasks may import, as for `gh.Workspace`."""
    disk: int = 2**29
    """Bytes for a task's files."""


class WorkspaceEnvironment(BaseEnvironment):
    """This machine's system stands in for the base image, and the Dockerfile's steps run on it."""

    options_model = WorkspaceOptions
    options: WorkspaceOptions
    _workspace: gh.Workspace | None = None

    @staticmethod
    def type() -> str:
        return "workspace"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True)

    def _validate_definition(self) -> None:
        if (self.environment_dir / "docker-compose.yaml").exists():
            raise gh.UsageError("it has a docker-compose.yaml, and a workspace is one machine")
        image = self.task_env_config.docker_image
        if image:
            check_base(image, self.options.images)
        if (dockerfile := self.environment_dir / "Dockerfile").exists():
            self._recipe = read_dockerfile(dockerfile, this_machine().variables)
            check_base(self._recipe.base or "", self.options.images)
        elif image:
            self._recipe = Recipe(self.environment_dir, dict(this_machine().variables))
        else:
            raise gh.UsageError("it has neither a Dockerfile nor a docker_image")
        self._variables = self._recipe.variables
        self._folder = self.task_env_config.workdir or self._recipe.folder

    def check_build(self) -> None:
        """Raises `UsageError` if the image cannot be built."""
        self._image()

    async def start(self, force_build: bool) -> None:
        await asyncio.to_thread(lambda: self._start_from(self._image()))
        await self._call(require, f"mkdir -p -- {shlex.quote(self._folder)}")
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._workspace is not None:
            await asyncio.to_thread(self._workspace.close)

    async def restart(self) -> None:
        """Move the files to a new workspace, which leaves the policy's processes and shell behind.

        The old one is not trusted: whatever archive it gives is unpacked only inside the new one.
        """
        await self._call(gh.Workspace.run, "kill -KILL -1")
        await self._call(require, UNLOCK_FILES)
        archive = await self._call(pack, "/")
        await self.stop(delete=True)
        await asyncio.to_thread(self._start_from, archive)
        # A folder that the policy can write to must not come before the system's programs.
        path = f"{this_machine().variables['PATH']}:{self._exec_variables(None)['PATH']}"
        self._persistent_env["PATH"] = path

    async def open_shell(self) -> None:
        """Give the shell of `run_in_shell` the task's variables and working folder."""
        assignments = [f"{name}={value}" for name, value in self._exec_variables(None).items()]
        command = f"{shlex.join(['export', *assignments])}; cd -- {shlex.quote(self._folder)}"
        await self._call(gh.Workspace.run, command)

    async def run_in_shell(self, command: str, timeout: float) -> Any:
        """Run a command in the workspace's own shell, whose state lasts."""
        # Errors appear among the output where they happened, as in a terminal.
        return await self._call(gh.Workspace.run, f"eval -- {shlex.quote(command)} 2>&1", timeout)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        check_user(self._resolve_user(user))
        timeout = timeout_sec or UNLIMITED_SECONDS
        variables = self._exec_variables(env)
        result = await self._call(execute, command, cwd or self._folder, variables, timeout)
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._call(put, Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._call(put, Path(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data = await self._call(gh.Workspace.read, Path(self._folder, source_path))
        Path(target_path).write_bytes(data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        archive = await self._call(pack, str(Path(self._folder, source_dir)))
        await asyncio.to_thread(extract_dir_from_bytes, archive, target_dir)

    def _exec_variables(self, more: dict[str, str] | None) -> dict[str, str]:
        return self._variables | (self._merge_env(more) or {})

    def _new_workspace(self) -> gh.Workspace:
        return gh.Workspace(
            memory=(self.task_env_config.memory_mb or DEFAULT_MEMORY_MB) * 2**20,
            # An archive of all files has to fit beside them.
            disk=2 * self.options.disk,
            packages=self.options.packages,
        )

    def _image(self) -> bytes:
        def make() -> bytes:
            with self._new_workspace() as workspace:
                return build(workspace, self._recipe, self.task_env_config.build_timeout_sec)

        return _images.get(f"{self.environment_dir} {self.environment_id} {self.options!r}", make)

    def _start_from(self, archive: bytes) -> None:
        self._workspace = self._new_workspace()
        unpack(self._workspace, archive, "/")

    async def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if (workspace := self._workspace) is None:
            raise CommandError("the workspace has not started")
        try:
            return await asyncio.to_thread(function, workspace, *arguments)
        except asyncio.CancelledError:
            # The command would go on in its thread, and hold up all later ones.
            workspace.close()
            raise


def check_user(user: str | int | None) -> None:
    if user not in ROOT_USERS:
        raise gh.UsageError(f"it needs the user {user!r}, and a workspace has only one user")
