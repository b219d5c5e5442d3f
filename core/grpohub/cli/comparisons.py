"""Showing what `grpohub compare` found."""

from collections.abc import Iterator, Sequence

from grpohub.app.progress import number
from grpohub.cli import terminal
from grpohub.config.run_config import RunConfig
from grpohub.evaluation.comparison import Comparison
from grpohub.evaluation.differences import MIN_CHANGED_TASKS, Difference, TaskPair, WinRate
from grpohub.runs.names import split_name

SHOWN_TASKS = 5
"""How many of the largest gains are shown, and how many of the largest losses."""


def show(config: RunConfig, comparison: Comparison, names: Sequence[str]) -> None:
    """`names` are the models as they were given."""
    for letter, name, scored in zip("AB", names, (comparison.a, comparison.b), strict=True):
        is_of_a_run = name != scored.model and split_name(name)
        terminal.say(
            f"{letter}: {name} ({scored.model})" if is_of_a_run else f"{letter}: {scored.model}"
        )
    terminal.say()
    gains = [pair for pair in comparison.changed if (pair.difference or 0) > 0]
    losses = [pair for pair in reversed(comparison.changed) if (pair.difference or 0) < 0]
    _show_tasks("higher", gains, config.is_mix)
    _show_tasks("lower", losses, config.is_mix)
    samples = config.settings.eval.draws
    sampling = f", {samples} samples per task" if samples > 1 else ""
    for label, difference in comparison.envs.items():
        rows = [*_rows(difference), ("verdict", difference.verdict)]
        terminal.section(f"{label}, on {_tasks(difference.tasks)}{sampling}", rows)
    overall = comparison.overall
    title = "The mix" if config.is_mix else config.label
    terminal.section(f"{title}, on {_tasks(overall.tasks)}{sampling}", _rows(overall))
    for found in comparison.win_rates:
        name = f"{found.env} {found.reward}" if config.is_mix else found.reward
        terminal.section(f"{name}, on {_tasks(found.tasks)}{sampling}", _win_rate_rows(found))
    unscored_a = comparison.a.evaluation.unscored
    unscored_b = comparison.b.evaluation.unscored
    if unscored_a or unscored_b:
        terminal.say(f"Unscored episodes are left out: {unscored_a} of A and {unscored_b} of B.")
    terminal.say(conclusion(overall), "bold")


def _show_tasks(direction: str, pairs: Sequence[TaskPair], with_env: bool) -> None:
    rows = [
        (
            f"{pair.env} {pair.task_id:.80}" if with_env else f"{pair.task_id:.80}",
            f"{number(pair.a)} to {number(pair.b)}",
        )
        for pair in pairs[:SHOWN_TASKS]
    ]
    title = f"B's reward is {direction} on {_tasks(len(pairs))}"
    if len(pairs) > SHOWN_TASKS:
        title += ", most of all on these (--json lists all)"
    terminal.section(title, rows)


def _rows(difference: Difference) -> Iterator[tuple[str, str]]:
    yield "reward of A", number(difference.reward_a)
    yield "reward of B", number(difference.reward_b)
    yield "B minus A", _signed(difference.difference)
    if difference.low is not None:
        yield "95% interval", f"{_signed(difference.low)} to {_signed(difference.high)}"
    if difference.left_out:
        yield "left out", f"{_tasks(difference.left_out)}, for lack of a score of A or B"


def _win_rate_rows(found: WinRate) -> Iterator[tuple[str, str]]:
    yield "win rate of B against A", number(found.rate)
    if found.low is not None:
        yield "95% interval", f"{number(found.low)} to {number(found.high)}"


def conclusion(difference: Difference) -> str:
    """Whether B is better, worse or not shown to differ, and in the last case why."""
    if difference.verdict != "not shown to differ":
        return f"B is {difference.verdict} than A."
    changed = difference.higher + difference.lower
    if difference.low is None or difference.high is None:
        reason = "an interval needs at least 2 scored tasks of each environment"
    elif not changed:
        reason = "their rewards are the same on every task that was compared"
    elif difference.low <= 0 <= difference.high:
        reason = "the interval includes 0"
    else:
        reason = f"only {_tasks(changed)} changed, and fewer than {MIN_CHANGED_TASKS} may be chance"
    return f"B is not shown to differ from A: {reason}."


def _signed(value: float | None) -> str:
    if value is None:
        return "none"
    if not value:
        return "0"
    # A bound just above 0 decides the verdict, so it must not be rounded to 0.
    return format(value, "+.1e" if abs(value) < 0.001 else "+.3f")


def _tasks(count: int) -> str:
    return "1 task" if count == 1 else f"{count:,} tasks"
