"""What a run records of its inputs, so that it knows them by content and not by name."""

from pathlib import Path

import pydantic

from grpohub.runs.reading import read_record


class WeightsRecord(pydantic.BaseModel):
    """Identifies a model's weights. Which fields are set depends on where they come from."""

    revision: str | None = None
    """The commit of a model on the hub."""
    digest: str | None = None
    """Of the weights in a folder."""
    weight_sum: float | None = None
    """Of a sample of the weights that a plugin builds, whose last bits vary between machines."""
    adapter_digest: str | None = None
    """Of a teacher's adapter, or of the one that a run started from."""


class TasksRecord(pydantic.BaseModel):
    count: int
    digest: str
    images: str | None = None
    """Of the tasks' pictures, which `digest` leaves out. Older runs lack it."""

    def matches(self, new: "TasksRecord") -> bool:
        has_same_images = self.images in (None, new.images)
        return (self.count, self.digest) == (new.count, new.digest) and has_same_images


class CodeRecord(pydantic.BaseModel):
    """The code of one part, such as a reward."""

    files: dict[str, str] = {}
    """The digest of each file, by its path from the folder that it is imported from."""
    bundled: str | None = None
    """One digest of all that the part uses of grpohub's bundled environments and rewards."""


class Inputs(pydantic.BaseModel):
    """A run from before these records has none, and nothing is compared with a missing one."""

    tasks: dict[str, dict[str, TasksRecord]] = {}
    """By environment, and then by split."""
    code: dict[str, CodeRecord] = {}
    """By the part's place in the settings, such as `environment` or `rewards.LABEL`."""
    files: dict[str, str] = {}
    """The digest of each file that a setting names, by that setting."""
    teachers: dict[str, WeightsRecord] = {}
    """By `teacher.model`."""


class StartInputs(pydantic.BaseModel):
    """The keys of `run.json` that say what the run began with."""

    inputs: Inputs = Inputs()
    base_weights: WeightsRecord | None = None


def read_start_inputs(run: Path) -> StartInputs:
    return read_record(StartInputs, run / "run.json")
