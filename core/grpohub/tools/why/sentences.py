"""The findings in words, which the terminal and the report share."""

import math

from grpohub.tools.why.findings import Explanation, Finding
from grpohub.tools.why.moves import Level
from grpohub.tools.why.payments import Payment

SURE = 1e-4


def overview(explanation: Explanation) -> str:
    steps = explanation.steps
    if not explanation.episodes:
        return "The run has no training episodes yet."
    episodes = f"the {explanation.episodes:,} training episodes of {_steps(steps[0], steps[-1])}"
    if not explanation.findings:
        return f"No behaviour changed by more than chance explains in {episodes}."
    if all(finding.first_step is None for finding in explanation.findings):
        return f"This is measured in {episodes}."
    return f"This is what changed in {episodes}."


def title(explanation: Explanation, finding: Finding) -> str:
    """The behaviour, with its environment and role if the run has several."""
    name = finding.name[0].upper() + finding.name[1:]
    if explanation.players == 1:
        return name
    env, role = finding.player
    return f"{name} (in {env}, as {role})" if role else f"{name} (in {env})"


def details(finding: Finding) -> list[str]:
    lines = [_change(finding), *_payments(finding)]
    if finding.duplicates:
        lines.append(f"It comes with: {'; '.join(finding.duplicates)}.")
    return lines


def _change(finding: Finding) -> str:
    before = _level(finding.before)
    after = _level(finding.after)
    if finding.first_step is None:
        return f"Its rate did not clearly change: {before}, and {after}."
    verb = "rise" if finding.after.rate > finding.before.rate else "fall"
    sureness = _sureness(finding.p_value)
    return f"It began to {verb} at step {finding.first_step}, from {before} to {after} {sureness}."


def _payments(finding: Finding) -> list[str]:
    is_fall = finding.first_step is not None and finding.after.rate < finding.before.rate
    what = "giving it up" if is_fall else "it"
    lines = [
        f"The reward {payment.reward.label} paid for {what}: {_amount(payment)} "
        f"{_sureness(payment.p_value)}."
        for payment in finding.paid_by
    ]
    if not lines:
        lines.append(_unpaid(finding, what, -1 if is_fall else 1))
    for payment in finding.opposed_by:
        verb = "counted" if payment.reward.is_trained else "has weight 0, but would have counted"
        lines.append(
            f"The reward {payment.reward.label} {verb} against {what}: {_amount(payment)}."
        )
    return lines


def _unpaid(finding: Finding, what: str, sign: int) -> str:
    unproven = f"No reward is shown to have paid for {what}"
    if not finding.payments:
        return f"{unproven}: no group had scored episodes with and without it."
    trained = (payment for payment in finding.payments if payment.reward.is_trained)
    possible = [p for p in trained if p.advantage and p not in finding.opposed_by]
    if not possible:
        return f"No reward paid for {what}."
    nearest = possible[0]
    if sign * nearest.advantage <= 2 * nearest.stderr:
        return f"{unproven}."
    label = nearest.reward.label
    return f"{unproven}. The nearest, which may be chance, is {label}: {_amount(nearest)}."


def _amount(payment: Payment) -> str:
    digits = max(2, 1 - math.floor(math.log10(abs(payment.advantage) or 1)))
    error = f" ± {payment.stderr:.{digits}f}" if payment.groups > 1 else ""
    groups = "1 group" if payment.groups == 1 else f"{payment.groups:,} groups"
    steps = _steps(*payment.steps)
    return f"{payment.advantage:+.{digits}f}{error} with it, in {groups} of {steps}"


def _sureness(p_value: float) -> str:
    return f"(p < {SURE:g})" if p_value < SURE else f"(p = {p_value:.1g})"


def _level(level: Level) -> str:
    # Rounding must not turn a few episodes into none, or nearly all into all.
    is_extreme = 0 < min(level.rate, 1 - level.rate) < 0.01
    rate = f"{min(max(level.rate, 0.001), 0.999):.1%}" if is_extreme else f"{level.rate:.0%}"
    return f"{rate} in {_steps(level.first_step, level.last_step)}"


def _steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"
