"""`grpohub report`: one HTML file with the curves, settings and episodes of some runs."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import plotly.offline

from grpohub.errors import UsageError
from grpohub.runs import disk
from grpohub.secrets.redaction import redact_message
from grpohub.tools.report import behaviours, curves
from grpohub.tools.report.episodes import RunEpisodes, choose_episodes
from grpohub.tools.report.loading import Family, Run, load_families
from grpohub.tools.report.summary import summarise
from grpohub.tools.report.transcripts import Transcripts, embedded

OPENING = "<!doctype html>\n<!-- grpohub report -->"
# A page of one file cannot import modules, so these are joined into one script, in this order.
SCRIPTS = (
    "elements.js",
    "overlaps.js",
    "charts.js",
    "search.js",
    "filters.js",
    "episodes.js",
    "links.js",
    "dialog.js",
    "groups.js",
    "held_out.js",
    "pictures.js",
    "main.js",
)
STYLES = ("page.css", "episodes.css", "held_out.css", "behaviours.css", "narrow.css")


@dataclass(frozen=True)
class Preface:
    """What a study found."""

    question: str
    table: Sequence[Sequence[str]]
    """Its first row has the headings, and its second column the arms."""
    notes: Sequence[str]
    verdict: str | None


def write_report(paths: Sequence[Path], out: Path, preface: Preface | None = None) -> None:
    """Write the report. With a study's preface, the runs of each folder are one of its arms."""
    families = load_families(paths, by_folder=preface is not None)
    if preface is not None:
        # The notes quote the errors that stopped runs.
        preface = replace(preface, notes=[redact_message(note) for note in preface.notes])
    out = out.expanduser()
    try:
        if out.exists() and not _may_overwrite(out):
            raise UsageError(f"{out} exists and is not a report; choose another --out.")
        page = _page(families, preface)
        out.parent.mkdir(parents=True, exist_ok=True)
        disk.write_whole(out, page.encode(errors="replace"), durable=False)
    except OSError as error:
        raise UsageError(f"cannot write the report to {out}: {error.strerror}.") from error


def _may_overwrite(path: Path) -> bool:
    """Whether the file is a report, or is empty."""
    with path.open("rb") as file:
        return OPENING.encode().startswith(file.read(len(OPENING)))


def _page(families: Sequence[Family], preface: Preface | None) -> str:
    runs = [run for family in families for run in family.runs]
    family_numbers = {run: n for n, family in enumerate(families) for run in family.runs}
    sections, curves_left_out = curves.sections(families)
    transcripts = Transcripts()
    examined, runs_left_out = behaviours.examine(runs)
    chosen = choose_episodes(runs, transcripts, {each.run: each.linked_groups for each in examined})
    groups_here = {
        run: {(episode["step"], episode["group"]) for episode in episodes.training.episodes}
        for run, episodes in zip(runs, chosen, strict=True)
    }
    data = {
        "runs": [
            {"family": family_numbers[run], **_run_data(run, episodes)}
            for run, episodes in zip(runs, chosen, strict=True)
        ],
        "families": [family.name for family in families],
        "sections": sections,
        "strings": list(transcripts.strings),
    }
    episodes_left_out = [
        f"{run.name}: {selection.left_out} The run's folder has them all."
        for run, episodes in zip(runs, chosen, strict=True)
        for selection in (episodes.training, episodes.held_out)
        if selection.left_out
    ]
    # Plotly is most of a small page's size, and of the time that it takes to open.
    scripts = [plotly.offline.get_plotlyjs()] if sections else []
    scripts.append("\n".join(map(_resource, SCRIPTS)))
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows = [(key, [_setting(family, key) for family in families]) for key in keys]
    template = jinja2.Template(
        _resource("page.html"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return OPENING + template.render(
        title=", ".join(family.name for family in families),
        preface=preface,
        families=families,
        summaries=[(family_numbers[run], summarise(run)) for run in runs],
        different=[(key, values) for key, values in rows if len(set(values)) > 1],
        same=[(key, values[0]) for key, values in rows if len(set(values)) == 1],
        examined=[(family_numbers[each.run], each, groups_here[each.run]) for each in examined],
        left_out=[*curves_left_out, *runs_left_out, *episodes_left_out, *transcripts.left_out()],
        style="\n".join(map(_resource, STYLES)),
        data=embedded(data),
        scripts=scripts,
        allowed=" ".join(map(_script_hash, scripts)),
    )


def _run_data(run: Run, episodes: RunEpisodes) -> dict[str, Any]:
    return {
        "name": run.name,
        "was_evaluated": any("eval/reward" in row for row in run.rows),
        "score_changes": [
            {"step": resume.step, "scored_from": resume.scored_from}
            for resume in run.resumes
            if resume.alters_score
        ],
        "training": vars(episodes.training),
        "held_out": vars(episodes.held_out),
    }


def _setting(family: Family, key: str) -> str:
    values = (str(run.settings.get(key, "not set"))[:500] for run in family.runs)
    return ", ".join(dict.fromkeys(values))


def _script_hash(script: str) -> str:
    """The entry of the page's Content-Security-Policy that lets this script run."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath("web", name).read_text(encoding="utf-8")
