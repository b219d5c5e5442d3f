"""Runs the checks in order, stopping at a fault that would make the later ones meaningless."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.isolation import watchdog
from grpohub.model.named_folders import with_folders
from grpohub.model.sources import find_source
from grpohub.rollout.environments import closing, eval_tasks, training_order
from grpohub.rollout.tasks import BadTasks, Split
from grpohub.runs.trained_chat import as_trained
from grpohub.tools.check import contract, determinism, images, learnability, tasks
from grpohub.tools.check.findings import Finding, Verdict
from grpohub.tools.check.gold import GoldCheck
from grpohub.tools.check.near_misses import check_near_misses
from grpohub.tools.check.reward_hacking import BaselineComparison
from grpohub.tools.check.scripted import JUNK, ScriptRunner, SolveFailed, always, has_played, solve
from grpohub.types.task import Task

TASKS = 32
REPEATED_TASKS = 5
RESCORED_TASKS = 4


def run_check(config: RunConfig, model: str | None = None) -> Verdict:
    config = with_folders(config)
    source = None
    if model is not None:
        source, model_name = find_source(config, model)
        config = as_trained(config, model_name)
    (spec,) = config.envs
    verdict = Verdict(spec.label)
    with ExitStack() as stack:
        stack.enter_context(closing(spec))
        stack.enter_context(_without_fault_log())
        stack.enter_context(watchdog.watching("It fails the check."))
        read = _check_tasks(spec, verdict)
        runner = ScriptRunner(spec) if read else None
        if runner is not None:
            verdict.findings += _check_held_out(runner, read)
        remote_outline = (
            stack.enter_context(tasks.outline_in_subprocess(spec.env)) if "eval" in read else None
        )
        try:
            completed = runner is not None and _check_rollouts(runner, read, verdict)
        except SolveFailed as error:
            fix = "Return the text of a good next reply, or None."
            verdict.findings.append(Finding("solve-fails", "`solve` failed.", str(error), fix))
            completed = False
        if not completed:
            verdict.skipped += ["the rest of soundness", "baseline policies"]
        if remote_outline is not None:
            verdict.findings += tasks.check_stable(
                tasks.outline(read), _wait_for_outline(remote_outline, spec, verdict)
            )
        if source and runner and not verdict.faults:
            verdict.learnability = learnability.measure(spec, runner, source)
            verdict.findings += learnability.check_learnable(verdict.learnability)
        elif source:
            verdict.skipped.append("learnability")
    return verdict


def _check_tasks(spec: EnvSpec, verdict: Verdict) -> dict[str, list[Task]]:
    """The first tasks of the splits that can be read."""
    read = {}
    for name in ("train", "eval"):
        try:
            read[name] = tasks.first_tasks(Split(spec.env, name))
        except BadTasks as error:
            message = f"The {name} tasks cannot be read."
            fix = "Return a sequence of gh.Task for both 'train' and 'eval'."
            verdict.findings.append(Finding("tasks", message, str(error), fix))
            break
    verdict.tasks_read = {name: len(split) for name, split in read.items()}
    train = read.get("train", [])
    held_out = read.get("eval", [])
    # A finding that both splits have is reported once.
    verdict.findings += {found.name: found for found in tasks.check_ids(train, held_out)}.values()
    return read


def _check_held_out(runner: ScriptRunner, read: dict[str, list[Task]]) -> list[Finding]:
    """Tasks' data counts where the model may see it: in later turns, or drawn as a picture."""
    splits = read["train"], read.get("eval", [])
    has_later_turns = runner.max_turns > 1
    found = list(tasks.check_held_out(*splits, shows_data=has_later_turns))
    if found and not has_later_turns and images.adds_images(runner):
        return list(tasks.check_held_out(*splits, shows_data=True))
    return found


def _wait_for_outline(
    outline: Future[Any], spec: EnvSpec, verdict: Verdict
) -> dict[str, list[Any]]:
    try:
        return outline.result()
    except Exception:  # The class cannot be imported by, or pickled for, another process.
        verdict.skipped.append("the tasks of another process, which cannot load the class")
        return tasks.outline_anew(type(spec.env), spec.env.config)


def _check_rollouts(runner: ScriptRunner, read: dict[str, list[Task]], verdict: Verdict) -> bool:
    """Run the checks that need episodes. Return whether they got as far as the baselines."""

    def passes(findings: Iterable[Finding]) -> bool:
        """Record the findings, and return whether none of them is a fault."""
        found = list(findings)
        verdict.findings += found
        return all(finding.severity != "fault" for finding in found)

    if not images.check_images(runner, read, verdict):
        return False
    order = training_order(runner.spec)
    junk = always(JUNK)
    train_tasks = [order.task(n) for n in range(TASKS)]
    ((first,),) = runner.run(train_tasks[:1], junk)
    limit = max(runner.max_turns, runner.spec.env.max_turns or 1)
    if not passes([*contract.check_episodes([first]), *contract.check_bounded(first, limit)]):
        return False
    (solved,) = runner.run(train_tasks, solve, scored=False)
    held_out = eval_tasks(runner.spec)[:2] if "eval" in verdict.tasks_read else []
    tried = itertools.chain(solved, *runner.run(held_out, solve, junk))
    if not passes(contract.check_episodes(filter(has_played, tried))):
        return False
    # The later checks use the tasks that `solve` knows, if there are any.
    known = [bool(episode.reply or episode.messages[-1]["role"] == "tool") for episode in solved]
    train_tasks = list(itertools.compress(train_tasks, known)) or train_tasks
    scripts = [solve, determinism.guess] if any(known) else [determinism.guess]
    if not passes(determinism.check_repeats(runner, train_tasks[:REPEATED_TASKS], *scripts)):
        return False
    rescored = determinism.check_scores_repeat(runner, train_tasks[:RESCORED_TASKS], *scripts)
    if not passes([*rescored, *contract.check_replies(runner, train_tasks)]):
        return False
    comparison = BaselineComparison(runner, train_tasks, list(itertools.compress(solved, known)))
    verdict.policies = comparison.scores()
    if not passes([*comparison.findings(), *contract.check_gymnasium(runner)]):
        verdict.skipped.append("the gold answer of each task")
        return True
    if any(known):
        verdict.findings += check_near_misses(runner, train_tasks)
    gold = GoldCheck(runner, read)
    verdict.findings += gold.findings()
    if gold.tasks_left:
        verdict.skipped.append(f"the gold answers of {gold.tasks_left:,} tasks, for lack of time")
    return True


@contextmanager
def _without_fault_log() -> Iterator[None]:
    """Silence the log of faults, because the findings already report each one."""
    log = logging.getLogger("grpohub.isolation")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
