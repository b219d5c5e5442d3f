"""`grpohub list`."""

from dataclasses import asdict
from typing import Any

from grpohub.app.escapes import escape_controls
from grpohub.cli import terminal
from grpohub.errors import UsageError
from grpohub.registry.hookspecs import NOUNS
from grpohub.registry.registry import Entry, registry

Catalogue = dict[str, list[dict[str, Any]]]


def catalogue(check: bool) -> Catalogue:
    """Every registered name by kind, and under "failures" the hook modules that are broken."""
    entries = sorted(registry().entries, key=lambda entry: (entry.name, entry.distribution))
    found = {kind: [_row(e, check) for e in entries if e.kind == kind] for kind in NOUNS}
    return found | {"failures": [asdict(failure) for failure in registry().failures]}


def _row(entry: Entry, check: bool) -> dict[str, Any]:
    full_name = f"{entry.distribution}/{entry.name}"
    shadowed_by = registry().shadowing(entry)
    error = None
    if not shadowed_by and len(registry().claims(entry.kind, entry.name)) > 1:
        error = f"another package offers this name too; say {full_name!r}"
    if check:
        try:
            _load(entry, full_name)
        except UsageError as failure:
            error = str(failure)
    target = entry.target
    if not isinstance(target, str):
        target = f"{getattr(target, '__module__', '')}:{getattr(target, '__name__', target)}"
    return {
        "name": entry.name,
        "distribution": entry.distribution,
        "target": target,
        "error": error,
        "shadowed_by": shadowed_by,
    }


def _load(entry: Entry, full_name: str) -> None:
    from grpohub.registry.scope import Scope

    if entry.name.endswith(":"):  # A prefix such as `gym:` names no part by itself.
        entry.load()
    elif entry.kind == "envs":
        Scope().env(full_name)
    else:
        Scope().find(entry.kind, full_name)


def _remark(row: dict[str, Any]) -> str:
    if row["error"] or not row["shadowed_by"]:
        return row["error"] or ""
    return f"shadowed by {', '.join(row['shadowed_by'])}; say '{row['distribution']}/{row['name']}'"


def has_faults(found: Catalogue) -> bool:
    return any(row["error"] for rows in found.values() for row in rows)


def show(found: Catalogue) -> None:
    for kind in NOUNS:
        if not (rows := found[kind]):
            continue
        terminal.say("Environments" if kind == "envs" else kind.title(), "bold")
        # Columns are aligned by hand because a rich table takes a millisecond per row.
        width = max(len(row["name"]) for row in rows)
        lines = (f"  {row['name']:{width}}  {row['distribution']}  {_remark(row)}" for row in rows)
        print(escape_controls("\n".join(map(str.rstrip, lines))), end="\n\n")
    failures = ((row["distribution"], row["plugin"], row["error"]) for row in found["failures"])
    terminal.section("Plugins that failed to load", failures)
    terminal.say("For details: grpohub info NAME")
