"""A task's solution as one shell command, so that its files never lie where the policy is."""

import base64
import re
import shlex
from pathlib import PurePosixPath

from harbor.models.task.task import Task

_SHELL_SCRIPT = re.compile(r"(?!#!)|#!.*\b(ba)?sh[ \t]*\n")
_OWN_PATH = re.compile(r"/solution|\$\{?0|BASH_SOURCE")


def solution_command(task: Task) -> str | None:
    if not task.paths.solve_path.is_file():
        return None
    folder = task.paths.solution_dir
    names = [n for n in task.file_filter.select(folder).relative_paths if (folder / n).is_file()]
    # The trainer's variables stay out of the reply, so a template is left to the shell.
    variables = [
        f"{name}={value}"
        if re.fullmatch(r"\$\{\w+(:-[\w./-]*)?\}", value)
        else shlex.quote(f"{name}={value}")
        for name, value in task.config.solution.env.items()
    ]
    prefix = f"env {' '.join(variables)} " if variables else ""
    script = task.paths.solve_path.read_text(encoding="utf-8-sig", errors="replace")
    if len(names) == 1 and _SHELL_SCRIPT.match(script) and not _OWN_PATH.search(script):
        return f"{prefix}bash /dev/fd/3 3{_here_document(script)}"
    commands = []
    for name in sorted(names):
        target = PurePosixPath("/solution", name)
        path = shlex.quote(str(target))
        commands.append(f"mkdir -p {shlex.quote(str(target.parent))}")
        commands.append(_writing(path, (folder / name).read_bytes()))
        commands.append(f"chmod +x {path}")
    return "\n".join([*commands, f"{prefix}/solution/solve.sh"])


def _writing(path: str, data: bytes) -> str:
    text = data.decode(errors="replace")
    if text.encode() == data and text.endswith("\n") and "\0" not in text:
        return f"cat > {path} {_here_document(text)}"
    return f"base64 -d > {path} {_here_document(base64.encodebytes(data).decode())}"


def _here_document(text: str) -> str:
    end = "END"
    while end in text:
        end += "_"
    body = text.removesuffix("\n")
    return f"<<'{end}'\n{body}\n{end}"
