"""From a run folder to its findings: choose behaviours on a sample, then measure every episode."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grpohub.errors import UsageError
from grpohub.runs.best import Fall, find_fall
from grpohub.runs.reading import read_about
from grpohub.runs.training_fall import TrainingFall, TrainingRewards
from grpohub.tools.why.behaviours import Behaviour, matching
from grpohub.tools.why.discovery import Shortlist, discover
from grpohub.tools.why.evidence import Pair, pairs_of
from grpohub.tools.why.moves import Course, Level, Move, course_of
from grpohub.tools.why.payments import Payment
from grpohub.tools.why.rollouts import Player, RunRollouts
from grpohub.tools.why.selection import Candidate, Selector
from grpohub.tools.why.table import Flags, Table, TableBuilder

MAX_FINDINGS = 5
MAX_DUPLICATES = 3


@dataclass(frozen=True)
class Finding:
    name: str
    player: Player
    first_step: int | None
    """None if the rate did not clearly move, which only a behaviour that was asked for can have."""
    before: Level
    after: Level
    p_value: float
    paid_by: list[Payment]
    opposed_by: list[Payment]
    payments: list[Payment]
    """Those of all rewards, even if chance explains them. The one most in its favour is first."""
    duplicates: list[str]
    examples: list[Pair]


@dataclass(frozen=True)
class Explanation:
    findings: list[Finding]
    steps: list[int]
    episodes: int
    players: int
    fall: Fall | TrainingFall | None
    """How the run has fallen from its best, if it has."""


def explain(path: Path, pattern: str | None = None) -> Explanation:
    """With a pattern, the only behaviour is that of writing a match, whether it moved or not."""
    if read_about(path).command == "sft":
        raise UsageError(f"{path} is a run of sft, which has no training episodes to examine.")
    asked = None if pattern is None else Shortlist({matching(pattern): {}}, tests=1)
    run = RunRollouts(path)
    shortlists = {} if asked else discover(run)
    measured, episodes = _measure(run, shortlists, asked or Shortlist({}, tests=1))
    candidates: list[tuple[Player, Candidate]] = []
    for player, (table, flags) in measured.items():
        if asked:
            found = [_whether_moved_or_not(table, *pair) for pair in flags.items()]
        else:
            found = _distinct(table, flags, shortlists[player]) if flags else []
        candidates += [(player, candidate) for candidate in found]
    fall = find_fall(path) or TrainingRewards.of_run(path).fall()
    candidates.sort(key=lambda pair: _rank(pair[1], fall))
    shown = candidates if asked else candidates[:MAX_FINDINGS]
    findings = [_finding(run, player, candidate) for player, candidate in shown]
    return Explanation(findings, run.steps, episodes, len(measured), fall)


def _rank(candidate: Candidate, fall: Fall | TrainingFall | None) -> tuple[bool, bool, float]:
    """A hole may be used in few episodes, and must not get lost among large drifts."""
    return not _follows_best(candidate, fall), not candidate.paid_by, -candidate.strength


def _follows_best(candidate: Candidate, fall: Fall | TrainingFall | None) -> bool:
    """Whether a behaviour moved as the run fell, which is then what its user wants to know."""
    if fall is None:
        return False
    best_step = fall.best.step if isinstance(fall, Fall) else fall.peak_step
    return bool(candidate.table.steps[candidate.move.cut] >= best_step)


def _measure(
    run: RunRollouts, shortlists: Mapping[Player, Shortlist], default: Shortlist
) -> tuple[dict[Player, tuple[Table, dict[Behaviour, Flags]]], int]:
    """For each player, which episodes show each behaviour; and the number of all episodes."""
    builders: dict[Player, TableBuilder] = {}
    columns: dict[Player, dict[Behaviour, bytearray]] = {}
    episodes = 0
    for step in run.steps:
        position = -1
        for rollout in run.of_step(step):
            player = rollout.player
            if player not in builders:
                builders[player] = TableBuilder()
                columns[player] = {
                    b: bytearray() for b in shortlists.get(player, default).behaviours
                }
            builders[player].add(rollout)
            for behaviour, column in columns[player].items():
                column.append(behaviour.is_shown(rollout))
            position = rollout.position
        episodes += position + 1
    measured = {}
    for player, builder in builders.items():
        flags = {b: np.frombuffer(column, bool) for b, column in columns[player].items()}
        measured[player] = builder.build(), flags
    return measured, episodes


def _distinct(table: Table, flags: dict[Behaviour, Flags], shortlist: Shortlist) -> list[Candidate]:
    selector = Selector(table, shortlist.tests)

    def moved() -> Iterator[Candidate]:
        for behaviour, shown in flags.items():
            duplicates = shortlist.behaviours[behaviour]
            for candidate in selector.moved(behaviour, shown):
                if candidate.move.sign in duplicates:
                    candidate.duplicates += duplicates[candidate.move.sign]
                    yield candidate

    return selector.distinct(moved(), len(flags))


def _whether_moved_or_not(table: Table, behaviour: Behaviour, shown: Flags) -> Candidate:
    selector = Selector(table, tests=1)
    times = len(table.steps)
    still = Move(0, times // 2, times, change=0.0, p_value=1.0)
    moved = selector.moved(behaviour, shown) or [selector.candidate(behaviour, shown, still)]
    return max(moved, key=lambda candidate: candidate.strength)


def _finding(run: RunRollouts, player: Player, candidate: Candidate) -> Finding:
    move = candidate.move
    course = _whole_course(candidate) if move.change else _halves(candidate)
    return Finding(
        name=candidate.behaviour.name,
        player=player,
        first_step=course.first_step if move.change else None,
        before=course.before,
        after=course.after,
        p_value=move.p_value,
        paid_by=candidate.paid_by,
        opposed_by=candidate.opposed_by,
        payments=sorted(candidate.payments, key=lambda p: -move.sign * p.correlation),
        duplicates=_names_of_duplicates(candidate),
        examples=pairs_of(run, player, candidate),
    )


def _whole_course(candidate: Candidate) -> Course:
    """A quantity that grows passes one threshold after another, and began with the first."""
    move = candidate.move
    stages = (each for each in candidate.stages if each.move.change / move.change >= 0.5)
    earliest = candidate.course
    for stage in sorted(stages, key=lambda stage: -stage.course.first_step):
        course = stage.course
        begins_sooner = course.first_step < earliest.first_step
        ends_sooner = course.after.first_step < earliest.after.first_step
        if (
            begins_sooner
            and ends_sooner
            and (stage.shares_payer(candidate) or course.adjoins(earliest))
        ):
            earliest = course
    table = candidate.table
    return course_of(table, table.per_group(candidate.shown), move, earliest.first_step)


def _halves(candidate: Candidate) -> Course:
    table = candidate.table
    cut = candidate.move.cut
    levels = []
    for first, last in ((0, max(cut - 1, 0)), (cut, len(table.steps) - 1)):
        rate = table.mean(candidate.shown, first, last + 1)
        levels.append(Level(int(table.steps[first]), int(table.steps[last]), rate))
    return Course(levels[0], levels[1].first_step, levels[1])


def _names_of_duplicates(candidate: Candidate) -> list[str]:
    """The strongest of each other kind, since one more phrase or threshold says little."""
    by_kind = {candidate.behaviour.kind: candidate.behaviour.name}
    for other in candidate.duplicates:
        by_kind.setdefault(other.behaviour.kind, other.behaviour.name)
    return list(by_kind.values())[1 : 1 + MAX_DUPLICATES]
