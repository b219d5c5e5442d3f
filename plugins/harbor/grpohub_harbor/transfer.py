"""Running commands in a workspace as a container would, and moving files in and out of it."""

import io
import posixpath
import shlex
import tarfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harbor.environments.tar_transfer import pack_dir_to_bytes

import grpohub as gh

TRANSFER_SECONDS = 600


class CommandError(RuntimeError):
    """A command that had to succeed did not."""


def execute(
    workspace: gh.Workspace, command: str, folder: str, variables: Mapping[str, str], timeout: float
) -> Any:
    """Run a command in a shell of its own, with just these variables, as `docker exec` does."""
    assignments = [f"{name}={value}" for name, value in variables.items()]
    program = ["/usr/bin/env", "-i", "-C", folder, *assignments, "/bin/bash", "-c", command]
    return workspace.run(f"exec {shlex.join(program)}", timeout)


def require(workspace: gh.Workspace, command: str) -> None:
    result = execute(workspace, command, "/", {"PATH": "/usr/bin:/bin"}, TRANSFER_SECONDS)
    if result.exit_code:
        raise CommandError(result.stderr.strip()[-500:] or f"exit code {result.exit_code}")


def put(workspace: gh.Workspace, source: Path, target: str) -> None:
    """Copy a folder's content into `target`, or a file as `cp` would."""
    if source.is_dir():
        unpack(workspace, pack_dir_to_bytes(source, include_root=False).getvalue(), target)
        return
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as files:
        files.add(source, arcname=source.name)
    stage = unused_path()
    unpack(workspace, archive.getvalue(), stage)
    move = shlex.join(["mv", "-f", "--", f"{stage}/{source.name}", target])
    parent = shlex.quote(posixpath.dirname(target))
    require(workspace, f"mkdir -p -- {parent} && {move} && rmdir {stage}")


def unpack(workspace: gh.Workspace, archive: bytes, target: str) -> None:
    path = unused_path()
    workspace.write(path, archive)
    folder = shlex.quote(target)
    extract = f"mkdir -p -- {folder} && tar -xpf {path} -C {folder}"
    require(workspace, f"trap 'rm -f {path}' EXIT; {extract}")


def pack(workspace: gh.Workspace, folder: str) -> bytes:
    """A folder as a tar archive. For /, that leaves out the system's files."""
    path = unused_path()
    # The system's folders are mounts, and so are on another device than /.
    own = "find . -xdev -mindepth 1 -maxdepth 1 -printf '%D %p\\0' | grep -z ^$(stat -c %d .)' '"
    names = f"{own} | cut -zd ' ' -f 2-"
    # tar exits with 1 if a background process changes a file meanwhile.
    tar = f"tar -cf {path} --format=posix --exclude=.{path} --null -T -"
    try:
        require(workspace, f"cd {shlex.quote(folder)} && {{ {names} | {tar} || (($? == 1)); }}")
        return workspace.read(path)
    finally:
        require(workspace, f"rm -f {path}")


def unused_path() -> str:
    return f"/.transfer-{uuid.uuid4().hex}"
