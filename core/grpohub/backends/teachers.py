"""Refusing a teacher that cannot score its student's tokens."""

from grpohub.backends.protocol import Groups
from grpohub.chat.images import ImageTokenizer
from grpohub.chat.protocol import RefusedMessages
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


def check_teacher_sees(name: str, teacher: ImageTokenizer, groups: Groups) -> None:
    """Only the episodes show whether a run has pictures, so this is checked for each batch."""
    branches = (branch for group in groups for sample in group for branch in sample.branches)
    spans = {span.image: (branch, span) for branch in branches for span in branch.input.images}
    for image, (branch, span) in spans.items():
        try:
            own_ids = teacher.tokenize(image).ids
        except RefusedMessages as error:
            raise UsageError(f"the teacher {name} cannot score an episode: {error}") from error
        if own_ids != branch.ids[span.start : span.end]:
            raise UsageError(
                f"the teacher {name} turns a picture of {image.width} x {image.height} pixels into "
                f"other tokens ({len(own_ids)}) than the student does ({span.end - span.start}). "
                "It scores the student's own token ids, so choose a teacher with the same "
                "image processor."
            )
