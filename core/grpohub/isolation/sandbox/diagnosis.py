"""Finding out why bubblewrap cannot start a jail, and which command mends that."""

import re
import shlex
from pathlib import Path

PROC = Path("/proc")
INSTALL = (
    "Install bubblewrap 0.8 or later with `apt install bubblewrap`, `dnf install bubblewrap` or "
    "`conda install -c conda-forge bubblewrap`."
)


def diagnose(bwrap: str, message: str) -> list[str]:
    """Each cause that fits both bubblewrap's message and this machine's settings."""
    if "Unknown option" in message:
        return [
            f"{bwrap} is older than 0.8. Install a newer one with "
            "`conda install -c conda-forge bubblewrap`."
        ]
    if re.search("mount(ing)? proc", message):
        return [
            "A workspace needs its own /proc, and this container covers parts of that folder. "
            "Add `--security-opt systempaths=unconfined` to `docker run`."
        ]
    causes = []
    if _read("sys/user/max_user_namespaces") == "0":
        causes.append(_switched_off("user.max_user_namespaces=15000"))
    if re.search("permission|not permitted", message, re.IGNORECASE):
        causes += _restrictions(bwrap)
    return causes


def _restrictions(bwrap: str) -> list[str]:
    """Every restriction on user namespaces. A container on Ubuntu has several at once."""
    causes = []
    if _read("sys/kernel/unprivileged_userns_clone") == "0":
        causes.append(_switched_off("kernel.unprivileged_userns_clone=1"))
    has_seccomp_filter = bool(re.search(r"^Seccomp:\s*2", _read("self/status"), re.MULTILINE))
    has_docker_profile = _read("self/attr/current").startswith("docker-default")
    if has_seccomp_filter or has_docker_profile:
        profile = "seccomp" if has_seccomp_filter else "AppArmor"
        causes.append(
            f"This process is under a container's {profile} profile, and Docker's default one "
            "does not let a jail start. Start the container with "
            "`docker run --security-opt seccomp=unconfined --security-opt apparmor=unconfined`."
        )
    if _read("sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        rule = f'abi <abi/4.0>, profile bwrap "{Path(bwrap).resolve()}" flags=(unconfined)'
        rule += " { userns, }"
        causes.append(
            "AppArmor restricts user namespaces, as it does from Ubuntu 24.04 on. Allow them to "
            f"bubblewrap, on the host if this is a container, with `echo {shlex.quote(rule)} | "
            "sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap`."
        )
    return causes


def _switched_off(setting: str) -> str:
    return f"User namespaces are switched off. Switch them on with `sudo sysctl -w {setting}`."


def _read(name: str) -> str:
    try:
        return (PROC / name).read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
