"""The commands `list`, `info`, `new`, `check` and `play`, for work on environments."""

from pathlib import Path
from typing import Annotated

import typer

from grpohub.cli import terminal
from grpohub.cli.options import Config, EnvName, Json, Rewards, Seed, Sets


def list_parts(
    as_json: Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="Import every part; exit 1 if one is broken.")
    ] = False,
) -> None:
    """List the installed environments, rewards and other parts."""
    from grpohub.cli import listing

    with terminal.stdout_reserved():
        catalogue = listing.catalogue(check)
    if as_json:
        terminal.print_json(catalogue)
    else:
        listing.show(catalogue)
    if check and listing.has_faults(catalogue):
        raise typer.Exit(1)


def info(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An environment or another part.")],
    sets: Sets = None,
) -> None:
    """Describe an environment (options, rewards, a sample task) or another part."""
    from grpohub.app.arguments import command_request
    from grpohub.cli import describing

    if kinds := describing.other_kinds(name):
        describing.show_parts(name, kinds)
    else:
        describing.show_env(name, command_request(name, sets=sets))


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As in word-count.")],
    kind: Annotated[
        str,
        typer.Option(
            "--kind", metavar="KIND", help="single-turn, multi-turn, tools, agent or reward."
        ),
    ] = "single-turn",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder; by default NAME.")
    ] = None,
) -> None:
    """Write a plugin package that installs, passes its test and trains as it is."""
    from grpohub.tools.new.writing import write_package

    folder = (out or Path(name)).expanduser()
    terminal.say("\n".join(map(str, write_package(name, kind, folder))))
    terminal.say(f"Its README says what comes next, in {folder}: pip install --editable .")


def check(
    env: EnvName = None,
    config: Config = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME|DIR|RUN", help="Also see whether this model can learn from it."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --model, write each task's difficulty here."),
    ] = None,
    seed: Seed = None,
    rewards: Rewards = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Check that an environment is correct and resists reward hacking. Exit 1 on a fault."""
    from grpohub.app.arguments import command_request
    from grpohub.cli import verdicts
    from grpohub.config.resolve import resolve_one
    from grpohub.tools.check.running import run_check

    if out is not None:
        out = out.expanduser()
        verdicts.check_out(out, model)
    with terminal.stdout_reserved():
        request = command_request(env, config, rewards, sets, model=model, seed=seed)
        verdict = run_check(resolve_one(request), model)
    if as_json:
        terminal.print_json(verdicts.as_json(verdict))
    else:
        verdicts.show(verdict)
    if out is not None and verdict.learnability:
        verdicts.write_difficulty(verdict.learnability, out)
    raise typer.Exit(bool(verdict.faults))


def play(
    env: EnvName = None,
    task: Annotated[
        str | None, typer.Option(metavar="ID", help="A task's id; by default the seed picks one.")
    ] = None,
    config: Config = None,
    seed: Seed = None,
    rewards: Rewards = None,
    sets: Sets = None,
) -> None:
    """Run one episode in which you type the replies, and see its rewards."""
    from grpohub.app.arguments import command_request
    from grpohub.cli import human
    from grpohub.config.resolve import resolve_one

    request = command_request(env, config, rewards, sets, seed=seed)
    (spec,) = resolve_one(request).envs
    human.play(spec, task)
