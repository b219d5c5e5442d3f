"""The report's section with what `grpohub why` finds."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpohub.secrets.redaction import redact_data
from grpohub.tools.report.episodes import episode_link
from grpohub.tools.report.loading import Run
from grpohub.tools.why import sentences
from grpohub.tools.why.evidence import Excerpt, Pair
from grpohub.tools.why.findings import Finding, explain

MAX_RUNS = 8
"""Every episode of a run is read, so only this many runs are examined."""


@dataclass(frozen=True)
class LinkedPair:
    pair: Pair
    sides: list[tuple[str, Excerpt, str]]
    """For the episode with the behaviour and the one without: a label, the excerpt and a link."""


@dataclass(frozen=True)
class ShownFinding:
    title: str
    details: list[str]
    examples: list[LinkedPair]


@dataclass(frozen=True)
class RunFindings:
    run: Run
    overview: str
    findings: list[ShownFinding]

    @property
    def linked_groups(self) -> set[tuple[int, int]]:
        pairs = (example.pair for finding in self.findings for example in finding.examples)
        return {(pair.step, pair.group) for pair in pairs}


def examine(runs: Sequence[Run]) -> tuple[list[RunFindings], list[str]]:
    """The findings of each run of GRPO, and a sentence if some runs are left out."""
    trained = [run for run in runs if run.about.command != "sft"]
    examined = []
    for run in trained[:MAX_RUNS]:
        explanation = explain(run.path)
        findings = [
            ShownFinding(
                redact_data(sentences.title(explanation, finding)),
                redact_data(sentences.details(finding)),
                [_linked(run, finding, pair) for pair in finding.examples],
            )
            for finding in explanation.findings
        ]
        if explanation.episodes:
            examined.append(RunFindings(run, sentences.overview(explanation), findings))
    if len(trained) <= MAX_RUNS:
        return examined, []
    return examined, [
        f"Behaviours are those of the first {MAX_RUNS} runs; `grpohub why` reads any."
    ]


def _linked(run: Run, finding: Finding, pair: Pair) -> LinkedPair:
    def link(excerpt: Excerpt) -> str:
        return episode_link(run, pair.step, finding.player.env, pair.group, excerpt.episode)

    sides = (("with", pair.shown), ("without", pair.not_shown))
    return LinkedPair(pair, [(label, excerpt, link(excerpt)) for label, excerpt in sides])
