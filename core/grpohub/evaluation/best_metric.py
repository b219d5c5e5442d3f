"""`checkpoint.metric`: the metric of an evaluation that picks a run's best checkpoint."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence

from grpohub.config.run_config import RunConfig
from grpohub.config.schema import HELD_OUT_REWARD
from grpohub.errors import UsageError, did_you_mean
from grpohub.evaluation.metrics import OPPONENT_STEP, WIN_RATE, Evaluation, evaluation_metrics
from grpohub.runs.changes import Change

_NO_SCORES = ("eval/stderr", "eval/unscored", f"eval/{OPPONENT_STEP}")
_OF_A_REWARD = re.compile(rf"(?:env/(?P<env>.+)/)?eval/(?:rewards/|{WIN_RATE})(?P<label>.+)")


def check_name(config: RunConfig, earlier: Sequence[Evaluation] = ()) -> None:
    """Refuse a wrong name, as far as the settings and a run's `earlier` evaluations show it.

    Only an evaluation tells an environment's own metrics, so `check_reported` has the last word.
    """
    name = config.settings.checkpoint.metric
    known = set(_names_in_settings(config)).union(*map(_environment_metrics, earlier))
    if name in known:
        return
    prefixes = tuple(f"{prefix}eval/" for prefix in _prefixes(config))
    may_be_own = name.startswith(prefixes) and not _OF_A_REWARD.fullmatch(name)
    is_typo = bool(difflib.get_close_matches(name, known, cutoff=0.9))
    if earlier or is_typo or not may_be_own or name.endswith(_NO_SCORES):
        raise _unknown(name, known)


def check_reported(name: str, evaluation: Evaluation) -> None:
    """Refuse a metric of the environment's that a run's first evaluation does not have."""
    known = [key for key in evaluation_metrics(evaluation) if not key.endswith(_NO_SCORES)]
    if name not in known and not _OF_A_REWARD.fullmatch(name):
        raise _unknown(name, known)


def value_of(name: str, evaluation: Evaluation) -> float | None:
    return evaluation_metrics(evaluation).get(name)


def is_altered(name: str, change: Change) -> bool:
    """Whether it changes the reward that this metric is the mean of, whose weight may be 0."""
    if (found := _OF_A_REWARD.fullmatch(name)) is None:
        return False
    table = (f"envs.{found['env']}." if found["env"] else "") + f"rewards.{found['label']}"
    limits = (f"{table}.timeout", f"{table}.isolate")
    options = (key for key in change.settings if key not in limits)
    return table in change.inputs or any(key.startswith(f"{table}.") for key in options)


def _prefixes(config: RunConfig) -> list[str]:
    return [f"env/{spec.label}/" if config.is_mix else "" for spec in config.envs]


def _names_in_settings(config: RunConfig) -> Iterator[str]:
    prefixes = _prefixes(config)
    for prefix in ("", *prefixes):
        yield from (prefix + HELD_OUT_REWARD, f"{prefix}eval/best_of_k")
    for prefix, spec in zip(prefixes, config.envs, strict=True):
        yield from (f"{prefix}eval/rewards/{label}" for label in spec.rewards)
        yield from (f"{prefix}eval/{WIN_RATE}{label}" for label in spec.relative_rewards)


def _environment_metrics(evaluation: Evaluation) -> list[str]:
    keys = evaluation_metrics(evaluation)
    return [key for key in keys if not (_OF_A_REWARD.fullmatch(key) or key.endswith(_NO_SCORES))]


def _unknown(name: str, known: Collection[str]) -> UsageError:
    # A name often lacks only its start, such as `eval/rewards/` or a mix's `env/LABEL/`.
    same_end = [key for key in known if key.endswith("/" + name.rpartition("/")[2])]
    hint = did_you_mean(name, same_end, cutoff=0) if same_end else did_you_mean(name, known)
    return UsageError(
        f"setting 'checkpoint.metric': {name!r} is no score of this run's evaluations{hint} "
        f"These are: {', '.join(sorted(known)[:20])}."
    )
