"""Writes a plugin package from the templates."""

import importlib.util
import re
from pathlib import Path

import jinja2

from grpohub.errors import UsageError, did_you_mean
from grpohub.registry.hookspecs import NOUNS
from grpohub.registry.registry import registry
from grpohub.runs.disk import check_empty

KINDS = ("single-turn", "multi-turn", "tools", "agent", "reward")
MAX_NAME_LENGTH = 32


def write_package(name: str, kind: str, out: Path) -> list[Path]:
    """Write a plugin package and return its files. Nothing is ever overwritten."""
    if kind not in KINDS:
        raise UsageError(
            f"unknown kind {kind!r}{did_you_mean(kind, KINDS)} Kinds: {', '.join(KINDS)}."
        )
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise UsageError(
            f"a name has up to {MAX_NAME_LENGTH} small letters, digits and hyphens, and starts "
            f"with a letter, as word-count does; {name[:80]!r} is none. To choose the folder, "
            "use --out."
        )
    group = "rewards" if kind == "reward" else "envs"
    module = f"grpohub_{name.replace('-', '_')}"
    if registry().claims(group, name) or importlib.util.find_spec(module):
        raise UsageError(
            f"an installed {NOUNS[group]} or module has the name {name!r}; choose another."
        )
    check_empty(out)
    part = "score" if kind == "reward" else re.sub("[-_]", "", name.title()) + "Env"
    values = {"name": name, "module": module, "part": part, "group": group, "kind": kind}
    templates = {
        out / f"{module}.py": kind,
        out / f"test_{module}.py": "test",
        out / "pyproject.toml": "pyproject",
        out / "README.md": "readme",
    }
    renderer = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), trim_blocks=True, keep_trailing_newline=True
    )
    try:
        out.mkdir(parents=True, exist_ok=True)
        for path, template in templates.items():
            text = renderer.get_template(f"{template}.jinja").render(values)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write to {out}: {error.strerror}.") from error
    return list(templates)
