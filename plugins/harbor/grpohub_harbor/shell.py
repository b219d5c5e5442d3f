"""The policy's shell, on a workspace or on any other environment of Harbor."""

import math
import shlex
import uuid
from typing import NamedTuple

from harbor.environments.base import BaseEnvironment

import grpohub as gh
from grpohub_harbor.guard import MARK_PROCESSES
from grpohub_harbor.workspace import WorkspaceEnvironment

MAX_OUTPUT = 2**23
MAX_COMMAND_BYTES = 100_000
"""A container's command is one argument of a program, which Linux limits to 128 KiB."""
SPARE_SECONDS = 120

_WITH_STATE = """
. "$0" 2> /dev/null
trap '{ export -p; printf "cd -- %q\\n" "$PWD"; } > "$0" 2> /dev/null' EXIT
eval "shift; $1"
"""
# The output goes to a file, since a background process would hold a pipe open.
_UNDER_LIMITS = f"""
{MARK_PROCESSES}
output=$(mktemp) || exit
timeout -s KILL "$1" bash -c "$2" "$3" "$4" < /dev/null > "$output" 2>&1 &
while kill -0 $!; do
    (($(stat -c %s "$output") <= {MAX_OUTPUT})) || kill -KILL -- -$!
    sleep 0.05
done 2> /dev/null
wait $! 2> /dev/null
code=$?
head -c {MAX_OUTPUT} "$output"
rm -f "$output"
exit $code
"""


class Outcome(NamedTuple):
    output: str
    exit_code: int


class WorkspaceShell:
    def __init__(self, environment: WorkspaceEnvironment) -> None:
        self._environment = environment

    async def run(self, command: str, timeout: float) -> Outcome:
        result = await self._environment.run_in_shell(command, timeout)
        return Outcome(result.stdout + result.stderr, result.exit_code)


class ExecShell:
    """Harbor's `exec` starts each command afresh, so a file keeps the folder and the variables."""

    def __init__(self, environment: BaseEnvironment) -> None:
        self._environment = environment
        self._state = f"/tmp/.shell-{uuid.uuid4().hex}"
        self._has_run = False

    async def run(self, command: str, timeout: float) -> Outcome:
        command = command.encode(errors="replace").decode()
        arguments = shlex.join([str(timeout), _WITH_STATE, self._state, command])
        script = f"set -- {arguments}{_UNDER_LIMITS}"
        if "\0" in script or len(script.encode()) > MAX_COMMAND_BYTES:
            raise gh.ToolError(f"a command has under {MAX_COMMAND_BYTES:,} bytes, and no NUL")
        limit = math.ceil(timeout) + SPARE_SECONDS
        # The policy may have removed the folder in which `exec` starts by default.
        folder = "/" if self._has_run else None
        self._has_run = True
        result = await self._environment.exec(script, cwd=folder, timeout_sec=limit)
        return Outcome((result.stdout or "") + (result.stderr or ""), result.return_code)


async def open_shell(environment: BaseEnvironment) -> WorkspaceShell | ExecShell:
    if isinstance(environment, WorkspaceEnvironment):
        await environment.open_shell()
        return WorkspaceShell(environment)
    shell = ExecShell(environment)
    # This saves the first state.
    outcome = await shell.run("true", SPARE_SECONDS)
    if outcome.exit_code:
        raise gh.UsageError(f"the task's image cannot run the shell tool: {outcome.output[-300:]}")
    return shell
