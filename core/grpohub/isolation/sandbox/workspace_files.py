"""The files that a workspace starts with: the system's, a few of its own, and the user's folder."""

import io
import stat
import tarfile
from collections.abc import Mapping
from pathlib import Path

from grpohub.errors import UsageError
from grpohub.isolation.sandbox.bubblewrap import ENVIRONMENT, device_options
from grpohub.isolation.sandbox.files import PACKAGE_FOLDER, TOOL_FOLDERS, Python, mount_options

FOLDER = "/workspace"
HOME = "/home/user"
USER_ID = 1000
SHARED_MEMORY = 2**26
"""The size of /dev/shm, in bytes."""
OWN_FOLDER = "/usr/workspace"
"""It has the code of process 1. It is also a virtual environment of the chosen Python, which thus
finds the packages even after a command has replaced PYTHONPATH."""
READ_ONLY_FOLDERS = ("/usr", "/etc", "/dev", PACKAGE_FOLDER)
"""Each is a mount, which commands can neither change nor rename."""
DESCRIPTOR_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}

VARIABLES = ENVIRONMENT | {
    "PATH": f"{OWN_FOLDER}/bin:{ENVIRONMENT['PATH']}:/bin",
    "HOME": HOME,
    "USER": "user",
}
_FIXED_FILES = {
    "/etc/passwd": f"user:x:{USER_ID}:{USER_ID}:user:{HOME}:/bin/bash\n".encode(),
    "/etc/group": f"user:x:{USER_ID}:\n".encode(),
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n::1 localhost\n",
    **{
        f"{OWN_FOLDER}/grpohub/isolation/sandbox/{name}": Path(__file__)
        .with_name(name)
        .read_bytes()
        for name in ("workspace_process.py", "init_process.py", "messages.py")
    },
}


def own_files(python: Python) -> dict[str, bytes]:
    settings = f"home = {python.path.parent}\ninclude-system-site-packages = true\n"
    return _FIXED_FILES | {f"{OWN_FOLDER}/pyvenv.cfg": settings.encode()}


def layout_options(
    python: Python, packages: Mapping[str, list[Path]], disk: int, descriptors: Mapping[str, int]
) -> list[str]:
    """bubblewrap's options for a writable root. `descriptors` has one for each of `own_files`."""
    options = ["--uid", str(USER_ID), "--gid", str(USER_ID), "--size", str(disk), "--tmpfs", "/"]
    for folder in READ_ONLY_FOLDERS:
        options += ["--tmpfs", folder]
    options += [*mount_options(packages, TOOL_FOLDERS), *device_options()]
    # `ps` needs /proc, and so do /dev/stderr and process substitution.
    options += ["--proc", "/proc", "--size", str(SHARED_MEMORY), "--tmpfs", "/dev/shm"]
    for name, target in DESCRIPTOR_LINKS.items():
        options += ["--symlink", f"/proc/self/fd{target}", f"/dev/{name}"]
    for name in ("python", "python3"):
        options += ["--symlink", str(python.path), f"{OWN_FOLDER}/bin/{name}"]
    options += ["--symlink", PACKAGE_FOLDER, f"{OWN_FOLDER}/lib/{python.path.name}/site-packages"]
    for path, descriptor in descriptors.items():
        options += ["--file", str(descriptor), path]
    for folder in READ_ONLY_FOLDERS:
        options += ["--remount-ro", folder]
    return [*options, "--dir", "/tmp", "--dir", HOME, "--dir", FOLDER, "--chdir", FOLDER]


def pack(folder: Path, disk: int) -> bytes:
    """The folder as a tar archive. A link stays a link, so it brings in no file of the host."""
    if not folder.is_dir():
        raise UsageError(f"a workspace is a copy of a folder, and {folder} is not one.")
    archive = io.BytesIO()

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if archive.tell() + member.size > disk:
            raise UsageError(
                f"{folder} does not fit the workspace's disk of {disk:,} bytes. Give a smaller "
                "folder, or a larger `disk`."
            )
        member.mode |= stat.S_IRWXU if member.isdir() else stat.S_IRUSR | stat.S_IWUSR
        return None if member.ischr() or member.isblk() else member

    try:
        with tarfile.open(fileobj=archive, mode="w") as files:
            files.add(folder.resolve(), arcname=".", filter=admit)
    except OSError as error:
        raise UsageError(f"{folder} cannot be copied into a workspace: {error}") from error
    return archive.getvalue()
