"""What `grpohub why` prints."""

import shlex
from pathlib import Path
from typing import Any

from grpohub.cli import terminal
from grpohub.runs import checkpoints
from grpohub.runs.best import Fall
from grpohub.runs.names import advise_best
from grpohub.tools.why import sentences
from grpohub.tools.why.behaviours import quoted
from grpohub.tools.why.evidence import Excerpt, Pair
from grpohub.tools.why.findings import Explanation, Finding
from grpohub.tools.why.payments import Payment


def show(run: Path, explanation: Explanation) -> None:
    if (fall := explanation.fall) is not None:
        advice = f" {advise_best(run, fall)}" if isinstance(fall, Fall) else ""
        terminal.say(f"The run's {fall.describe()}.{advice}", "yellow")
    terminal.say(sentences.overview(explanation))
    findings = explanation.findings
    for number, finding in enumerate(findings, 1):
        terminal.say()
        terminal.say(f"{number}. {sentences.title(explanation, finding)}", "bold")
        for line in sentences.details(finding):
            terminal.say(f"   {line}")
        # Later findings get fewer examples, so that all of them fit a screen.
        count = 3 if len(findings) == 1 else {1: 2, 2: 1, 3: 1}.get(number, 0)
        for pair in finding.examples[:count]:
            _show_pair(pair)
    _show_way_back(run, findings)


def _show_pair(pair: Pair) -> None:
    terminal.say(f"   Step {pair.step}, task {quoted(pair.task_id[:60])}:", "dim")
    for label, excerpt in (("with", pair.shown), ("without", pair.not_shown)):
        reward = "none" if excerpt.reward is None else f"{excerpt.reward:.2f}"
        terminal.say(f"     {label:<7} {reward:>5}  {quoted(excerpt.text)}")


def _show_way_back(run: Path, findings: list[Finding]) -> None:
    if not findings or (began := findings[0].first_step) is None:
        return
    saved = map(checkpoints.step_of, checkpoints.every(run))
    step = max((step for step in saved if step < began), default=0)
    terminal.say()
    terminal.say(
        f"If the first is unwanted, fix its cause and go back to before it: grpohub train --resume "
        f"--out {shlex.quote(str(run))} --from-step {step}"
    )


def as_json(explanation: Explanation) -> dict[str, Any]:
    return {
        "behaviours": list(map(_finding_as_json, explanation.findings)),
        "episodes": explanation.episodes,
    }


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    return {
        "name": finding.name,
        "env": finding.player.env,
        "role": finding.player.role or None,
        "first_step": finding.first_step,
        "rate_before": finding.before.rate,
        "rate_after": finding.after.rate,
        "steps_before": [finding.before.first_step, finding.before.last_step],
        "steps_after": [finding.after.first_step, finding.after.last_step],
        "p_value": finding.p_value,
        "paid_by": list(map(_payment_as_json, finding.paid_by)),
        "opposed_by": list(map(_payment_as_json, finding.opposed_by)),
        "comes_with": finding.duplicates,
        "examples": [
            {
                "step": pair.step,
                "group": pair.group,
                "task_id": pair.task_id,
                "with": _excerpt_as_json(pair.shown),
                "without": _excerpt_as_json(pair.not_shown),
            }
            for pair in finding.examples
        ],
    }


def _payment_as_json(payment: Payment) -> dict[str, Any]:
    return {
        "reward": payment.reward.label,
        "advantage": payment.advantage,
        "stderr": payment.stderr if payment.groups > 1 else None,
        "groups": payment.groups,
        "steps": list(payment.steps),
        "p_value": payment.p_value,
    }


def _excerpt_as_json(excerpt: Excerpt) -> dict[str, Any]:
    return {"episode": excerpt.episode, "reward": excerpt.reward, "text": excerpt.text}
