"""`grpohub eval` and `gh.evaluate`: evaluating one model outside of a training run."""

import gc
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpohub.backends.tinker.settings import backend_settings
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.config.schema import Settings
from grpohub.errors import UsageError
from grpohub.evaluation.evaluator import Evaluator, HeldOutTasks
from grpohub.evaluation.metrics import Evaluation
from grpohub.evaluation.models import Model, eval_policies, find_model
from grpohub.evaluation.run_settings import warn_of_other_settings
from grpohub.evaluation.saving import empty_folder, save_evaluation
from grpohub.evaluation.starting_model import find_opponent
from grpohub.evaluation.win_rates import GroupsByEnv, Opponent
from grpohub.isolation import watchdog
from grpohub.model.named_folders import with_folders
from grpohub.rollout.environments import closing, eval_tasks
from grpohub.rollout.tasks import Split
from grpohub.rollout.worker_builder import WorkerBuilder
from grpohub.runs.episode_records import Groups
from grpohub.runs.folder import RunFolder
from grpohub.runs.trained_chat import as_trained
from grpohub.types.episode import Episode

log = logging.getLogger(__name__)


def run_evaluation(
    config: RunConfig, solve: bool = False, url: str | None = None, out: Path | None = None
) -> Evaluation:
    """Evaluate the settings' model, or the endpoint at `url`, or each environment's `solve`.

    With `out`, the episodes and the scores are saved in that folder.
    """
    with closing(*config.envs), ExitStack() as stack:
        if url is not None and (solve or "model" not in config.request.values):
            raise UsageError("with --url, give the endpoint's name for its model as --model.")
        config = with_folders(config)
        tasks = held_out_tasks(config)
        model = None if solve else find_model(config, config.settings.model, url)
        start = find_opponent(config, model)
        folder = None if out is None else stack.enter_context(empty_folder(out))
        if not solve:
            warn_of_equal_samples(config.settings)
        if model is not None and model.source is not None:
            warn_of_other_settings(config, Path(model.name))
        opponent = None
        if start is not None:
            opponent = _run_opponent(start.config, tasks, start.model)
            free_memory()
        return evaluate_model(config, tasks, model, folder, lambda own: opponent)[0]


def held_out_tasks(config: RunConfig) -> HeldOutTasks:
    tasks = {spec.label: eval_tasks(spec) for spec in config.envs}
    for spec in config.envs:
        _log_left_out_tasks(spec, len(tasks[spec.label]))
    return tasks


def evaluate_model(
    config: RunConfig,
    tasks: HeldOutTasks,
    model: Model | None,
    folder: RunFolder | None,
    choose_opponent: Callable[[GroupsByEnv], Opponent | None],
) -> tuple[Evaluation, Groups]:
    """The scores, and each task's episodes. Without a model, the replies are those of `solve`."""
    if model is not None and model.source is not None:
        config = as_trained(config, model.name)
    groups: list[tuple[str, Sequence[Episode]]] = []
    with _evaluator(config, tasks, model) as evaluator:
        evaluation = replace(evaluator, choose_opponent=choose_opponent).evaluate(groups.extend)
    cut_off = sum(episode.cut_off for episode in evaluation.episodes)
    if model is not None and model.url is not None and cut_off:
        log.warning("%d episodes were cut off; see the setting sampling.max_tokens.", cut_off)
    if folder is not None:
        save_evaluation(folder, evaluation, groups, _resolved_toml(config, model))
    return evaluation, groups


@contextmanager
def _evaluator(config: RunConfig, tasks: HeldOutTasks, model: Model | None) -> Iterator[Evaluator]:
    with ExitStack() as stack:
        workers = WorkerBuilder(config, stack)
        policies = eval_policies(config, model, stack)
        # The next model needs this one's memory, so no other thread may hold it afterwards. The
        # agents' server keeps episodes for a moment, so those get only weak references.
        proxies = {label: weakref.proxy(policy) for label, policy in policies.items()}
        with watchdog.watching("The evaluation ends here."):
            yield Evaluator(workers.build({"eval": proxies}), config, tasks)


def _run_opponent(config: RunConfig, tasks: HeldOutTasks, model: Model) -> Opponent:
    log.info("Win rates are against the run's starting model, %s, which runs first.", model.name)
    with _evaluator(config, tasks, model) as evaluator:
        return Opponent(evaluator.run_episodes(), step=0)


def free_memory() -> None:
    """Free the last model, so that the next one may fill the device too."""
    gc.collect()  # Reference cycles keep it alive.
    if torch := sys.modules.get("torch"):
        # A vLLM server is another process, which cannot use what torch keeps in its cache.
        torch.cuda.empty_cache()


def warn_of_equal_samples(settings: Settings) -> None:
    if settings.eval.draws > 1 and not settings.eval.temperature:
        log.warning(
            "At eval.temperature = 0 all samples of a task are the same; raise it for pass@k."
        )


def _resolved_toml(config: RunConfig, model: Model | None) -> str:
    """The settings as TOML, with those filled in that come with the model."""
    resolved: dict[str, Any] = {"model": None if model is None else model.name}
    if model is not None and model.source is not None:
        resolved["quantization"] = model.source.quantization
        resolved |= backend_settings(config.settings, model.source)
    return config.updated(resolved).to_toml()


def _log_left_out_tasks(spec: EnvSpec, used: int) -> None:
    """Say so if `eval.tasks` leaves out some of the held-out tasks."""
    if used < spec.settings.eval.tasks:
        return
    available = len(Split(spec.env, "eval"))
    if used < available:
        log.info(
            "%s: evaluating %s of %s held-out tasks. To use them all: --set eval.tasks=%d",
            spec.label,
            f"{used:,}",
            f"{available:,}",
            available,
        )
