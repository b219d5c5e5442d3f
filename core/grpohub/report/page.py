"""Putting the report together."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import plotly.offline

from grpohub.api.errors import UsageError
from grpohub.report import curves
from grpohub.report.episodes import EpisodeSample, embedded
from grpohub.report.loading import Family, Run, load_families
from grpohub.runs import disk

OPENING = "<!doctype html>\n<!-- grpohub report -->"


@dataclass(frozen=True)
class Preface:
    """What a study found."""

    question: str
    table: Sequence[Sequence[str]]
    """Its first row has the headings, and its second column the arms."""
    notes: Sequence[str]
    verdict: str | None


def write_report(paths: Sequence[Path], out: Path, preface: Preface | None = None) -> None:
    """With a preface, the runs of one folder are an arm."""
    families = load_families(paths, by_folder=preface is not None)
    out = out.expanduser()
    try:
        if out.exists():
            with out.open("rb") as file:
                if not OPENING.encode().startswith(file.read(len(OPENING))):
                    raise UsageError(f"{out} exists and is not a report; choose another --out.")
        page = _page(families, preface)
        out.parent.mkdir(parents=True, exist_ok=True)
        disk.write_whole(out, page.encode(errors="replace"), durable=False)
    except OSError as error:
        raise UsageError(f"cannot write the report to {out}: {error.strerror}.") from error


def _page(families: Sequence[Family], preface: Preface | None) -> str:
    runs = [run for family in families for run in family.runs]
    sections, left_out = curves.sections(families)
    (sample := EpisodeSample()).add(runs)
    data = {
        "runs": [run.name for run in runs],
        "families": [family.name for family in families],
        "sections": sections,
        "episodes": sample.episodes,
        "strings": list(sample.strings),
    }
    scripts = [plotly.offline.get_plotlyjs(), _resource("charts.js") + _resource("episodes.js")]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows = [(key, [_setting(family, key) for family in families]) for key in keys]
    return OPENING + jinja2.Template(_resource("page.html"), autoescape=True).render(
        title=", ".join(family.name for family in families),
        preface=preface,
        families=families,
        summaries=[(n, _summary(run)) for n, family in enumerate(families) for run in family.runs],
        different=[row for row in rows if len(set(row[1])) > 1],
        same=[(key, values[0]) for key, values in rows if len(set(values)) == 1],
        left_out=left_out + sample.left_out,
        style=_resource("page.css"),
        data=embedded(data),
        scripts=scripts,
        allowed=" ".join(f"'sha256-{digest}'" for digest in hashes),
    )


def _setting(family: Family, key: str) -> str:
    values = (str(run.settings.get(key, "not set"))[:500] for run in family.runs)
    return ", ".join(dict.fromkeys(values))


def _summary(run: Run) -> dict[str, Any]:
    def numbers(key: str) -> list[float]:
        return [row[key] for row in run.rows if isinstance(row.get(key), int | float)]

    labels = (key.split(".")[1] for key in run.settings if key.startswith("envs."))
    return {
        "name": run.name,
        "command": run.about.command,
        "envs": ", ".join(dict.fromkeys(labels)) or _tail(run.settings.get("environment", "")),
        "model": _tail(run.settings.get("model", "")),
        "done": max(numbers("step"), default=0),
        "steps": run.settings.get("steps"),
        "scores": numbers("eval/reward"),
        "minutes": sum(numbers("time/step")) / 60,
    }


def _tail(name: Any) -> str:
    path = Path(str(name))
    return "/".join(path.parts[-3:]) if path.is_absolute() else str(name)


def _resource(name: str) -> str:
    return resources.files("grpohub.report").joinpath(name).read_text(encoding="utf-8")
