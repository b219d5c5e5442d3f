"""The options of `harbor:PATH`, and the Harbor environment that they choose."""

from typing import Any

import pydantic
from harbor.environments.factory import EnvironmentFactory
from harbor.models.trial.config import EnvironmentConfig

import grpohub as gh
from grpohub_harbor.images import this_machine

WORKSPACE = "grpohub_harbor.workspace:WorkspaceEnvironment"


class Options(gh.EnvConfig):
    runtime: str = "auto"
    """Where tasks run: "workspace", one of Harbor's environments such as "docker" or "modal", or
    "module:Class". "auto" is Docker if its daemon answers, and otherwise a workspace."""
    options: dict[str, Any] = {}
    """Options of that Harbor environment."""
    held_out: float = pydantic.Field(0.1, gt=0, le=1)
    """The share of tasks to evaluate on. At 1 all are, and none is left to train on."""
    exclude: list[str] = []
    """Patterns of the task folders to leave out."""
    skip_refused: bool = False
    """Whether to leave out the tasks that cannot run here, instead of stopping."""
    host_variables: list[str] = []
    """The trainer's environment variables that tasks may read."""
    command_timeout: float = pydantic.Field(120, gt=0, le=86_400)
    """Seconds for one command."""
    keep_processes: bool = False
    """Whether the policy's processes live on for the tests, which they can then tamper with."""
    reward: str = "reward"
    """The key of reward.json to train on, if it has several."""


def choose_runtime(config: Options) -> EnvironmentConfig:
    """The Harbor environment, once it is known to work here."""
    name = config.runtime
    if name == "auto":
        name = "workspace" if _problem(EnvironmentConfig(type="docker")) else "docker"
    if name == "workspace":
        this_machine()
        name = WORKSPACE
    known = EnvironmentFactory.registered_names()
    if ":" not in name and name not in known:
        names = ", ".join(["auto", "workspace", *known])
        raise gh.UsageError(f"env.runtime is {name!r}, which is none of {names}.")
    kind = {"import_path": name} if ":" in name else {"type": name}
    runtime = EnvironmentConfig(**kind, kwargs=config.options)
    if problem := _problem(runtime):
        raise gh.UsageError(f"env.runtime={config.runtime} cannot be used: {problem}")
    return runtime


def _problem(runtime: EnvironmentConfig) -> str | None:
    try:
        EnvironmentFactory.run_preflight(runtime.type, runtime.import_path, runtime.kwargs)
    # Harbor's checks are written for its own command, and exit.
    except (SystemExit, Exception) as error:
        return str(error) or repr(error)
    return None
