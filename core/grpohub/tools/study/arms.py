"""Each run's settings, such that arms differ in nothing but what they say."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpohub.app.methods import GrpoBuilder
from grpohub.config.layers import Given, Layer, flatten, merge, read_file
from grpohub.config.mix import Mix, make_mix
from grpohub.config.plan import on_file
from grpohub.errors import UsageError, within
from grpohub.rollout.environments import build_run_envs, closing
from grpohub.tools.study.design import Design
from grpohub.types.task import Task

COMPARED_TASKS = 32


class Arms:
    """Later wins: the base, the study's `settings`, the flags, and an arm or the warm-up."""

    def __init__(self, design: Design, flags: Given) -> None:
        self._design = design
        self._flags = flags
        self._base = read_file(design.base) if design.base else {}

    def given(self, arm: str, seed: int, model: Path | None = None) -> Given:
        return self._with(self._design.arms[arm] | {"seed": seed}, model)

    def warm_up(self) -> Given | None:
        table = self._design.warm_up
        return None if table is None else self._with({"seed": 0} | table, None)

    def _with(self, overrides: Layer, model: Path | None) -> Given:
        top = merge(self._flags.values, overrides, {"model": str(model)} if model else {})
        typed = {
            key: text for key, text in self._flags.typed.items() if key not in flatten(overrides)
        }
        return on_file(merge(self._base, self._design.settings), top, typed)

    def check(self) -> None:
        """Validate all that needs no model, so that no arm fails on a typo hours later."""
        if "seed" in self._design.settings | self._flags.values:
            raise UsageError("a study has no `seed`; give `seeds` at the top of its file.")
        if "model" in (self._design.warm_up or {}):
            raise UsageError("warm_up.model: the warm-up starts from the study's own `model`.")
        tasks: dict[str, Any] = {}
        with within("warm_up"):
            warm_up = (given := self.warm_up()) and make_mix((), given)
        for arm, table in self._design.arms.items():
            with within(f"arms.{arm}"):
                self._check_keys(table)
                mix = make_mix((), self.given(arm, self._design.seeds[0]))
                tasks[arm] = list(_tasks(mix))
                if tasks[arm] != tasks[first := next(iter(tasks))]:
                    raise UsageError(
                        f"it would run other tasks than {first}, so the two cannot be paired."
                    )
                if warm_up:
                    _check_adapter(mix, warm_up)

    def _check_keys(self, table: Layer) -> None:
        for key in flatten(table):
            if key in ("model", "seed") or "difficulty" in key.split(".")[:-1]:
                raise UsageError(
                    f"{key} cannot differ between arms, which start from the same weights and "
                    "run the same tasks; put it under [settings]."
                )
            if key in flatten(self._flags.values):
                raise UsageError(f"it sets {key}, so no flag can; change the study's file.")


def _check_adapter(mix: Mix, warm_up: Mix) -> None:
    arm_lora = mix.settings.lora
    warm_up_lora = warm_up.settings.lora
    warm_up_alpha = warm_up_lora.alpha or 2 * warm_up_lora.rank
    warm_up_lora = warm_up_lora.model_copy(update={"alpha": warm_up_alpha})
    for key in (
        mix.plans[0].given.values.get("lora", {}) if arm_lora.rank and warm_up_lora.rank else ()
    ):
        if getattr(arm_lora, key) != getattr(warm_up_lora, key):
            raise UsageError(
                f"it goes on with the warm-up's adapter, so lora.{key} cannot differ from that "
                "one's. To compare adapters, give [warm_up] lora.rank = 0."
            )


def _tasks(mix: Mix) -> Iterator[object]:
    with closing(*mix.plans):
        if any(plan.settings.difficulty.tasks for plan in mix.plans):
            raise UsageError(
                "with difficulty.tasks each arm would keep other tasks. Measure once with "
                "`grpohub check --model NAME --out FILE`, and set difficulty.file."
            )
        envs = build_run_envs(mix)
        # This checks the algorithm's settings.
        GrpoBuilder([env for env in envs if env.weight], mix.labelled)
        for env in envs:
            yield env.label, env.weight / sum(mix.weights)
            yield [_problem(env.order.task(number).task) for number in range(COMPARED_TASKS)]
            yield [_problem(seeded.task) for seeded in env.eval_tasks]


def _problem(task: Task) -> str:
    """Arms may word one problem differently, so the prompt counts only where it is all there is."""
    stated = task.answer is not None or task.data
    text = repr((task.id, (task.answer, task.data) if stated else task.prompt))
    return re.sub(" at 0x[0-9a-fA-F]+", "", text)
