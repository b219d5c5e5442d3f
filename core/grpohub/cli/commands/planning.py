"""The command `plan`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from grpohub.cli import terminal
from grpohub.cli.options import Config, Envs, Json, Model, Rewards, Sets


def plan(
    envs: Envs = None,
    config: Config = None,
    preset: Annotated[str | None, typer.Option(metavar="NAME", help="As for `train`.")] = None,
    model: Model = None,
    rewards: Rewards = None,
    sets: Sets = None,
    gpu_gb: Annotated[
        float | None,
        typer.Option(metavar="N", help="Plan for a CUDA card of this size, not for this machine."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate the memory that `train` would need, from the model's config alone."""
    from grpohub.app.arguments import command_request
    from grpohub.config.resolve import resolve
    from grpohub.rollout.environments import closing

    with terminal.stdout_reserved():
        request = command_request(envs, config, rewards, sets, model=model, preset=preset)
        run_config = resolve(request)
        with closing(*run_config.envs), _without_garbage_collection():
            from grpohub.cli import memory_plans
            from grpohub.memory.advice import advise
            from grpohub.memory.planner import make_planner

            planner = make_planner(run_config, gpu_gb)
            estimate = planner.estimate()
            advice = None if estimate.fits else advise(planner)
    if as_json:
        terminal.print_json(memory_plans.as_json(planner, estimate, advice))
    else:
        memory_plans.show(
            f"{run_config.settings.model} on {run_config.label}", planner, estimate, advice
        )


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Most of a plan's time goes to imports, which the collector slows and frees nothing of."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
