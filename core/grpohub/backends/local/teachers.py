"""Loading a teacher beside its student, on one device or on every rank."""

import functools
from collections.abc import Callable

from grpohub.backends.distributed import Coordinator
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.learning.placing import own_placement, place_on_ranks
from grpohub.backends.local.settings import token_budget, uses_fsdp
from grpohub.backends.protocol import Groups, Logprobs
from grpohub.backends.teachers import check_teacher, check_teacher_sees
from grpohub.config.schema import LearnerSettings, Settings
from grpohub.errors import within
from grpohub.model.quantization import is_quantized
from grpohub.model.sources import TEACHER_SETTING
from grpohub.model.trainable import TrainableModel
from grpohub.runs.tinker_checkpoint import require_local_weights
from grpohub.types.model_source import Source


class _Teacher:
    """A frozen model that scores episodes. `fsdp` is None without torchrun."""

    def __init__(
        self,
        source: Source,
        device: str,
        precision: str,
        max_pixels: int | None,
        temperature: float,
        learner: LearnerSettings,
        fsdp: bool | None,
    ) -> None:
        placement = own_placement(device, precision)
        self.model = model = TrainableModel(
            source,
            placement,
            frozen=True,
            needs_template=False,
            placed=fsdp is None,
            defers=fsdp is not None,
            max_pixels=max_pixels,
        )
        shards = None
        if fsdp is not None:
            shards = place_on_ranks(model, fsdp and not is_quantized(model.model))
        budget = token_budget(learner, placement.is_cpu)
        self._runner = LogprobRunner(
            model.network, temperature, budget, learner.prefix_tree, shards
        )

    def logprobs(self, groups: Groups) -> Logprobs:
        return self._runner.logprobs(groups)


def load_teacher(
    student: TrainableModel,
    settings: Settings,
    coordinator: Coordinator | None,
    name: str,
    source: Source,
    max_context: int,
) -> Callable[[Groups], Logprobs]:
    """The last three parameters are those of a `TeacherLoader`."""
    load = functools.partial(
        _Teacher,
        source,
        settings.device,
        settings.precision,
        settings.vision.max_pixels,
        # At the student's temperature, a student that equals its teacher has nothing to learn.
        settings.sampling.temperature,
        settings.learner,
    )
    score: Callable[[Groups], Logprobs]
    with within(TEACHER_SETTING):
        require_local_weights(source, "backend = local", "--set backend=tinker.")
        if coordinator is None:
            teacher = load(None)
            score = teacher.logprobs
        else:
            teachers = coordinator.build(load, uses_fsdp(settings))
            teacher = teachers.local
            score = functools.partial(coordinator.call, _Teacher.logprobs, teachers)
    check_teacher(name, teacher.model, student, max_context)

    def logprobs(groups: Groups) -> Logprobs:
        check_teacher_sees(name, teacher.model.images, groups)
        return score(groups)

    return logprobs
