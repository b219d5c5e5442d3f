"""What makes a worker's process behave as the run's: its folder, variables, imports and code."""

import functools
import logging
import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Self

import xxhash

from grpohub.errors import UsageError
from grpohub.isolation.torchrun import TORCHRUN_VARIABLE, without_torchrun
from grpohub.registry.source_files import is_installed
from grpohub.secrets.redaction import known_spellings, remember_spellings

log = logging.getLogger(__name__)

_OF_THE_MACHINE = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|(OLD)?PWD|HOSTNAME|DISPLAY|TMPDIR|TE?MP|VIRTUAL_ENV"
    r"|(RAY_|CUDA_|NVIDIA_|(DY)?LD_|OMP_|PYTHON|CONDA|SLURM|KUBERNETES_|SSH_|XDG_|DBUS_)\w*"
)
"""A worker keeps its own values of these variables."""
_TOKENIZING_PACKAGES = ("transformers", "tokenizers")


@dataclass(frozen=True, repr=False)
class Surroundings:
    """It holds secrets, so it goes to a worker in a call. Ray would store a `runtime_env`."""

    folder: str
    variables: Mapping[str, str]
    secrets: set[str]
    import_path: list[str]
    versions: Mapping[str, str]

    @classmethod
    def of_this_process(cls) -> Self:
        variables = without_torchrun(os.environ)
        return cls(
            folder=str(Path.cwd()),
            variables={k: v for k, v in variables.items() if not _OF_THE_MACHINE.fullmatch(k)},
            secrets=known_spellings(),
            import_path=[str(Path(entry).absolute()) for entry in sys.path],
            versions=_versions(),
        )

    def enter(self) -> None:
        remember_spellings(self.secrets)
        for package, version in _versions().items():
            if version != self.versions[package]:
                raise UsageError(
                    f"it has {package} {version}, but the run has {self.versions[package]}; "
                    "install the same on every node."
                )
        # Ray has read its token, and an agent's child processes have no use for it.
        for name in [*filter(TORCHRUN_VARIABLE.fullmatch, os.environ), "RAY_AUTH_TOKEN"]:
            os.environ.pop(name, None)
        os.environ.update(self.variables)
        try:
            os.chdir(self.folder)
        except OSError:
            log.warning("A worker has no folder %s, so relative paths fail there.", self.folder)
        self._extend_import_path()

    def _extend_import_path(self) -> None:
        """Add the run's own folders, each on its side of Python's and of installed packages."""
        own = list(map(_is_users_folder, self.import_path))
        first_other = own.index(False)
        before = self.import_path[:first_other]
        after = filter(_is_users_folder, self.import_path[first_other:])
        sys.path[:] = dict.fromkeys([*before, *sys.path, *after])


def _is_users_folder(entry: str) -> bool:
    is_pythons = re.search(r"[/\\]python\d\.?\d+t?(\.zip|[/\\]lib-dynload)?$", entry)
    return not (is_pythons or entry == sysconfig.get_path("stdlib") or is_installed(Path(entry)))


@functools.cache
def _versions() -> dict[str, str]:
    """grpohub is installed from git, where most commits keep the version, so its code counts."""
    digest = xxhash.xxh3_64()
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    versions = {package: metadata.version(package) for package in _TOKENIZING_PACKAGES}
    return versions | {"grpohub": f"with the digest {digest.hexdigest()}"}
