"""What stands in for a task's image in a workspace: this machine, and the Dockerfile's steps."""

import collections
import fnmatch
import functools
import re
import shlex
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import grpohub as gh
from grpohub_harbor.dockerfile import Copy, MakeFolder, Recipe, Run
from grpohub_harbor.transfer import CommandError, execute, pack, put, require

MAX_CACHED_BYTES = 2**31
FIRST_FOLDERS = (
    "mkdir -p /{mnt,opt,root,run,srv} /var/{lib,log,tmp} /logs/{agent,artifacts,verifier}"
)

_OFFICIAL = re.compile(
    r"(?:docker\.io/)?(?:library/)?(ubuntu|debian|python)(?::([\w.-]+))?(?:@.*)?"
)


class Machine(NamedTuple):
    variables: dict[str, str]
    python: str
    """Its Python's major and minor version."""


@functools.cache
def this_machine() -> Machine:
    with gh.Workspace() as workspace:
        lines = workspace.run("unset PWD OLDPWD; env -u _ -u SHLVL").stdout.splitlines()
        version = workspace.run("python -V").stdout.split()[-1]
    variables = dict(line.split("=", 1) for line in lines)
    # The tests would otherwise import whatever the policy has put in ~/.local.
    variables |= {"HOME": "/root", "PYTHONNOUSERSITE": "1"}
    return Machine(variables, ".".join(version.split(".")[:2]))


def check_base(image: str, accepted: Sequence[str]) -> None:
    """Refuse an image that promises more than a plain Linux with this machine's Python."""
    if any(fnmatch.fnmatchcase(image, pattern) for pattern in accepted):
        return
    advice = f"If this machine has all that it needs, add --set 'env.options.images=[\"{image}\"]'"
    if not (official := _OFFICIAL.fullmatch(image)):
        raise gh.UsageError(f"it needs the image {image}, which a workspace cannot pull. {advice}")
    version = re.match(r"\d+\.\d+|2", official[2] or "") if official[1] == "python" else None
    if version and version[0] != this_machine().python:
        raise gh.UsageError(
            f"its image {image} has Python {version[0]}, and a workspace here has "
            f"{this_machine().python}. {advice}"
        )


def build(workspace: gh.Workspace, recipe: Recipe, timeout: float) -> bytes:
    """The files that the recipe's steps leave in an empty workspace, as a tar archive."""
    try:
        require(workspace, FIRST_FOLDERS)
        for step in recipe.steps:
            if isinstance(step, Copy):
                put(workspace, step.source, step.target)
            elif isinstance(step, MakeFolder):
                require(workspace, f"mkdir -p {shlex.quote(step.path)}")
            else:
                _run(workspace, step, timeout)
        return pack(workspace, "/")
    except (CommandError, gh.ToolError) as error:
        raise gh.UsageError(f"its Dockerfile cannot be built in a workspace: {error}") from None


def _run(workspace: gh.Workspace, step: Run, timeout: float) -> None:
    result = execute(workspace, step.command, step.folder, step.variables, timeout)
    if result.exit_code:
        output = (result.stderr or result.stdout).strip()[-300:]
        outcome = "times out" if result.timed_out else f"exits with {result.exit_code}"
        raise CommandError(f"{step.command!r:.150} {outcome}: {output!r}")


class ImageCache:
    """Builds an image once, so that the episodes of a group start from the same files."""

    def __init__(self) -> None:
        self._archives = collections.OrderedDict[str, bytes]()
        self._building = collections.defaultdict[str, threading.Lock](threading.Lock)
        self._lock = threading.Lock()

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        with self._lock:
            building = self._building[key]
        with building:
            archive = self._archives.get(key) or make()
            with self._lock:
                self._archives[key] = archive
                self._archives.move_to_end(key)
                while sum(map(len, self._archives.values())) > MAX_CACHED_BYTES:
                    self._archives.popitem(last=False)
        return archive
