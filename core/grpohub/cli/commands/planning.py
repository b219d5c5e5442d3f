"""The command `plan`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from grpohub.cli import terminal
from grpohub.cli.options import Config, Envs, Json, Model, Rewards, Sets
from grpohub.errors import UsageError

MAX_GPUS = 128


def plan(
    envs: Envs = None,
    config: Config = None,
    preset: Annotated[str | None, typer.Option(metavar="NAME", help="As for `train`.")] = None,
    model: Model = None,
    rewards: Rewards = None,
    sets: Sets = None,
    gpu_gb: Annotated[
        float | None,
        typer.Option(metavar="N", help="Plan for CUDA cards of this size, not for this machine."),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_GPUS, help="Choose a layout for N cards."),
    ] = None,
    nodes: Annotated[
        int, typer.Option(metavar="M", min=1, help="The machines, each with --gpus cards.")
    ] = 1,
    as_json: Json = False,
) -> None:
    """Estimate the memory that `train` would need, choose a layout, and give the command."""
    from grpohub.app.arguments import command_request
    from grpohub.config.resolve import resolve
    from grpohub.rollout.environments import closing

    if nodes > 1 and gpus is None:
        raise UsageError(
            f"--nodes needs the cards of each machine, as in --gpus 8 --nodes {nodes}."
        )
    options = [("--config", config), ("--preset", preset), ("--model", model)]
    options += [("--reward", reward) for reward in rewards or ()]
    options += [("--set", setting) for setting in sets or ()]
    arguments = [*(envs or ()), *(str(word) for pair in options if pair[1] for word in pair)]
    with terminal.stdout_reserved():
        request = command_request(envs, config, rewards, sets, model=model, preset=preset)
        run_config = resolve(request)
        with closing(*run_config.envs), _without_garbage_collection():
            from grpohub.cli import memory_plans
            from grpohub.memory.plan import make_plan

            found = make_plan(run_config, arguments, gpu_gb, gpus, nodes)
    if as_json:
        terminal.print_json(memory_plans.as_json(found))
    else:
        memory_plans.show(f"{run_config.settings.model} on {run_config.label}", found)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Most of a plan's time goes to imports, which the collector slows and frees nothing of."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
