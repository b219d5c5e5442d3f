"""Whether one model gets a learning signal from an environment."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from grpohub.config.run_config import EnvSpec
from grpohub.errors import RunError
from grpohub.evaluation.models import frozen_policies
from grpohub.rollout.environments import EnvTasks, build_rollout_env, training_order
from grpohub.rollout.worker import RolloutWorker
from grpohub.tools.check.findings import Finding, Learnability
from grpohub.tools.check.scripted import ScriptRunner, solve
from grpohub.training import difficulty
from grpohub.types.model_source import Source

TASKS = 16
MIN_VARIED_SHARE = 0.25
TOO_EASY_PASS_RATE = 0.9

ADVICE = {
    "good": "Enough groups vary to learn from.",
    "too hard": "Few groups vary, and most rollouts fail. Try an easier level, partial credit, "
    "`grpohub sft` first, or a larger model.",
    "too easy": "The model passes already. Try a harder level, or a smaller model.",
}


def measure(spec: EnvSpec, runner: ScriptRunner, source: Source) -> Learnability:
    settings = spec.settings
    env = EnvTasks(spec, training_order(spec))
    rollout_env = build_rollout_env(spec)
    with ExitStack() as stack:
        policies = frozen_policies([spec], source, settings.sampling.temperature, stack)
        worker = RolloutWorker([rollout_env], {"train": policies})
        rollouts = list(difficulty.run_sample(env, worker, settings.difficulty.tasks or TASKS))
    episodes = [episode for _, group in rollouts for episode in group.episodes]
    groups = []
    passes = []
    for task, group in rollouts:
        if rewards := group.rewards:
            ((solved,),) = runner.run([task], solve)
            known = solved.step_rewards and solved.reward is not None
            goal = (solved.reward or 0.0) if known else settings.difficulty.below
            groups.append(rewards)
            passes.append([reward >= goal - 1e-6 for reward in rewards])
    if not groups:
        raise RunError(f"none of the model's episodes could be scored: {episodes[0].error}")
    varied = statistics.fmean(len(set(rewards)) > 1 for rewards in groups)
    pass_at_1 = statistics.fmean(map(statistics.fmean, passes))
    cut_off = statistics.fmean(episode.cut_off for episode in episodes)
    verdict, advice = _verdict_and_advice(varied, pass_at_1, cut_off)
    return Learnability(
        verdict,
        advice,
        _reward_stats([reward for rewards in groups for reward in rewards]),
        varied,
        pass_at_1=pass_at_1,
        pass_at_k=statistics.fmean(map(any, passes)),
        k=len(rollouts[0][1].episodes),
        cut_off=cut_off,
        unscored=sum(episode.reward is None for episode in episodes),
        difficulty=[difficulty.measurement(*pair).model_dump() for pair in rollouts],
    )


def _verdict_and_advice(varied: float, passed: float, cut_off: float) -> tuple[Any, str]:
    verdict = "good"
    if passed >= TOO_EASY_PASS_RATE or varied < MIN_VARIED_SHARE:
        verdict = "too easy" if passed >= 0.5 else "too hard"
    advice = ADVICE[verdict]
    if 0 < varied < 0.5:
        advice += " The setting difficulty.file leaves out the tasks that always or never pass."
    if cut_off > 0.5:
        advice += " Most replies are cut off; if good ones are longer, raise sampling.max_tokens."
    return verdict, advice


def _reward_stats(rewards: Sequence[float]) -> dict[str, float]:
    return {
        "mean": statistics.fmean(rewards),
        "std": statistics.pstdev(rewards),
        "min": min(rewards),
        "median": statistics.median(rewards),
        "max": max(rewards),
    }


def check_learnable(found: Learnability) -> Iterator[Finding]:
    if found.verdict != "good":
        message = f"It is {found.verdict} for this model."
        example = f"{found.varied:.0%} of groups vary, and {found.pass_at_1:.0%} of rollouts pass"
        yield Finding(found.verdict.replace(" ", "-"), message, example, found.advice, "warning")
