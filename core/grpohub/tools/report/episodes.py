"""Choosing the episodes that fit in a report, spread over each run."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from grpohub.errors import UsageError
from grpohub.runs.reading import EVAL, episode_files, read_rows
from grpohub.tools.report.loading import Run
from grpohub.tools.report.transcripts import Row, Transcripts

BYTES = 10_000_000
HELD_OUT_SHARE = 0.4
"""Held-out episodes may take this much of a run's bytes. Training episodes get the rest."""
LINKED_SHARE = 0.3
"""The groups that the page links to may take this much of all bytes, before the runs share them."""
MIN_STEPS = 8
"""At least this many steps are shown, even if each must leave out some of its groups."""
MIN_EVALUATIONS = 4
"""At least this many evaluations are shown, even if each must leave out some of its tasks."""

Groups = dict[tuple[int, int], list[dict[str, Any]]]
"""Converted training episodes, by step and group."""


@dataclass
class Selection:
    """A run's training episodes, or its held-out ones, as far as they fit."""

    episodes: list[dict[str, Any]] = field(default_factory=list)
    left_out: str = ""


class RunEpisodes:
    """What a report holds of one run's episodes."""

    def __init__(self, run: Run, transcripts: Transcripts, budget: int, required: Groups) -> None:
        self._run = run
        self._transcripts = transcripts
        start = transcripts.size
        files = episode_files(run.path)
        held_out_budget = int(budget * HELD_OUT_SHARE) if files else budget
        self.held_out = self._held_out(episode_files(run.path, EVAL), start + held_out_budget)
        self.training = self._training(files, start + budget, required)

    def _training(self, files: dict[int, Path], limit: int, required: Groups) -> Selection:
        chosen = Selection([episode for group in required.values() for episode in group])
        whole = set()
        share = (limit - self._transcripts.size) // max(min(len(files), MIN_STEPS), 1)
        for step in _spread(list(files)):
            if self._is_full(limit):
                break
            step_limit = min(limit, self._transcripts.size + max(share, 1))
            for group in _read_groups(files[step], by="group").values():
                if (step, group[0]["group"]) in required:
                    continue
                if self._is_full(step_limit):
                    break
                chosen.episodes += self._convert(group, files[step], step)
            else:
                whole.add(step)
        if len(whole) < len(files):
            shown = whole | {episode["step"] for episode in chosen.episodes}
            partly = len(shown - whole)
            some = f", {partly:,} of them with only some of their groups" if partly else ""
            chosen.left_out = (
                f"training episodes of {len(shown):,} of its {len(files):,} steps are here, "
                f"spread over the run{some}."
            )
        return chosen

    def _held_out(self, files: dict[int, Path], limit: int) -> Selection:
        """The same tasks at every chosen step, so that each can be followed through the run."""
        steps = list(_spread(list(files)))
        first_files = {step: files[step] for step in steps[:MIN_EVALUATIONS]}
        episodes, shown_tasks, tasks = self._first_tasks(first_files, limit)
        for step in steps[MIN_EVALUATIONS:]:
            more, shown, available = self._first_tasks({step: files[step]}, limit)
            # A further evaluation is here whole or not at all.
            if shown < available:
                break
            episodes += more
        shown_steps = len({episode["step"] for episode in episodes})
        parts = []
        if shown_tasks < tasks:
            parts.append(f"the first {shown_tasks:,} of its {tasks:,} tasks")
        if shown_steps < len(files):
            parts.append(f"{shown_steps:,} of its {len(files):,} evaluations")
        left_out = f"held-out episodes of {' and of '.join(parts)} are here." if parts else ""
        return Selection(episodes, left_out)

    def _first_tasks(
        self, files: dict[int, Path], limit: int
    ) -> tuple[list[dict[str, Any]], int, int]:
        """The episodes of the tasks that fit, the number of those tasks, and that of all tasks."""
        groups = {step: _read_groups(file, by="task_id") for step, file in files.items()}
        tasks = dict.fromkeys(task for by_task in groups.values() for task in by_task)
        episodes: list[dict[str, Any]] = []
        for shown, task in enumerate(tasks):
            if self._is_full(limit):
                return episodes, shown, len(tasks)
            for step, file in files.items():
                episodes += self._convert(groups[step].get(task, []), file, step)
        return episodes, len(tasks), len(tasks)

    def _is_full(self, limit: int) -> bool:
        return self._transcripts.size >= limit

    def _convert(self, rows: Sequence[Row], file: Path, step: int) -> list[dict[str, Any]]:
        return _convert(self._transcripts, self._run, rows, file, step)


def choose_episodes(
    runs: Sequence[Run],
    transcripts: Transcripts,
    required: Mapping[Run, Sequence[tuple[int, int]]],
) -> list[RunEpisodes]:
    """Each run gets an equal share of the bytes that the runs before it have left.

    `required` has the step and number of each training group that the page links to. Those groups
    are taken first and in their order, as far as they fit.
    """
    share = int(BYTES * LINKED_SHARE) // max(len(required), 1)
    taken = {run: _take_groups(transcripts, run, keys, share) for run, keys in required.items()}
    chosen = []
    for number, run in enumerate(runs):
        budget = (BYTES - transcripts.size) // (len(runs) - number)
        chosen.append(RunEpisodes(run, transcripts, budget, taken.get(run, {})))
    return chosen


def episode_link(run: Run, step: int, env: str, group: int, place: int) -> str:
    """The URL fragment that opens a training episode. `place` counts the group's lines from 0."""
    fields = {"run": run.name, "step": step, "env": env, "group": group, "place": place}
    return "#" + urlencode(fields, errors="replace")


def _take_groups(
    transcripts: Transcripts, run: Run, keys: Sequence[tuple[int, int]], budget: int
) -> Groups:
    limit = transcripts.size + budget
    files = episode_files(run.path)
    groups: Groups = {}
    for step, group in dict.fromkeys(keys):
        if transcripts.size > limit:
            break
        # A link is not worth the report, so a group that is gone or damaged loses its link.
        with contextlib.suppress(KeyError, UsageError):
            rows = [row for row in read_rows(files[step], "group") if row["group"] == group]
            groups[step, group] = _convert(transcripts, run, rows, files[step], step)
    return groups


def _convert(
    transcripts: Transcripts, run: Run, rows: Sequence[Row], file: Path, step: int
) -> list[dict[str, Any]]:
    try:
        return [transcripts.convert(row, run.path, step) for row in rows]
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{file} is damaged: {error!r}.") from error


def _read_groups(file: Path, by: str) -> dict[tuple[str, str], list[Row]]:
    """A file's lines by environment and by the field `by`.

    The environments of a mix take turns, so that the first groups hold some of each.
    """
    envs: dict[str, dict[tuple[str, str], list[Row]]] = {}
    for row in read_rows(file, "group"):
        env = str(row.get("env"))
        envs.setdefault(env, {}).setdefault((env, str(row.get(by))), []).append(row)
    turns = itertools.zip_longest(*(groups.items() for groups in envs.values()))
    return dict(group for turn in turns for group in turn if group is not None)


def _spread(steps: Sequence[int]) -> Iterator[int]:
    """The steps in this order: the last, the first, and then the middle of each widest gap."""
    yield from dict.fromkeys([*steps[-1:], *steps[:1]])
    intervals = deque([(0, len(steps) - 1)])
    while intervals:
        low, high = intervals.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield steps[middle]
            intervals += [(low, middle), (middle, high)]
