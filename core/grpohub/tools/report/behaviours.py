"""The report's section with what `grpohub why` finds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from grpohub.secrets.redaction import redact_data
from grpohub.tools.report.episodes import episode_link
from grpohub.tools.report.loading import Run
from grpohub.tools.why import sentences
from grpohub.tools.why.evidence import Excerpt, Pair
from grpohub.tools.why.findings import Finding, explain

log = logging.getLogger(__name__)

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
    def linked_groups(self) -> list[tuple[int, int]]:
        """Each finding's first pair comes before any second."""
        examples = (each for finding in self.findings for each in enumerate(finding.examples))
        pairs = (example.pair for _, example in sorted(examples, key=lambda each: each[0]))
        return [(pair.step, pair.group) for pair in pairs]


def examine(runs: Sequence[Run]) -> tuple[list[RunFindings], list[str]]:
    """The findings of each run of GRPO, and sentences on the runs that are left out."""
    trained = [run for run in runs if run.about.command != "sft"]
    examined = []
    left_out = []
    for run in trained[:MAX_RUNS]:
        try:
            explanation = explain(run.path)
        except Exception as error:
            # This reads files that the rest of the report does not need, and must not cost it.
            log.warning("The report has no behaviours of %s: %s", run.name, error)
            left_out.append(f"{run.name}: its behaviours are missing; `grpohub why` says why.")
            continue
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
    if len(trained) > MAX_RUNS:
        left_out.append(
            f"Behaviours are those of the first {MAX_RUNS} runs; `grpohub why` reads any."
        )
    return examined, left_out


def _linked(run: Run, finding: Finding, pair: Pair) -> LinkedPair:
    def link(excerpt: Excerpt) -> str:
        return episode_link(run, pair.step, finding.player.env, pair.group, excerpt.episode)

    sides = (("with", pair.shown), ("without", pair.not_shown))
    return LinkedPair(pair, [(label, excerpt, link(excerpt)) for label, excerpt in sides])
