"""What is judged of an episode: its reply with what led to it, or a picture."""

import hashlib
from typing import NamedTuple

from grpohub_rewards.judges.pictures import area_of, blank_picture
from grpohub_rewards.judges.trajectories import Step, Trajectory
from grpohub_rewards.judges.verdicts import Picture, Prompt

BLANK_TURN = Step("message", (("role", "assistant"),), ("",))


class Reply(NamedTuple):
    text: str
    observations: Prompt = ()
    """Later messages with pictures, for a judge that is shown no trajectory."""
    trajectory: Trajectory = Trajectory()


Candidate = Reply | Picture


def blank(candidate: Candidate) -> Candidate:
    """What stands in for a reply. The policy decides how many pictures it gets, not their size."""
    if isinstance(candidate, Picture):
        return blank_picture(candidate)
    start, steps, _ = candidate.trajectory
    parts = [*candidate.observations, *(part for step in steps for part in step.parts)]
    pictures = [part for part in parts if isinstance(part, Picture)]
    observations = (blank_picture(max(pictures, key=area_of)),) if pictures else ()
    return Reply("", observations, Trajectory(start, (BLANK_TURN,) if steps else ()))


def has_steps(candidate: Candidate) -> bool:
    return isinstance(candidate, Reply) and bool(candidate.trajectory.steps)


def own_length(candidate: Candidate) -> int:
    """The characters that cannot be shortened."""
    if isinstance(candidate, Picture):
        return 0
    steps = (step for step in candidate.trajectory.steps if not step.is_result)
    texts = (part for step in steps for part in step.parts if isinstance(part, str))
    return len(candidate.text) + sum(map(len, texts))


def content_hash(candidate: Candidate | None) -> bytes:
    """It decides which pairs play, so a resumed run needs it to stay as it is."""
    content = ascii(candidate)
    if isinstance(candidate, Reply) and candidate.trajectory == Trajectory():
        content = ascii(candidate.text)
        if candidate.observations:
            content = f"Reply(text={content}, observations={candidate.observations!a})"
    return hashlib.sha256(content.encode()).digest()
