"""Reading the inputs that a run has now: its tasks, its code, and the files that settings name."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from grpohub.app.task_digests import tasks_record
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.registry.code_digests import code_digests
from grpohub.registry.registry import registry
from grpohub.rollout.conversations import Conversations
from grpohub.rollout.environments import EnvTasks
from grpohub.runs.checksums import checksum_of
from grpohub.runs.inputs import CodeRecord, Inputs, TasksRecord


def read_inputs(
    config: RunConfig,
    envs: Sequence[EnvTasks],
    uses_algorithm: bool,
    conversations: Conversations | None,
) -> Inputs:
    """All but the teachers, which are known once they are loaded. SFT uses no algorithm."""
    parts = dict(_env_parts(config.envs))
    if uses_algorithm:
        chosen = config.settings.algorithm
        parts["algorithm.advantage"] = config.scope.find("advantages", chosen.advantage)
        parts["algorithm.loss"] = config.scope.find("losses", chosen.loss)
    files = _file_digests(config)
    if conversations is not None and (images := conversations.images_digest()):
        # Pictures may lie in files of their own, which `sft.data` only names.
        files["sft.data"] = _joined([files.get("sft.data", ""), images])
    return Inputs(
        tasks={env.label: _tasks(env) for env in envs},
        code={key: _code(part) for key, part in parts.items()},
        files=files,
    )


def _env_parts(specs: Sequence[EnvSpec]) -> Iterator[tuple[str, object]]:
    for spec in specs:
        yield spec.key, type(spec.env)
        for label, reward in spec.rewards.items():
            yield f"{spec.prefix}rewards.{label}", reward


def _tasks(env: EnvTasks) -> dict[str, TasksRecord]:
    splits = {"train": env.order.split, "eval": env.eval_split}
    return {
        name: record
        for name, split in splits.items()
        if split is not None and (record := tasks_record(env.spec.env, name, split))
    }


def _code(part: object) -> CodeRecord:
    digests = code_digests(part)
    packages = registry().bundled_packages()
    files = {key: value for key, value in digests.items() if key.split("/")[0] not in packages}
    bundled = sorted(digests[key] for key in digests.keys() - files.keys())
    return CodeRecord(files=files, bundled=_joined(bundled) if bundled else None)


def _file_digests(config: RunConfig) -> dict[str, str]:
    settings = config.settings
    names = {"sft.data": settings.sft.data}
    names |= {
        f"{spec.prefix}difficulty.file": spec.settings.difficulty.file for spec in config.envs
    }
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
