"""On-policy distillation: a teacher's log-probs on the student's tokens, as advantages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from grpohub.backends.protocol import Groups, Logprobs
from grpohub.evaluation.metrics import Metrics, by_env
from grpohub.training.batch import TrainingGroup
from grpohub.types.tokens import Sample


class Teacher(NamedTuple):
    logprobs: Callable[[Groups], Logprobs]
    weight: float


class Teachers:
    """The teacher of each environment that has one, by label."""

    def __init__(self, teachers: Mapping[str, Teacher], per_env_metrics: bool) -> None:
        self._teachers = teachers
        self._per_env_metrics = per_env_metrics

    def add_advantages(self, batch: Sequence[TrainingGroup]) -> tuple[Groups, Metrics]:
        """The groups' samples, with an advantage for each token where there is a teacher."""
        groups = [group.samples for group in batch]
        log_ratios: dict[str, list[float]] = {}
        for label, teacher in self._teachers.items():
            indices = [index for index, group in enumerate(batch) if group.env == label]
            teacher_logprobs = teacher.logprobs([groups[index] for index in indices])
            for index, logprobs in zip(indices, teacher_logprobs, strict=True):
                samples = []
                for sample, of_teacher in zip(groups[index], logprobs, strict=True):
                    pairs = zip(of_teacher, sample.logprobs, strict=True)
                    ratios = [teacher_value - own_value for teacher_value, own_value in pairs]
                    samples.append(_with_added(sample, [teacher.weight * r for r in ratios]))
                    log_ratios.setdefault(label, []).extend(ratios)
                groups[index] = samples
        if not log_ratios:
            return groups, {}
        metrics = _kl([ratio for ratios in log_ratios.values() for ratio in ratios])
        if self._per_env_metrics:
            metrics |= by_env({label: _kl(ratios) for label, ratios in log_ratios.items()})
        return groups, metrics


def _with_added(sample: Sample, advantages: list[float]) -> Sample:
    if sample.token_advantages is not None:
        advantages = list(map(sum, zip(advantages, sample.token_advantages, strict=True)))
    return replace(sample, token_advantages=advantages)


def _kl(log_ratios: Sequence[float]) -> Metrics:
    return {"teacher/kl": -sum(log_ratios) / len(log_ratios)}
