"""A study's file: what to run, what to measure, and what would count as an answer."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat

from grpohub.api.validation import validate
from grpohub.config.parsing import read_file
from grpohub.config.schema import Table
from grpohub.errors import UsageError, within
from grpohub.tools.report.loading import MAX_RUNS
from grpohub.tools.study.conditions import Condition, check_name

Seed = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class Measure(Table):
    """A summary metric: how one logged metric is reduced to one number per run."""

    metric: str
    """A key of `metrics.jsonl`."""
    take: Literal["last", "mean", "min", "max", "falls"] = "last"
    by: PositiveFloat | None = None
    """How far under its peak the metric must sink to count as one of `falls`."""
    first_step: NonNegativeInt = 0
    last_step: NonNegativeInt | None = None

    @pydantic.model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if (self.take == "falls") != (self.by is not None):
            raise ValueError('take = "falls" and `by` go together')
        if self.last_step is not None and self.last_step < self.first_step:
            raise ValueError("last_step is before first_step")
        return self


class Claims(Table):
    supported: str
    refuted: str


class Design(Table):
    question: str = ""
    base: Path | None = None
    """A settings file, from the study's own folder."""
    seeds: list[Seed] = Field([0, 1, 2], min_length=1)
    settings: dict[str, Any] = {}
    warm_up: dict[str, Any] | None = None
    """Settings for one run of `sft`, from which every arm starts."""
    arms: dict[str, dict[str, Any]] = Field(min_length=2)
    """Each arm's settings. The first arm is the baseline that the others are compared with."""
    measures: dict[str, Measure] = Field({"score": Measure(metric="eval/reward")}, min_length=1)
    gates: dict[str, str] = {}
    verdict: Claims | None = None

    @pydantic.field_validator("seeds", mode="before")
    @classmethod
    def _from_a_count(cls, value: Any) -> Any:
        return list(range(min(value, MAX_RUNS + 1))) if type(value) is int else value

    def condition(self, text: str) -> Condition:
        return Condition(text, self.arms, self.measures)


def read_design(path: Path) -> Design:
    values = read_file(path)
    with within(str(path)):
        if "arms" not in values:
            raise UsageError("a study needs two or more tables [arms.NAME] of settings.")
        try:
            design = validate(Design, values, "")
        except UsageError as error:  # No flag can set a study's own keys.
            raise UsageError(str(error).partition("; give it with --set")[0]) from error
        _check(design)
    base = design.base and path.expanduser().parent / design.base.expanduser()
    return design.model_copy(update={"base": base})


def _check(design: Design) -> None:
    for name in (*design.arms, *design.measures):
        check_name(name)
    if len({name.casefold() for name in design.arms}) < len(design.arms):
        raise UsageError("two arms' names differ only by case, which their folders may not.")
    if len(set(design.seeds)) < len(design.seeds):
        raise UsageError("`seeds` names a seed twice.")
    if len(design.arms) * len(design.seeds) > MAX_RUNS:
        raise UsageError(f"a study has at most {MAX_RUNS} runs; use fewer arms or seeds.")
    texts = {f"gates.{name}": text for name, text in design.gates.items()}
    texts |= {f"verdict.{name}": text for name, text in design.verdict or ()}
    for key, text in texts.items():
        with within(key):
            design.condition(text)
