"""Refusing a teacher that cannot score its student's tokens."""

from grpohub.errors import UsageError
from grpohub.rollout.model_policies import ModelFacts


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
