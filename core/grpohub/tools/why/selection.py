"""Choosing the behaviours that matter most, so that near-duplicates count as one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from grpohub.tools.why.behaviours import Behaviour
from grpohub.tools.why.moves import Course, Move, course_of, largest_moves
from grpohub.tools.why.payments import CentredReward, Payment
from grpohub.tools.why.table import Flags, Floats, Table

FALSE_ALARMS = 0.01
"""The chance that a run in which nothing changed gets a finding, or a random reward the blame."""
MIN_CHANGE = 0.02
PAID_TESTS = 12
"""The move of a behaviour that is clearly paid for allows for only this many rivals."""
OWN_SHARE = 0.25
"""A payment is a behaviour's own if stronger behaviours leave this share of it unexplained."""
SAME_WITHIN_GROUPS = 0.7
SAME_OVER_THE_RUN = 0.6
"""Behaviours count as one from these correlations on. The second holds only for a behaviour that
has no payment of its own, because any two that rise at the same time are correlated."""
_PREFERENCE = {"ending": 1.5, "tool": 1.5, "phrase": 1, "length": 0.95, "style": 0.9, "metric": 0.9}
"""Of two ways to say the same thing, the plainer one names it."""


@dataclass(eq=False)
class Candidate:
    """A behaviour that moved. Its p-values allow for the other behaviours that were tried."""

    table: Table
    behaviour: Behaviour
    shown: Flags
    move: Move
    payments: list[Payment]
    duplicates: list["Candidate"] = field(default_factory=list)
    """The weaker behaviours that moved in the same direction, and say the same."""

    @cached_property
    def course(self) -> Course:
        return course_of(self.table, self.table.per_group(self.shown), self.move)

    @property
    def stages(self) -> list["Candidate"]:
        """Itself, and the other thresholds that a quantity passed on its way."""
        if self.behaviour.kind == "phrase":
            return [self]
        related = (each for each in self.duplicates if each.behaviour.is_related(self.behaviour))
        return [self, *related]

    @cached_property
    def paid_by(self) -> list[Payment]:
        """The rewards that favoured the move, the largest first."""
        return [p for p in self._clear_payments(self.move.sign) if p.reward.is_trained]

    @property
    def opposed_by(self) -> list[Payment]:
        return self._clear_payments(-self.move.sign)

    @property
    def strength(self) -> float:
        """The size of the move, and far more if a reward follows the behaviour closely."""
        fit = max((payment.correlation**2 for payment in self.paid_by), default=0.0)
        # What a run unlearns is mostly the other side of something that it learns.
        direction = 1.0 if self.move.sign > 0 else 0.5
        return abs(self.move.change) * (0.1 + fit) * direction * _PREFERENCE[self.behaviour.kind]

    def shares_payer(self, other: "Candidate") -> bool:
        return any(own.reward == its.reward for own in self.paid_by for its in other.paid_by)

    def _clear_payments(self, sign: int) -> list[Payment]:
        clear = (payment for payment in self.payments if _is_clear(payment, sign))
        return sorted(clear, key=lambda payment: -abs(payment.advantage))


class Selector:
    def __init__(self, table: Table, tests: int) -> None:
        """`tests` is the number of behaviours that were looked at, which chance must allow for."""
        self._table = table
        self._tests = tests
        self._rewards = self._centred_rewards()

    def candidate(self, behaviour: Behaviour, shown: Flags, move: Move) -> Candidate:
        payments = (self._payment(reward, shown, move) for reward in self._rewards)
        candidate = Candidate(self._table, behaviour, shown, move, list(filter(None, payments)))
        # Few behaviours are clearly paid for, and their payments have allowed for all the others.
        # A payment also says which way its behaviour should move, so that test is one-sided.
        tests = min(self._tests, PAID_TESTS) / 2 if candidate.paid_by else self._tests
        candidate.move = replace(move, p_value=min(move.p_value * tests, 1.0))
        return candidate

    def moved(self, behaviour: Behaviour, shown: Flags) -> list[Candidate]:
        """The behaviour's rise and its fall, if they are too large for chance."""
        if shown.all() or not shown.any():
            return []
        candidates = (
            self.candidate(behaviour, shown, move)
            for move in largest_moves(self._table, self._table.per_group(shown))
            if move.p_value < FALSE_ALARMS
            and abs(move.change) >= MIN_CHANGE
            and (move.sign > 0 or behaviour.can_fall)
        )
        return [candidate for candidate in candidates if candidate.move.p_value < FALSE_ALARMS]

    def distinct(self, candidates: Iterable[Candidate], limit: int) -> list[Candidate]:
        """The strongest candidates. Each takes in the weaker ones that say the same."""
        # A metric often restates a reward, and must not hide what the policy did to get it.
        in_order = sorted(candidates, key=lambda c: (c.behaviour.kind == "metric", -c.strength))
        unexplained = self._centred_rewards()
        chosen: dict[Candidate, tuple[Floats, Floats]] = {}
        for candidate in in_order:
            is_metric = candidate.behaviour.kind == "metric"
            if sum((c.behaviour.kind == "metric") == is_metric for c in chosen) >= limit:
                continue
            patterns = self._patterns(candidate)
            if original := self._original(candidate, patterns, chosen, unexplained):
                if candidate.move.sign == original.move.sign:
                    original.duplicates += [candidate, *candidate.duplicates]
                continue
            chosen[candidate] = patterns
            for reward in unexplained:
                if any(payment.reward == reward.key for payment in candidate.paid_by):
                    if candidate.behaviour.is_length:
                        reward.take_out(self._table.lengths)
                    reward.take_out(candidate.shown)
        return sorted(chosen, key=lambda candidate: -candidate.strength)[:limit]

    def _original(
        self,
        candidate: Candidate,
        patterns: tuple[Floats, Floats],
        chosen: dict[Candidate, tuple[Floats, Floats]],
        unexplained: Sequence[CentredReward],
    ) -> Candidate | None:
        """The chosen behaviour that this one is a near-duplicate of, or only comes along with."""
        others = [other for other in chosen if _overlap(other.move, candidate.move)]
        if not others:
            return None
        within = {other: chosen[other][0] @ patterns[0] for other in others}
        for other in others:
            if within[other] >= SAME_WITHIN_GROUPS or _is_one_trend(other, candidate):
                return other
        if self._has_own_payment(candidate, unexplained):
            return None
        closest = max(others, key=within.__getitem__)
        if (candidate.paid_by and within[closest] > 0) or _follows_length(candidate):
            return closest
        # A phrase makes replies longer, and brings the longer phrases that hold it.
        for other in others:
            if within[other] > 0 and _share_of_move(other, candidate) >= 0.5:
                return other
        overall = {other: chosen[other][1] @ patterns[1] for other in others}
        closest = max(others, key=overall.__getitem__)
        return closest if overall[closest] >= SAME_OVER_THE_RUN else None

    def _has_own_payment(self, candidate: Candidate, unexplained: Sequence[CentredReward]) -> bool:
        """Whether a good part of a payment is left, once the chosen behaviours have had theirs."""
        rewards = {reward.key: reward for reward in unexplained}
        for whole in candidate.paid_by:
            rest = self._payment(rewards[whole.reward], candidate.shown, candidate.move)
            if (
                rest
                and rest.p_value < FALSE_ALARMS
                and rest.advantage / whole.advantage > OWN_SHARE
            ):
                return True
        return False

    def _patterns(self, candidate: Candidate) -> tuple[Floats, Floats]:
        """Unit vectors, whose products are correlations within groups and over the run."""
        shown = candidate.shown
        within = candidate.move.sign * self._table.centred(shown)
        overall = candidate.move.sign * (shown - shown.mean())
        return within / (np.linalg.norm(within) or 1), overall / np.linalg.norm(overall)

    def _payment(self, reward: CentredReward, shown: Flags, move: Move) -> Payment | None:
        """Over all the move's steps, unless only those around its cut show that it was paid for.

        A reward may favour a behaviour over the first clumsy replies, and not over later ones.
        """
        reach = max((move.end - move.start) // 8, 3)
        around = range(max(move.cut - reach, move.start), min(move.cut + reach, move.end))
        # The behaviours that rose are those that chance favoured, so all that were tried count.
        tests = 2 * self._tests * len(self._rewards)
        payments = []
        for times in (range(move.start, move.end), around):
            if (payment := reward.payment(shown, times)) is None:
                break
            payments.append(replace(payment, p_value=min(payment.p_value * tests, 1.0)))
            if _is_clear(payments[-1], move.sign):
                return payments[-1]
        return payments[0] if payments else None

    def _centred_rewards(self) -> list[CentredReward]:
        rewards = self._table.rewards.items()
        return [CentredReward(self._table, key, values) for key, values in rewards]


def _is_clear(payment: Payment, sign: int) -> bool:
    return payment.p_value < FALSE_ALARMS and sign * payment.advantage > 0


def _overlap(first: Move, second: Move) -> bool:
    """Whether both behaviours are at their new levels at some time."""
    return max(first.cut, second.cut) < min(first.end, second.end)


def _is_one_trend(first: Candidate, second: Candidate) -> bool:
    """Whether they are related, and moved for the same reward or at the same time."""
    if first.move.sign != second.move.sign or not first.behaviour.is_related(second.behaviour):
        return False
    if first.shares_payer(second):
        return True
    if second.paid_by:
        return False
    is_near = abs(first.move.cut - second.move.cut) <= len(first.table.steps) / 6
    return is_near or any(second.course.adjoins(stage.course) for stage in first.stages)


def _follows_length(candidate: Candidate) -> bool:
    """Whether a phrase moved much as it would if it were written as often for each character."""
    if candidate.behaviour.kind != "phrase":
        return False
    table, move = candidate.table, candidate.move
    absent = 1 - table.mean(candidate.shown, move.start, move.end)
    length = table.mean(table.lengths, move.start, move.end) or 1
    sides = ((move.start, move.cut), (move.cut, move.end))
    before, after = (1 - absent ** (table.mean(table.lengths, *side) / length) for side in sides)
    return bool((after - before) / move.change >= 0.5)


def _share_of_move(cause: Candidate, effect: Candidate) -> float:
    """How much of one behaviour's move another's predicts, from how they go together in groups."""
    table = cause.table
    centred = table.centred(cause.shown)
    slope = centred @ effect.shown / (centred @ centred or 1)
    move = effect.move
    before = table.mean(cause.shown, move.start, move.cut)
    after = table.mean(cause.shown, move.cut, move.end)
    return float(slope * (after - before) / move.change)
