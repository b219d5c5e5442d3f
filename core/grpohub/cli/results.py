"""Showing a run's progress, and what training or evaluation found."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rich.progress
import tomli_w

from grpohub.app.progress import PlainProgress, Progress, number, with_error
from grpohub.app.result import Result, describe_best, name_to_use
from grpohub.cli import terminal
from grpohub.config.dicts import flatten
from grpohub.config.run_config import EnvSpec, RunConfig
from grpohub.evaluation.metrics import OPPONENT_STEP, WIN_RATE, Evaluation
from grpohub.registry.files import label_of
from grpohub.types.episode import Episode, assistant_indices, prompt_length
from grpohub.types.image_parts import with_placeholders
from grpohub.types.messages import MessageDict
from grpohub.types.tool_calls import as_text

SHOWN_CHARACTERS = 600
SHOWN_MESSAGES = 12


class _LineProgress(PlainProgress):
    def say(self, line: str) -> None:
        terminal.say_to_stderr(line)


class _BarProgress(_LineProgress):
    def __init__(self, bar: rich.progress.Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("loading", total=None)

    def start(self, title: str, steps: int, folder: Path, done: int) -> None:
        super().start(title, steps, folder, done)
        self._bar.update(self._task, total=steps, completed=done, description=f"{done}/{steps}")

    def show_step(self, step: int, status: str) -> None:
        self._bar.update(self._task, completed=step, description=f"{step}/{self.steps}  {status}")


@contextmanager
def progress() -> Iterator[Progress]:
    """A bar on a terminal, and plain lines anywhere else."""
    if not terminal.err.is_terminal:
        yield _LineProgress()
        return
    columns = rich.progress.BarColumn(None), rich.progress.TextColumn("{task.description}")
    with rich.progress.Progress(
        *columns, console=terminal.err, transient=True, refresh_per_second=2
    ) as bar:
        yield _BarProgress(bar)


def show_run(config: RunConfig, result: Result, supervised: bool) -> None:
    terminal.say()
    if result.before and result.after:
        for spec in config.envs:
            _show_change(spec, result.before, result.after)
    if (best := describe_best(result, config.settings.checkpoint.metric)) is not None:
        terminal.say(best)
    run = result.path
    terminal.say(f"The run is in {run}. Try next:")
    _suggest("report", run, "--out", run / "report.html")
    if supervised:
        _suggest("train", *_train_arguments(config), "--model", name_to_use(result))
    else:
        _suggest("why", run)
        sampling = ["--set", "eval.draws=4", "--set", "eval.temperature=1"]
        _suggest("eval", "--config", run / "config.toml", *sampling, "--model", name_to_use(result))


def _show_change(spec: EnvSpec, before: Evaluation, after: Evaluation) -> None:
    before = before.envs.get(spec.label, before)
    after = after.envs.get(spec.label, after)
    earlier = dict(scores(spec, before))
    later = dict(scores(spec, after))
    rows = [(name, earlier.get(name, "none"), score) for name, score in later.items()]
    title = f"{spec.label}, on {after.tasks} held-out tasks"
    terminal.section(title, [("", "before", "after"), *rows])
    if after.episodes:
        _show_episode(after.episodes[0])


def _suggest(*arguments: object) -> None:
    terminal.say(f"  grpohub {shlex.join(map(str, arguments))}", "bold")


def _train_arguments(config: RunConfig) -> Iterator[str]:
    """The arguments of `grpohub train` for the same environments and chat settings."""
    for spec in config.envs:
        name = spec.settings.environment
        argument = name if label_of(name) == spec.label else spec.label
        yield f"{argument}={spec.weight:g}" if config.is_mix else argument
    given = {key: config.request.values.get(key, {}) for key in ("env", "chat", "envs")}
    for key, value in flatten(given).items():
        yield "--set"
        yield f"{key}={_as_flag_value(value)}"


def _as_flag_value(value: Any) -> str:
    return value if isinstance(value, str) else _as_toml(value)


def _as_toml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    # tomli_w writes only whole files. Inside a list, it writes a table inline.
    text = tomli_w.dumps({"value": [value]})
    return text.removeprefix("value = [").removesuffix("]\n").strip(" ,\n")


def show_evaluation(config: RunConfig, evaluation: Evaluation) -> None:
    samples = f", {evaluation.draws} samples per task" if evaluation.draws > 1 else ""
    for spec in config.envs:
        env_evaluation = evaluation.envs.get(spec.label, evaluation)
        terminal.section(
            f"{spec.label}, on {env_evaluation.tasks} held-out tasks{samples}",
            scores(spec, env_evaluation),
        )
        _show_episode(env_evaluation.episodes[0])
    if len(config.envs) > 1:
        terminal.say(f"Reward of the mix: {with_error(evaluation.reward, evaluation.stderr)}")


def transcript(messages: Sequence[MessageDict]) -> list[tuple[str, str]]:
    """Rows of role and text, with the middle of long ones left out."""
    rows = [(m.role, _shortened(as_text(m))) for m in map(with_placeholders, messages)]
    if len(rows) > SHOWN_MESSAGES:
        half = SHOWN_MESSAGES // 2
        rows[half:-half] = [("", f"({len(rows) - SHOWN_MESSAGES} more messages)")]
    return rows


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    extra = len(text) - SHOWN_CHARACTERS
    return text if extra <= 0 else f"{text[:half]} ({extra:,} more characters) {text[-half:]}"


def scores(spec: EnvSpec, evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    yield "reward", with_error(evaluation.reward, evaluation.stderr)
    metrics = dict(evaluation.metrics)
    for label, mean in evaluation.rewards.items():
        name = f"  {label} (weight {spec.settings.rewards[label].weight:g})"
        if WIN_RATE + label in metrics:
            del metrics[WIN_RATE + label]
            metrics.pop(OPPONENT_STEP, None)
            step = evaluation.metrics.get(OPPONENT_STEP)
            name += ", win rate" + ("" if step is None else f" against step {step:.0f}")
        yield name, number(mean)
    if evaluation.draws > 1:
        yield f"best of {evaluation.draws}", number(evaluation.best_of_k)
    yield from ((name, number(mean)) for name, mean in metrics.items())
    if evaluation.unscored:
        yield "unscored episodes", str(evaluation.unscored)


def _show_episode(episode: Episode) -> None:
    title = f"A sample episode (reward {number(episode.reward)}, {episode.stop})"
    # The prompt's examples are left out, so that they cannot pass for the model's replies.
    messages = episode.messages
    length = prompt_length(episode)
    if examples := assistant_indices(messages[:length]):
        messages = messages[examples[-1] + 1 :]
    terminal.section(title, transcript(messages))
