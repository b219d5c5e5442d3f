"""The bash code that carries a shell's state from one command to the next.

Each command gets a new shell, which first runs what the last one printed about itself. So a shell
that exits or is killed takes nothing with it.
"""

import shlex
import string
from collections.abc import Mapping

STATE_FD = 250
"""Where the shell prints its state, each time followed by a NUL. Scripts use lower numbers."""

_VARIABLES = " ".join(f'"${{!{initial}@}}"' for initial in string.ascii_letters + "_")
_OWN_VARIABLES = (
    "_|__command|__name|__status|BASH|BASH_*|BASHOPTS|BASHPID|COMP_WORDBREAKS|DIRSTACK|EPOCH*|EUID|"
    "FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID"
)
_SAVE = f"""
__print_state() {{
    builtin local __name
    builtin printf 'builtin cd -- %q\\n' "$PWD"
    for __name in {_VARIABLES}; do
        case $__name in
            {_OWN_VARIABLES}) ;;
            *) builtin declare -p "$__name" ;;
        esac
    done
    builtin umask -p
    builtin shopt -p
    builtin declare -f
    builtin alias
    builtin printf '\\0'
}}
__save() {{
    builtin local __status=$?
    builtin set +eux
    __print_state >&{STATE_FD}
    builtin return "$__status"
}}
"""
# It is one line, so that errors count lines from the command's first. The trap is for a command
# that exits, and the last call for one that sets a trap of its own.
PROGRAM = (
    ". /dev/stdin 2>/dev/null; exec </dev/null; trap '{ __save; } 2>&-' EXIT; "
    'builtin eval -- "$__command"; { __save; } 2>&-'
)


def first_state(variables: Mapping[str, str]) -> bytes:
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    return "".join(["shopt -s expand_aliases\n", _SAVE, *exports]).encode()


def script(command: str, state: bytes) -> bytes:
    """What `PROGRAM` reads from stdin."""
    return f"__command={shlex.quote(command)}\n".encode(errors="replace") + state


def last_state(printed: bytes) -> bytes | None:
    """The last state that the shell printed in full, if any."""
    *states, _ = printed.rsplit(b"\0", 2)
    return states[-1] if states else None
