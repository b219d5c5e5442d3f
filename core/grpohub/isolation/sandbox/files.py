"""Which of the host's files a sandbox can read: a Python, the system's libraries, some packages."""

import os
import re
import stat
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from grpohub.errors import UsageError

OLDEST_PYTHON = 10
"""The minor version. Models write `match`, `int | None` and `bit_count`, which 3.9 lacks."""
PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin")
LIBRARY_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib")
SYSTEM_PATHS = (
    "/bin",
    *PROGRAM_FOLDERS,
    *LIBRARY_FOLDERS,
    "/usr/share/zoneinfo",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
"""What the jail can read. All of /usr would include /usr/src, where images keep a project."""
TOOL_FOLDERS = ("/usr/include", "/usr/libexec", "/usr/share")
"""What programs such as git, perl and a compiler need besides."""
COMMON_PACKAGES = ("mpmath", "networkx", "numpy", "scipy", "sortedcontainers", "sympy")
"""Libraries that solutions to programming problems import, and that hold no task's answers."""
PACKAGE_FOLDER = "/packages"


class Python(NamedTuple):
    path: Path
    minor_version: int


def system_python() -> Python:
    """The trainer's version if the system has it, or else `python3`, or else the newest."""
    found = [
        Python(path, int(version[1]))
        for folder in PROGRAM_FOLDERS
        for path in sorted(Path(folder).glob("python3.*"))
        if (version := re.fullmatch(r"python3\.(\d+)", path.name))
        and path.exists()
        and _is_inside(path.resolve(), [*PROGRAM_FOLDERS, *LIBRARY_FOLDERS])
    ]
    usable = [python for python in found if python.minor_version >= OLDEST_PYTHON]
    if not usable:
        names = " and ".join(str(python.path) for python in found)
        present = f"only {names}" if found else f"none in {' or '.join(PROGRAM_FOLDERS)}"
        raise UsageError(
            f"the sandbox needs a system Python of 3.{OLDEST_PYTHON} or later, and there is "
            f"{present}. Install one with `apt install python3` or `dnf install python3.12`."
        )

    def preference(python: Python) -> tuple[bool, bool, int]:
        is_trainers = python.minor_version == sys.version_info.minor
        is_default = python.path.with_name("python3").resolve() == python.path.resolve()
        return is_trainers, is_default, python.minor_version

    return max(usable, key=preference)


def find_packages(python: Python, required: Sequence[str]) -> dict[str, list[Path]]:
    """The files of each required package, and of those common ones that are installed."""
    if isinstance(required, str):
        raise UsageError(f"the sandbox takes a list of packages, such as [{required!r}].")
    folders = _site_folders(f"python3.{python.minor_version}") + _site_folders("python3")
    # A compiled package works only in the version of Python that it was built for.
    if python.minor_version == sys.version_info.minor:
        folders = _import_folders() + folders
    packages = {}
    for name in [*COMMON_PACKAGES, *required]:
        if files := _package_files(name, folders):
            packages[name] = files
        elif name in required:
            raise UsageError(
                f"the sandbox's Python has no package that is imported as {name!r}. Install it "
                f"with the system's package manager, or with `{python.path} -m pip install`."
            )
    return packages


def mount_options(packages: Mapping[str, list[Path]], more: Sequence[str] = ()) -> list[str]:
    """bubblewrap's options that show the system's files, `more`, and of all packages only these."""
    options = []
    # A link such as /bin is mounted too, since code could replace a link in a writable root.
    shown = {Path(path): Path(path).resolve() for path in (*SYSTEM_PATHS, *more)}
    for path in shown:
        options += ["--ro-bind-try", str(path), str(path)]
    for folder in _folders_to_hide([*LIBRARY_FOLDERS, *more]):
        for path, source in shown.items():
            if folder.is_relative_to(source):
                hidden = str(path / folder.relative_to(source))
                options += ["--tmpfs", hidden, "--remount-ro", hidden]
    for files in packages.values():
        for file in files:
            options += ["--ro-bind", str(file), f"{PACKAGE_FOLDER}/{file.name}"]
    return options


def _folders_to_hide(visible: Sequence[str]) -> list[Path]:
    """The site folders among the system's libraries, whose packages' data may hold answers."""
    hidden: list[Path] = []
    for folder in sorted({*_site_folders("python*"), *_import_folders()}):
        is_visible = _is_inside(folder.parent, visible) and not _is_inside(folder, hidden)
        is_standard_library = folder.name == "lib-dynload" or (folder / "os.py").exists()
        if is_visible and not is_standard_library:
            hidden.append(folder)
    return hidden


def _site_folders(python: str) -> list[Path]:
    # What pip installed under /usr/local comes before the distribution's packages.
    libraries = map(Path, reversed(LIBRARY_FOLDERS))
    return _reachable(site for folder in libraries for site in folder.glob(f"{python}/*-packages"))


def _import_folders() -> list[Path]:
    return _reachable(Path(entry) for entry in sys.path if entry)


def _reachable(paths: Iterable[Path]) -> list[Path]:
    """The folders that the jail's user can enter. For root, that user is `nobody`."""
    folders = [path.resolve() for path in paths if os.access(path, os.X_OK) and path.is_dir()]
    if os.geteuid() != 0:
        return folders
    return [
        folder
        for folder in folders
        if all(step.stat().st_mode & stat.S_IXOTH for step in [folder, *folder.parents])
    ]


def _package_files(name: str, folders: list[Path]) -> list[Path]:
    """The package or module, with the folder in which a wheel keeps its shared libraries."""
    if not name.isidentifier():
        return []
    for folder in folders:
        candidates = [folder / name, folder / f"{name}.py", *folder.glob(f"{name}.*.so")]
        if files := [path for path in candidates if path.exists()]:
            return [*files, *folder.glob(f"{name}.libs")]
    return []


def _is_inside(path: Path, folders: Iterable[str | Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)
