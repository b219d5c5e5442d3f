"""Reading the inputs that a run has now: its tasks, its code, and the files that settings name."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from grpohub.app.task_digests import tasks_record
from grpohub.config.plan import Plan
from grpohub.registry.code_digests import code_digests
from grpohub.registry.registry import registry
from grpohub.registry.scope import Scope
from grpohub.rollout.environments import RunEnv
from grpohub.runs.checksums import checksum_of
from grpohub.runs.inputs import CodeRecord, Inputs, TasksRecord


def read_inputs(envs: Sequence[RunEnv], uses_algorithm: bool) -> Inputs:
    """All but the teachers, which are known once they are loaded. SFT uses no algorithm."""
    plans = [env.plan for env in envs]
    parts = dict(_env_parts(plans))
    if uses_algorithm:
        scope = Scope.of_all(plan.scope for plan in plans)
        chosen = plans[0].settings.algorithm
        parts["algorithm.advantage"] = scope.find("advantages", chosen.advantage)
        parts["algorithm.loss"] = scope.find("losses", chosen.loss)
    return Inputs(
        tasks={env.label: _tasks(env) for env in envs},
        code={key: _code(part) for key, part in parts.items()},
        files=_file_digests(plans),
    )


def env_key(plan: Plan) -> str:
    """The environment's place in the settings."""
    return plan.table.removesuffix(".") or "environment"


def _env_parts(plans: Sequence[Plan]) -> Iterator[tuple[str, object]]:
    for plan in plans:
        yield env_key(plan), type(plan.env)
        for label, reward in plan.rewards.items():
            yield f"{plan.table}rewards.{label}", reward


def _tasks(env: RunEnv) -> dict[str, TasksRecord]:
    splits = {"train": env.order.split, "eval": env.eval_split}
    return {
        name: record
        for name, split in splits.items()
        if split is not None and (record := tasks_record(env.plan.env, name, split))
    }


def _code(part: object) -> CodeRecord:
    digests = code_digests(part)
    packages = registry().bundled_packages()
    files = {key: value for key, value in digests.items() if key.split("/")[0] not in packages}
    bundled = sorted(digests[key] for key in digests.keys() - files.keys())
    return CodeRecord(files=files, bundled=_joined(bundled) if bundled else None)


def _file_digests(plans: Sequence[Plan]) -> dict[str, str]:
    settings = plans[0].settings
    names = {"sft.data": settings.sft.data}
    names |= {f"{plan.table}difficulty.file": plan.settings.difficulty.file for plan in plans}
    files = {key: _data_files(name.expanduser()) for key, name in names.items() if name}
    # A template may also be named by a model's folder, whose weights are not to be read.
    if (template := Path(settings.chat.template or "").expanduser()).is_file():
        files["chat.template"] = [template]
    return {
        key: _joined(checksum_of(file).xxh3_128 for file in paths)
        for key, paths in files.items()
        if paths
    }


def _data_files(path: Path) -> list[Path]:
    """The file, those in the folder, or those that the glob matches. Hidden ones are left out."""
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return sorted(filter(Path.is_file, matches))


def _joined(digests: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(digests).encode())
