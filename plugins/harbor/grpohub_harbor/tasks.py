"""Loading a folder of Harbor tasks, and refusing those that cannot run here."""

import fnmatch
import hashlib
import logging
import os
import re
import shlex
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harbor.environments.factory import EnvironmentFactory
from harbor.models.task.config import EnvironmentConfig as TaskEnvironment
from harbor.models.task.config import NetworkMode
from harbor.models.task.task import Task, strip_canary
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition
from harbor.models.trial.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths
from harbor.utils.env import get_required_host_vars

import grpohub as gh
from grpohub_harbor.dockerfile import first_download
from grpohub_harbor.options import WORKSPACE, Options, choose_runtime
from grpohub_harbor.workspace import check_user

log = logging.getLogger(__name__)

MAX_LISTED = 5

_COMPOSE_VARIABLE = re.compile(
    r"""
    \$\$\{? | \$\{?(\w+)
    | (?:^|[,\[{]) [ \t"'-]* (\w+) [ \t"':]* (?=[,\]}\#]|$)
    """,
    re.VERBOSE | re.MULTILINE,
)
"""Compose takes from the host each `$NAME` but not `$$NAME`, and each name without a value."""


class TaskSet:
    """A folder's tasks by their paths in it, and the Harbor environment that runs them."""

    def __init__(self, folder: Path, config: Options) -> None:
        self._config = config
        self.runtime: EnvironmentConfig = choose_runtime(config)
        folders = {
            name: path
            for name, path in _task_folders(folder).items()
            if not any(fnmatch.fnmatchcase(name, pattern) for pattern in config.exclude)
        }
        with ThreadPoolExecutor() as pool:
            loaded = dict(zip(folders, pool.map(self._load, folders.values()), strict=True))
        self.tasks: dict[str, Task] = {n: t for n, t in loaded.items() if not isinstance(t, str)}
        refused = [f"  {name}: {why}" for name, why in loaded.items() if isinstance(why, str)]
        if refused:
            self._report(folder, refused)
        if not self.tasks:
            raise gh.UsageError(f"env.exclude leaves none of the tasks in {folder}.")
        self.splits = self._split()

    @property
    def runtime_name(self) -> str:
        if self.runtime.import_path == WORKSPACE:
            return "workspace"
        return self.runtime.import_path or self.runtime.type.value

    def _report(self, folder: Path, refused: list[str]) -> None:
        more = [f"  and {len(refused) - MAX_LISTED} more"] if len(refused) > MAX_LISTED else []
        total = len(refused) + len(self.tasks)
        summary = f"{len(refused)} of the {total} tasks in {folder} cannot run"
        listing = "\n".join([f"{summary} on {self.runtime_name}:", *refused[:MAX_LISTED], *more])
        if self.tasks and self._config.skip_refused:
            log.warning("%s", listing)
            return
        advice = "Correct them, or choose another env.runtime, such as docker."
        if self.tasks:
            advice += " To leave them out, add --set env.skip_refused=true."
        raise gh.UsageError(f"{listing}\n{advice}")

    def _split(self) -> dict[str, list[gh.Task]]:
        names = sorted(self.tasks, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
        count = max(1, round(len(names) * self._config.held_out))
        if self._config.held_out < 1:
            count = min(count, len(names) - 1)
        tasks = [_as_task(name, self.tasks[name]) for name in names]
        # A lone task is also the one to evaluate on.
        return {"train": tasks[count:], "eval": tasks[:count] or tasks}

    def _load(self, folder: Path) -> Task | str:
        """The task, or the reason why it is refused."""
        try:
            task = Task(folder)
            _check_features(task)
            _check_variables(task, self._config.host_variables)
            if self.runtime.import_path == WORKSPACE:
                _check_for_workspace(task, self.runtime)
        except gh.RunError:
            raise
        except tomllib.TOMLDecodeError as error:
            return f"its task.toml is not TOML in UTF-8 without a byte order mark: {error}"
        except UnicodeDecodeError as error:
            return f"its task.toml or instruction.md is not in UTF-8: {error}"
        except (gh.UsageError, OSError, ValueError, RuntimeError) as error:
            return " ".join(str(error).split())
        return task


def _task_folders(folder: Path) -> dict[str, Path]:
    if (folder / "task.toml").exists():
        return {folder.name: folder}
    found = {}
    for parent, children, files in os.walk(folder, followlinks=True):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if "task.toml" in files or ("instruction.md" in files and "tests" in children):
            found[Path(parent).relative_to(folder).as_posix()] = Path(parent)
            children.clear()
    if not found:
        raise gh.UsageError(f"{folder} has no Harbor task, which is a folder with a task.toml.")
    return found


def _as_task(name: str, task: Task) -> gh.Task:
    # With the digest, a resumed run notices that a task's tests or files have changed.
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, task.task_dir.rglob("*"))):
        digest.update(os.fsencode(path.relative_to(task.task_dir)))
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    metadata = task.config.model_dump(mode="json")["metadata"]
    data = {"metadata": metadata, "digest": digest.hexdigest()}
    # A byte order mark hides the canary lines from Harbor.
    return gh.Task(name, strip_canary(task.instruction.removeprefix("\ufeff")), data=data)


def _check_features(task: Task) -> None:
    environment = task.config.environment
    features = {
        "several steps": task.has_steps,
        "MCP servers": environment.mcp_servers,
        "skills": environment.skills_dir,
        "a trajectory to start from": task.paths.trajectory_path.is_file(),
        "a Windows image": environment.os.value != "linux",
    }
    for feature, is_used in features.items():
        if is_used:
            raise gh.UsageError(f"it has {feature}, which this plugin does not support")
    if not task.instruction.strip():
        raise gh.UsageError("its instruction.md is empty")
    for script in sorted(task.paths.tests_dir.glob("*.sh")):
        if re.search(rb"\r\n|\A[^\n]*[\r\0]", script.read_bytes()):
            raise gh.UsageError(
                f"its tests/{script.name} is not UTF-8 with Unix line ends, which bash needs"
            )


def _check_variables(task: Task, allowed: list[str]) -> None:
    """A task from a stranger could otherwise show the trainer's keys to the policy."""
    config = task.config
    tables = [config.environment, config.verifier, config.verifier.environment]
    wanted = [each for table in tables if table for each in get_required_host_vars(table.env)]
    for folder, settings in _definitions(task):
        wanted += [(name, "") for name in _compose_variables(folder) if name not in settings.env]
    for name, default in wanted:
        if name in os.environ and name not in allowed:
            raise gh.UsageError(
                f"it reads your variable {name}. To allow that, add "
                f"--set 'env.host_variables=[\"{name}\"]'"
            )
        if name not in os.environ and default is None:
            raise gh.UsageError(f"it reads the variable {name}, which is not set")


def _compose_variables(folder: Path) -> list[str]:
    path = folder / "docker-compose.yaml"
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return ["".join(groups) for groups in _COMPOSE_VARIABLE.findall(text) if any(groups)]


def _definitions(task: Task) -> list[tuple[Path, TaskEnvironment]]:
    """The folder and settings of the policy's environment, and of the tests' own if any."""
    definitions = [(task.paths.environment_dir, task.config.environment)]
    if separate := resolve_verifier_environment_definition(task.config, task.paths):
        definitions.append((separate.directory, separate.config))
    return definitions


def _check_for_workspace(task: Task, runtime: EnvironmentConfig) -> None:
    if task.task_dir.is_relative_to("/usr"):
        with gh.Workspace() as workspace:
            if not workspace.run(f"test -e {shlex.quote(str(task.task_dir))}").exit_code:
                raise gh.UsageError(
                    "it lies among the system's files, where the policy can read it"
                )
    config = task.config
    for phase in (config.agent, config.verifier):
        check_user(phase.user)
    for table in (config.environment, config.agent, config.verifier):
        if table.network_mode == NetworkMode.ALLOWLIST:
            raise gh.UsageError(f"it needs {table.allowed_hosts}, and a workspace has no network")
    environments = [
        EnvironmentFactory.create_environment_from_config(
            runtime, folder, task.short_name, "check", TrialPaths(Path(os.devnull)), settings
        )
        for folder, settings in _definitions(task)
    ]
    for script in filter(Path.is_file, [*task.paths.tests_dir.glob("*.sh"), task.paths.solve_path]):
        if line := first_download(script.read_text(encoding="utf-8", errors="replace")):
            raise gh.UsageError(
                f"its {script.relative_to(task.task_dir)} runs {line!r:.100}, and a workspace has "
                "no network"
            )
    for environment in environments:
        environment.check_build()
