"""Finding and loading the teachers for distillation."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from grpohub.backends.protocol import Groups, Logprobs
from grpohub.backends.tinker.checkpoint import require_local_weights
from grpohub.config import schema
from grpohub.config.plan import Plan
from grpohub.errors import UsageError, within
from grpohub.model.sources import locate_source
from grpohub.rollout.model_policies import ModelFacts
from grpohub.types.model_source import Source

if TYPE_CHECKING:
    from grpohub.model.trainable import TrainableModel

SETTING = "setting 'teacher.model'"

TeacherLoader = Callable[[str, Source, int], Callable[[Groups], Logprobs]]
"""From a teacher's name and source, and the longest episode or 0, to its log-prob function."""


def find_teachers(plans: Sequence[Plan]) -> tuple[dict[str, schema.Teacher], dict[str, Source]]:
    """The teachers' resolved settings by environment, and each distinct teacher's source."""
    tables = {}
    sources = {}
    for plan in plans:
        table = plan.settings.teacher
        if table.model:
            with within(SETTING):
                source, name = locate_source(plan, table.model)
            sources[name] = source
            tables[plan.label] = table.model_copy(update={"model": name})
    return tables, sources


def load_teacher(
    student: "TrainableModel",
    settings: schema.Settings,
    token_budget: int,
    name: str,
    source: Source,
    max_context: int,
) -> Callable[[Groups], Logprobs]:
    """A teacher on this machine. Its last three parameters are those of a `TeacherLoader`."""
    from grpohub.backends.local.learning.logprob_runner import LogprobRunner
    from grpohub.model.trainable import TrainableModel

    with within(SETTING):
        require_local_weights(source, "backend = local", "--set backend=tinker.")
        teacher = TrainableModel(source, student.placement, frozen=True, needs_template=False)
    check_teacher(name, teacher, student, max_context)
    # At the student's temperature, a student that equals its teacher has nothing to learn.
    temperature = settings.sampling.temperature
    runner = LogprobRunner(teacher.network, temperature, token_budget, settings.learner.prefix_tree)
    return runner.logprobs


def check_teacher(name: str, teacher: ModelFacts, student: ModelFacts, max_context: int) -> None:
    """`max_context` is the longest episode that it must score, or 0 if there is no limit."""
    teacher_vocabulary = teacher.tokenizer.get_vocab()
    different = sorted(
        token
        for token, token_id in student.tokenizer.get_vocab().items()
        if teacher_vocabulary.get(token) != token_id
    )
    if different:
        raise UsageError(
            f"the teacher {name} has another tokenizer than the student: {len(different):,} "
            f"tokens, such as {different[0]!r}, have another id or none. It scores the student's "
            "own token ids, so choose a teacher of the same family."
        )
    if teacher.context_length and teacher.context_length < max_context:
        raise UsageError(
            f"the teacher {name} has only {teacher.context_length} positions; "
            f"--set rollout.max_context={teacher.context_length}."
        )
