"""The commands `train`, `sft` and `study`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from grpohub.cli import terminal
from grpohub.cli.options import (
    Config,
    Envs,
    Epochs,
    FromStep,
    Json,
    Model,
    Out,
    Resume,
    Rewards,
    Seed,
    Sets,
    Steps,
    Trackers,
)

if TYPE_CHECKING:
    from grpohub.config.request import RunRequest


def train(
    envs: Envs = None,
    config: Config = None,
    preset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="grpo, dr-grpo, dapo, gspo, cispo, nsr or tailrl."),
    ] = None,
    model: Model = None,
    steps: Steps = None,
    epochs: Epochs = None,
    seed: Seed = None,
    out: Out = None,
    rewards: Rewards = None,
    sets: Sets = None,
    trackers: Trackers = None,
    resume: Resume = False,
    from_step: FromStep = None,
) -> None:
    """Train a model on an environment, or on a mix of them."""
    from grpohub.app.arguments import command_request

    request = command_request(
        envs,
        config,
        rewards,
        sets,
        model=model,
        steps=steps,
        epochs=epochs,
        seed=seed,
        preset=preset,
    )
    _run("train", request, trackers, out, resume, from_step)


def sft(
    envs: Envs = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Conversations to learn, in place of `solve`."),
    ] = None,
    config: Config = None,
    model: Model = None,
    steps: Steps = None,
    epochs: Epochs = None,
    seed: Seed = None,
    out: Out = None,
    sets: Sets = None,
    trackers: Trackers = None,
    resume: Resume = False,
    from_step: FromStep = None,
) -> None:
    """Supervised fine-tuning (SFT) on episodes from the environment's `solve`, or on a file."""
    from grpohub.app.arguments import command_request

    table = None if data is None else {"data": data}
    request = command_request(
        envs, config, None, sets, model=model, steps=steps, epochs=epochs, seed=seed, sft=table
    )
    _run("sft", request, trackers, out, resume, from_step)


def study(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The study, as TOML.")],
    model: Model = None,
    steps: Steps = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default in runs/, named as FILE is.")
    ] = None,
    sets: Sets = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the study in --out, keeping finished runs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compare settings over several seeds, and give a table, a verdict and a report."""
    from grpohub.app.arguments import command_request
    from grpohub.backends.ranks import is_worker_rank
    from grpohub.backends.worker_ranks import serve_several_runs
    from grpohub.cli import outcomes, results
    from grpohub.tools.study.running import run_study

    if is_worker_rank():
        serve_several_runs()
        return
    flags = command_request(sets=sets, model=model, steps=steps)
    out = (out or Path("runs", file.stem)).expanduser()
    with terminal.stdout_reserved():
        outcome = run_study(file, flags, out, resume, results.progress)
    if as_json:
        terminal.print_json(outcome.as_json())
    else:
        outcomes.show(outcome, out)
    raise typer.Exit(bool(outcome.stopped))


def _run(
    command: str,
    request: "RunRequest",
    trackers: list[str] | None,
    out: Path | None,
    resume: bool,
    from_step: int | None,
) -> None:
    from grpohub.app.run import Run
    from grpohub.backends.ranks import is_worker_rank
    from grpohub.backends.worker_ranks import serve_rank_zero
    from grpohub.cli import results
    from grpohub.config.dicts import merge

    if is_worker_rank():
        serve_rank_zero()
        return
    if trackers:
        tables: dict[str, Any] = {"trackers": {name: {} for name in trackers}}
        request = dataclasses.replace(request, file=merge(tables, request.file))
    run = Run(command, request, out, resume, from_step)
    with results.progress() as progress:
        result = run.run(progress)
    results.show_run(run.config, result, command == "sft")
