"""Each run's settings, such that arms differ in nothing but what they say."""

import re
from collections.abc import Iterator
from pathlib import Path

from grpohub.app.grpo_builder import GrpoBuilder
from grpohub.config.dicts import SettingsDict, flatten, merge
from grpohub.config.parsing import read_file
from grpohub.config.request import RunRequest
from grpohub.config.resolve import resolve
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError, within
from grpohub.model.named_folders import with_folders
from grpohub.rollout.environments import build_rollout_env, closing, load_tasks
from grpohub.tools.study.design import Design
from grpohub.types.image_digests import by_content
from grpohub.types.task import Task

COMPARED_TASKS = 32


class Arms:
    """Later wins: the base, the study's `settings`, the flags, and an arm or the warm-up."""

    def __init__(self, design: Design, flags: RunRequest) -> None:
        self._design = design
        self._flags = flags
        self._base = read_file(design.base) if design.base else {}

    def request(self, arm: str, seed: int, model: Path | None = None) -> RunRequest:
        return self._with(self._design.arms[arm] | {"seed": seed}, model)

    def warm_up(self) -> RunRequest | None:
        table = self._design.warm_up
        return None if table is None else self._with({"seed": 0} | table, None)

    def _with(self, overrides: SettingsDict, model: Path | None) -> RunRequest:
        top = merge(self._flags.values, overrides, {"model": str(model)} if model else {})
        flag_texts = {
            key: text
            for key, text in self._flags.flag_texts.items()
            if key not in flatten(overrides)
        }
        request = RunRequest(
            file=merge(self._base, self._design.settings), flags=top, flag_texts=flag_texts
        )
        request.check()
        return request

    def check(self) -> None:
        """Validate all that needs no model, so that no arm fails on a typo hours later."""
        if "seed" in self._design.settings | self._flags.values:
            raise UsageError("a study has no `seed`; give `seeds` at the top of its file.")
        if "model" in (self._design.warm_up or {}):
            raise UsageError("warm_up.model: the warm-up starts from the study's own `model`.")
        first = next(iter(self._design.arms))
        tasks = {}
        with within("warm_up"):
            request = self.warm_up()
            warm_up = resolve(request) if request else None
        for arm, table in self._design.arms.items():
            with within(f"arms.{arm}"):
                self._check_keys(table)
                config = with_folders(resolve(self.request(arm, self._design.seeds[0])))
                tasks[arm] = list(_tasks(config))
                if tasks[arm] != tasks[first]:
                    raise UsageError(
                        f"it would run other tasks than {first}, so the two cannot be paired."
                    )
                if warm_up:
                    _check_adapter(config, warm_up)

    def _check_keys(self, table: SettingsDict) -> None:
        for key in flatten(table):
            if key in ("model", "seed") or "difficulty" in key.split(".")[:-1]:
                raise UsageError(
                    f"{key} cannot differ between arms, which start from the same weights and "
                    "run the same tasks; put it under [settings]."
                )
            if key in flatten(self._flags.values):
                raise UsageError(f"it sets {key}, so no flag can; change the study's file.")


def _check_adapter(config: RunConfig, warm_up: RunConfig) -> None:
    arm_lora = config.settings.lora
    warm_up_lora = warm_up.settings.lora
    warm_up_alpha = warm_up_lora.alpha or 2 * warm_up_lora.rank
    warm_up_lora = warm_up_lora.model_copy(update={"alpha": warm_up_alpha})
    if not (arm_lora.rank and warm_up_lora.rank):
        return
    for key in config.request.values.get("lora", {}):
        if getattr(arm_lora, key) != getattr(warm_up_lora, key):
            raise UsageError(
                f"it goes on with the warm-up's adapter, so lora.{key} cannot differ from that "
                "one's. To compare adapters, give [warm_up] lora.rank = 0."
            )


def _tasks(config: RunConfig) -> Iterator[object]:
    with closing(*config.envs):
        if any(spec.settings.difficulty.tasks for spec in config.envs):
            raise UsageError(
                "with difficulty.tasks each arm would keep other tasks. Measure once with "
                "`grpohub check --model NAME --out FILE`, and set difficulty.file."
            )
        envs = [load_tasks(spec) for spec in config.envs]
        # Building the rewards and the algorithm checks their settings.
        for spec in config.envs:
            build_rollout_env(spec)
        GrpoBuilder(config, envs)
        for env in envs:
            yield env.label, env.spec.weight / sum(config.weights)
            yield [_problem(env.order.task(number).task) for number in range(COMPARED_TASKS)]
            yield [_problem(seeded.task) for seeded in env.eval_tasks]


def _problem(task: Task) -> str:
    """Arms may word one problem differently, so the prompt counts only where it is all there is."""
    stated = task.answer is not None or task.data
    text = repr(by_content((task.id, (task.answer, task.data) if stated else task.prompt)))
    return re.sub(" at 0x[0-9a-fA-F]+", "", text)
