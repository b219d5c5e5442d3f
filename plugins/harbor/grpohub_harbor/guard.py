"""Undoing what the policy may have left in a container to reach the tests or their verdict."""

import shlex
from pathlib import Path

from harbor.environments.base import BaseEnvironment

from grpohub_harbor.transfer import TRANSFER_SECONDS, CommandError, unused_path

MARK_PROCESSES = "ulimit -x 1000000"
"""Linux does not enforce this limit on file locks, but a command's descendants all inherit it."""

_KILL_MARKED = r"""
own=$(grep 'file locks' /proc/self/limits) || exit
for attempt in {1..100}; do
    before=(/proc/[0-9]*)
    killed=
    for limits in $(grep -LxF "$own" /proc/[0-9]*/limits); do
        process=${limits%/*}
        grep -q '^State:\s*[^Z[:space:]]' $process/task/*/status || continue
        kill -KILL ${process##*/}
        killed=yes
    done
    after=(/proc/[0-9]*)
    [[ $killed || ${before[*]} != "${after[*]}" ]] || exit 0
done 2> /dev/null
echo 'its processes cannot be stopped' >&2
exit 1
"""

_FUNCTIONS = r"""
set -eo pipefail
shopt -s nullglob
# The tests' own folder, and the files that a shell or pytest would load unasked.
fixed_paths() {
    for path in /tests /logs/agent/trajectory.json \
        /{conftest.py,__init__.py,setup.py,setup.cfg,tox.ini,pyproject.toml,pyvenv.cfg} \
        /{,.}pytest.{ini,toml} /etc/{profile,profile.d,bash.bashrc,ld.so.preload} \
        {/root,/home/*}/.{bashrc,bash_aliases,bash_profile,bash_login,profile}
    do
        if [[ -e $path || -L $path ]]; then printf '%s\0' "$path"; fi
    done
    find / -xdev '(' -name sitecustomize.py -o -name usercustomize.py ')' -prune -print0
}
# A link through /proc/self leads to whatever the tests have open, so here that is /proc.
links_to_tests() (
    cd /proc
    find / -xdev -type l '(' -lname '*tests*' -o -lname '*logs*' -o -lname '*proc*' \
        -o -lname '*fd*' -o -lname '*std*' ')' -print0 |
    while IFS= read -rd '' link; do
        case $(realpath -m -- "$link" < /proc 2>&-)/ in
            / | // | /tests/* | /logs/ | /logs/verifier/* | /proc/*) printf '%s\0' "$link" ;;
        esac
    done
)
"""


class Guard:
    """Keeps the image's version of each file that steers the tests, to put it back before them."""

    def __init__(self, environment: BaseEnvironment, archive: Path) -> None:
        self._environment = environment
        self._archive = archive
        self._folder = "/"

    async def remember(self) -> None:
        self._folder = ((await self._environment.exec("pwd")).stdout or "/").strip()
        path = unused_path()
        listing = "{ fixed_paths; links_to_tests; } | sort -zu"
        await self._require(f"{_FUNCTIONS}{listing} | tar -cPf {path} --null -T -")
        await self._environment.download_file(path, self._archive)
        await self._require(f"rm {path}")

    async def kill_processes(self) -> None:
        """Kill those that descend from a command that began with `MARK_PROCESSES`."""
        await self._require(_KILL_MARKED)

    async def restore(self) -> None:
        """Raises `CommandError` if the policy has left the container unfit for the tests."""
        folder = shlex.quote(self._folder)
        # Links are followed only once /tests and /logs are what they will be for the tests.
        await self._require(
            f"""{_FUNCTIONS}
            fixed_paths | xargs -0 rm -rf --
            for path in /logs /logs/verifier; do [[ -d $path && ! -L $path ]] || rm -f $path; done
            mkdir -p /logs/verifier
            chmod 777 /logs/verifier
            find /logs/verifier -mindepth 1 -delete
            links_to_tests | xargs -0 rm -f --
            mkdir -p -- {folder}
            cd -- {folder}
            """
        )
        path = unused_path()
        await self._environment.upload_file(self._archive, path)
        await self._require(f"tar -xpPf {path} && rm {path}")

    async def _require(self, script: str) -> None:
        result = await self._environment.exec(
            script, cwd="/", timeout_sec=TRANSFER_SECONDS, user="root"
        )
        if result.return_code:
            output = (result.stderr or result.stdout or "").strip()[-500:]
            raise CommandError(output or f"exit code {result.return_code}")
