"""The commands `eval` and `compare`."""

from pathlib import Path
from typing import Annotated

import typer

from grpohub.cli import terminal
from grpohub.cli.options import Config, Envs, Json, Model, Rewards, Seed, Sets
from grpohub.errors import RunError, UsageError

Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A new or empty folder for the episodes and the scores."),
]


def evaluate(
    envs: Envs = None,
    config: Config = None,
    model: Model = None,
    solve: Annotated[
        bool, typer.Option("--solve", help="Evaluate the environment's `solve`, not a model.")
    ] = False,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help="An OpenAI-compatible endpoint that has --model."
        ),
    ] = None,
    seed: Seed = None,
    rewards: Rewards = None,
    sets: Sets = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Score a model on an environment's held-out tasks."""
    from grpohub.app.arguments import command_request
    from grpohub.cli import results
    from grpohub.config.resolve import resolve
    from grpohub.evaluation.metrics import as_json as json_of
    from grpohub.evaluation.standalone import run_evaluation

    if solve and model is not None:
        raise UsageError("give --model or --solve, not both.")
    out = out and out.expanduser()
    with terminal.stdout_reserved():
        request = command_request(envs, config, rewards, sets, model=model, seed=seed)
        run_config = resolve(request, may_pick=True)
        evaluation = run_evaluation(run_config, solve, url, out)
    if as_json:
        terminal.print_json(json_of(evaluation))
    else:
        results.show_evaluation(run_config, evaluation)
    _tell_of_folder(out)
    if evaluation.reward is None:
        cause = next(episode.error for episode in evaluation.episodes if episode.error)
        raise RunError(f"no episode could be scored. The first cause: {cause}")


def compare(
    envs: Envs = None,
    config: Config = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="NAME|DIR|RUN", help="Give it twice: first A, then B."),
    ] = None,
    urls: Annotated[
        list[str] | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="An OpenAI-compatible endpoint that has both models. Or give it twice, for A and "
            "for B, with `local` for a model that is loaded here.",
        ),
    ] = None,
    key_variables: Annotated[
        list[str] | None,
        typer.Option(
            "--key-variable",
            metavar="NAME",
            help="The environment variable that holds the key, once for each --url.",
        ),
    ] = None,
    seed: Seed = None,
    rewards: Rewards = None,
    sets: Sets = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Tell whether model B is better than model A, on the same held-out tasks and seeds."""
    from grpohub.app.arguments import command_request
    from grpohub.cli import comparisons
    from grpohub.config.resolve import resolve
    from grpohub.evaluation.comparison import run_comparison

    out = out and out.expanduser()
    with terminal.stdout_reserved():
        request = command_request(envs, config, rewards, sets, seed=seed)
        run_config = resolve(request, may_pick=True)
        comparison = run_comparison(run_config, models or (), urls or (), out, key_variables or ())
    if as_json:
        terminal.print_json(comparison.as_json())
    else:
        comparisons.show(run_config, comparison, models or ())
    _tell_of_folder(out)
    if comparison.overall.difference is None:
        episodes = (*comparison.a.evaluation.episodes, *comparison.b.evaluation.episodes)
        cause = next(episode.error for episode in episodes if episode.reward is None)
        where = " of one environment" if run_config.is_mix else ""
        raise RunError(f"no task{where} could be scored for both models. The first cause: {cause}")


def _tell_of_folder(out: Path | None) -> None:
    if out is not None:
        terminal.say_to_stderr(f"The episodes and scores are in {out}.")
