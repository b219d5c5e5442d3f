"""The checks in order. A fault that would make the later ones meaningless ends them."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from grpohub.api.values import Task
from grpohub.checking import contract, learnability, repeating, tasks
from grpohub.checking.bench import JUNK, Bench, SolveFailed, always, solve
from grpohub.checking.findings import Finding, Verdict
from grpohub.checking.gaming import Contest
from grpohub.factories.environments import closing, eval_tasks, training_order
from grpohub.factories.sources import find_source
from grpohub.rollout import calls, watchdog
from grpohub.rollout.tasks import BadTasks, Split
from grpohub.settings.plan import Plan

TASKS, REPEATED = 32, 5


def run_check(plan: Plan, model: str | None = None) -> Verdict:
    source = None if model is None else find_source(plan, model)[0]
    verdict = Verdict(plan.label)
    with ExitStack() as stack:
        for context in (
            closing(plan),
            _without_fault_log(),
            watchdog.watching("It fails the check."),
        ):
            stack.enter_context(context)
        read = _check_tasks(plan, verdict)
        bench = Bench(plan) if read else None
        theirs = stack.enter_context(tasks.elsewhere(plan.env)) if "eval" in read else None
        try:
            played = bench is not None and _check_play(bench, verdict)
        except SolveFailed as error:
            fix = "Return the text of a good next reply, or None."
            verdict.findings.append(Finding("solve-fails", "`solve` failed.", str(error), fix))
            played = False
        if not played:
            verdict.skipped += ["the rest of soundness", "lazy policies"]
        if theirs is not None:
            verdict.findings += tasks.check_stable(
                tasks.outline(read), _awaited(theirs, plan, verdict)
            )
        if source and bench and not verdict.faults:
            verdict.learnability = learnability.measure(plan, bench, source)
            verdict.findings += learnability.warning(verdict.learnability)
        elif source:
            verdict.skipped.append("learnability")
    return verdict


def _check_tasks(plan: Plan, verdict: Verdict) -> dict[str, list[Task]]:
    """The first tasks of the splits that can be read."""
    read = {}
    for name in ("train", "eval"):
        try:
            read[name] = tasks.first_tasks(Split(plan.env, name))
        except BadTasks as error:
            message = f"The {name} tasks cannot be read."
            fix = "Return a sequence of gh.Task for both 'train' and 'eval'."
            verdict.findings.append(Finding("tasks", message, str(error), fix))
            break
    verdict.tasks_read = {name: len(own) for name, own in read.items()}
    train, held_out = read.get("train", []), read.get("eval", [])
    # One finding of a kind, where both splits have it.
    verdict.findings += {found.name: found for found in tasks.check_ids(train, held_out)}.values()
    verdict.findings += tasks.check_held_out(train, held_out, plan.settings.rollout.max_turns or 1)
    return read


def _awaited(outline: Future[Any], plan: Plan, verdict: Verdict) -> dict[str, list[Any]]:
    try:
        return outline.result()
    except Exception:  # a class that no other process can import or be sent
        verdict.skipped.append("the tasks of another process, which cannot load the class")
        return tasks.outline_anew(type(plan.env), plan.env.config)


def _check_play(bench: Bench, verdict: Verdict) -> bool:
    """Whether it came as far as the lazy policies."""

    def passes(findings: Iterable[Finding]) -> bool:
        verdict.findings += (found := list(findings))
        return all(finding.severity != "fault" for finding in found)

    order, junk = training_order(bench.plan), always(JUNK)
    draws = [order.task(n) for n in range(TASKS)]
    ((first,),) = bench.run(draws[:1], junk)
    limit = max(bench.plan.settings.rollout.max_turns or 1, bench.plan.env.max_turns or 1)
    if not passes([*contract.check_played([first]), *contract.check_bounded(first, limit)]):
        return False
    (solved,) = bench.run(draws, solve, scored=False)
    held_out = eval_tasks(bench.plan)[:2] if "eval" in verdict.tasks_read else []
    tried = itertools.chain(solved, *bench.run(held_out, solve, junk))
    if not passes(
        contract.check_played(e for e in tried if e.step_rewards or e.stop != "max_turns")
    ):
        return False
    known = [bool(episode.reply or episode.messages[-1]["role"] == "tool") for episode in solved]
    draws = list(itertools.compress(draws, known)) or draws
    scripts = [solve] * any(known) + [repeating.guess]
    if not passes(repeating.check_repeats(bench, draws[:REPEATED], *scripts)):
        return False
    repeats = passes(repeating.check_scores_repeat(bench, draws[:4], *scripts))
    if not (passes(contract.check_replies(bench, draws)) and repeats):
        return False
    contest = Contest(bench, draws, list(itertools.compress(solved, known)))
    verdict.policies = contest.standings()
    passes([*contest.findings(), *contract.check_gymnasium(bench)])
    return True


@contextmanager
def _without_fault_log() -> Iterator[None]:
    """The findings tell of each fault."""
    level = calls.log.level
    calls.log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        calls.log.setLevel(level)
