"""`grpohub compare`: two models on the same tasks, with the same seeds and settings."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from grpohub.api.chat_client import KEY_VARIABLE, same_server
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError
from grpohub.evaluation.differences import (
    Difference,
    TaskPair,
    WinRate,
    pair_tasks,
    paired_difference,
    win_rate,
)
from grpohub.evaluation.evaluator import HeldOutTasks
from grpohub.evaluation.metrics import Evaluation, as_json
from grpohub.evaluation.models import Model, check_model, find_model
from grpohub.evaluation.run_settings import warn_of_other_settings
from grpohub.evaluation.saving import empty_folder, save_summary
from grpohub.evaluation.standalone import (
    evaluate_model,
    free_memory,
    held_out_tasks,
    warn_of_equal_samples,
)
from grpohub.evaluation.win_rates import GroupsByEnv, Opponent
from grpohub.model.named_folders import with_folders
from grpohub.rollout.environments import closing
from grpohub.runs.episode_records import Groups
from grpohub.runs.trained_chat import with_shared_prompts

log = logging.getLogger(__name__)

NO_ENDPOINT = "local"
"""In place of a URL, this says that the model is loaded here."""


class ScoredModel(NamedTuple):
    model: str
    evaluation: Evaluation
    groups: Groups


@dataclass(frozen=True)
class Comparison:
    a: ScoredModel
    b: ScoredModel
    overall: Difference
    envs: dict[str, Difference]
    """For a mix, each environment's own difference, by label."""
    changed: list[TaskPair]
    """The tasks whose reward differs, from B's largest gain to its largest loss."""
    win_rates: list[WinRate]
    """B's against A, under each relative reward."""

    def as_json(self) -> dict[str, Any]:
        return {
            **asdict(self.overall),
            "envs": {label: asdict(difference) for label, difference in self.envs.items()},
            "a": {"model": self.a.model, **as_json(self.a.evaluation)},
            "b": {"model": self.b.model, **as_json(self.b.evaluation)},
            "changed": [asdict(pair) | {"difference": pair.difference} for pair in self.changed],
            "win_rates": list(map(asdict, self.win_rates)),
        }


def run_comparison(
    config: RunConfig,
    names: Sequence[str],
    urls: Sequence[str] = (),
    out: Path | None = None,
    key_variables: Sequence[str] = (),
) -> Comparison:
    """Compare the second model with the first. `urls` has none, one for both, or one for each."""
    with closing(*config.envs), ExitStack() as stack:
        first, second = _find_models(config, names, urls, key_variables)
        local_names = [model.name for model in (first, second) if model.source]
        config = with_shared_prompts(with_folders(config), local_names)
        # The tasks are built once, because an environment may give others each time it is asked.
        tasks = held_out_tasks(config)
        folder = None if out is None else stack.enter_context(empty_folder(out))
        # A mistake in B must not show only after all of A's episodes.
        for model in (first, second):
            check_model(model)
        _warn_of_confounders(config, first, second)
        opponents: list[Opponent] = []

        def episodes_of_a(own: GroupsByEnv) -> Opponent:
            opponents.append(Opponent(own))
            return opponents[0]

        a = _score(config, tasks, first, "A", out, episodes_of_a)
        if first.source is not None:
            free_memory()
        b = _score(config, tasks, second, "B", out, episodes_of_a)
        comparison = _compare(config, a, b)
        if folder is not None:
            save_summary(folder, comparison.as_json())
        return comparison


def _find_models(
    config: RunConfig, names: Sequence[str], urls: Sequence[str], key_variables: Sequence[str]
) -> list[Model]:
    if len(names) != 2 or not all(names):
        raise UsageError(
            "compare takes exactly two models, as in: grpohub compare ENV --model A --model B"
        )
    if "model" in config.request.flags:
        raise UsageError("compare takes its models from --model; remove --set model.")
    if len(urls) > 2:
        raise UsageError("give --url once for both models, or twice, first A's and then B's.")
    first_url, second_url = (urls[0], urls[-1]) if urls else (NO_ENDPOINT, NO_ENDPOINT)
    both_urls = (first_url, second_url)
    variables = _key_variable_of_each(both_urls, key_variables)
    return [
        find_model(config, name, None if url == NO_ENDPOINT else url, variable)
        for name, url, variable in zip(names, both_urls, variables, strict=True)
    ]


def _key_variable_of_each(urls: tuple[str, str], given: Sequence[str]) -> Sequence[str]:
    """One key is never sent to two servers, unless the user names it for both."""
    has_two_servers = NO_ENDPOINT not in urls and not same_server(*urls)
    if not given:
        return ("", "") if has_two_servers else (KEY_VARIABLE, KEY_VARIABLE)
    if len(given) > 2 or (len(given) == 1 and has_two_servers):
        raise UsageError(
            "give --key-variable once for each --url, first A's and then B's, with '' for a "
            "server that needs no key."
        )
    return given[0], given[-1]


def _warn_of_confounders(config: RunConfig, a: Model, b: Model) -> None:
    """Warn of anything besides the weights that may affect the measured difference."""
    warn_of_equal_samples(config.settings)
    for name in dict.fromkeys(model.name for model in (a, b) if model.source is not None):
        warn_of_other_settings(config, Path(name))
    if (a.url is None) != (b.url is None):
        log.warning(
            "Only one model is at an endpoint, whose episodes have no token ids. A reward that "
            "reads `completion_ids` would treat the two models differently."
        )
    if a.source and b.source and a.source.quantization != b.source.quantization:
        log.warning(
            "A has quantization = %s and B has %s, which is part of the difference. To load both "
            "alike: --set quantization=nf4",
            a.source.quantization,
            b.source.quantization,
        )


def _score(
    config: RunConfig,
    tasks: HeldOutTasks,
    model: Model,
    letter: str,
    out: Path | None,
    choose_opponent: Callable[[GroupsByEnv], Opponent],
) -> ScoredModel:
    log.info("Evaluating %s: %s", letter, model.name)
    with nullcontext() if out is None else empty_folder(out / letter.lower()) as folder:
        return ScoredModel(
            model.name, *evaluate_model(config, tasks, model, folder, choose_opponent)
        )


def _compare(config: RunConfig, a: ScoredModel, b: ScoredModel) -> Comparison:
    pairs = pair_tasks(a.groups, b.groups)
    weights = {spec.label: spec.weight for spec in config.envs}
    envs = {label: paired_difference(pairs, {label: 1.0}) for label in weights if config.is_mix}
    changed = [pair for pair in pairs if pair.difference]
    changed.sort(key=lambda pair: pair.difference or 0.0, reverse=True)
    win_rates = [
        win_rate(b.groups, spec.label, label)
        for spec in config.envs
        for label in spec.relative_rewards
    ]
    return Comparison(a, b, paired_difference(pairs, weights), envs, changed, win_rates)
