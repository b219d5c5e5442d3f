"""The command `eval`."""

from typing import Annotated

import typer

from grpohub.api.errors import RunError, UsageError
from grpohub.cli import terminal
from grpohub.cli.options import Config, Envs, Json, Model, Rewards, Seed, Sets, read_given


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
    as_json: Json = False,
) -> None:
    """Score a model on an environment's held-out tasks."""
    from grpohub.cli import results
    from grpohub.evaluation.evaluator import run_evaluation
    from grpohub.evaluation.metrics import as_json as json_of
    from grpohub.settings.mix import make_mix, read_arguments

    if solve and model is not None:
        raise UsageError("give --model or --solve, not both.")
    with terminal.stdout_reserved():
        given = read_given(config, rewards, sets, model=model, seed=seed)
        mix = make_mix(read_arguments(envs or ()), given, others_allowed=True)
        evaluation = run_evaluation(mix, solve, url)
    if as_json:
        terminal.print_json(json_of(evaluation))
    else:
        results.show_evaluation(mix, evaluation)
    if evaluation.reward is None:
        cause = next(episode.error for episode in evaluation.episodes if episode.error)
        raise RunError(f"no episode could be scored. The first cause: {cause}")
