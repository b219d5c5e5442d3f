"""The commands and their arguments. Each imports its work when it runs, so help is instant."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from grpohub.api.errors import RunError, UsageError
from grpohub.cli import terminal

if TYPE_CHECKING:
    from grpohub.settings.layers import Given

app = typer.Typer(
    help="Train language models with GRPO on any installed environment.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

EnvName = Annotated[
    str | None,
    typer.Argument(metavar="ENV", help="A name from `grpohub list`, or path/to/file.py:Class."),
]
Envs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ENV[=WEIGHT]...",
        help="A name from `grpohub list`, or path/to/file.py:Class. Several make a mix.",
    ),
]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file of settings.")]
Model = Annotated[
    str | None,
    typer.Option(metavar="NAME|DIR|RUN", help="A hub model, a model plugin, a folder or a run."),
]
Steps = Annotated[int | None, typer.Option(metavar="N", help="Training steps, one batch each.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder; by default a new one in runs/.")
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The seed of all randomness.")]
Rewards = Annotated[
    list[str] | None,
    typer.Option(
        "--reward", metavar="NAME[=WEIGHT]", help="Replaces the environment's rewards. Repeatable."
    ),
]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting, as batch.prompts=8. Repeatable."),
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Resume the run in --out, from its newest checkpoint.")
]
Trackers = Annotated[
    list[str] | None,
    typer.Option("--tracker", metavar="NAME", help="tensorboard, wandb or a plugin. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


@app.command("list")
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
    (terminal.print_json if as_json else listing.show)(catalogue)
    if check and listing.has_faults(catalogue):
        raise typer.Exit(1)


@app.command()
def info(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An environment or another part.")],
    sets: Sets = None,
) -> None:
    """Describe an environment (options, rewards, a sample task) or another part."""
    from grpohub.cli import describing

    if kinds := describing.other_kinds(name):
        describing.show_parts(name, kinds)
    else:
        describing.show_env(name, _given(None, None, sets))


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As in word-count.")],
    kind: Annotated[
        str,
        typer.Option("--kind", metavar="KIND", help="single-turn, multi-turn, tools or reward."),
    ] = "single-turn",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder; by default NAME.")
    ] = None,
) -> None:
    """Write a plugin package that installs, passes its test and trains as it is."""
    from grpohub.scaffold.writing import write_package

    folder = (out or Path(name)).expanduser()
    terminal.say("\n".join(map(str, write_package(name, kind, folder))))
    terminal.say(f"Its README says what comes next, in {folder}: pip install --editable .")


@app.command()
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
    from grpohub.checking.running import run_check
    from grpohub.cli import verdicts
    from grpohub.settings.mix import make_one

    if out is not None:
        verdicts.check_out(out := out.expanduser(), model)
    with terminal.stdout_reserved():
        plan = make_one(env, _given(config, rewards, sets, model=model, seed=seed))
        verdict = run_check(plan, model)
    terminal.print_json(verdicts.as_json(verdict)) if as_json else verdicts.show(verdict)
    if out is not None and verdict.learnability:
        verdicts.write_difficulty(verdict.learnability, out)
    raise typer.Exit(bool(verdict.faults))


@app.command()
def train(
    envs: Envs = None,
    config: Config = None,
    preset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="grpo, dr-grpo, dapo, gspo, cispo, nsr or tailrl."),
    ] = None,
    model: Model = None,
    steps: Steps = None,
    seed: Seed = None,
    out: Out = None,
    rewards: Rewards = None,
    sets: Sets = None,
    trackers: Trackers = None,
    resume: Resume = False,
) -> None:
    """Train a model on an environment, or on a mix of them."""
    given = _given(config, rewards, sets, model=model, steps=steps, seed=seed, preset=preset)
    _run("train", envs, given, trackers, out, resume)


@app.command()
def sft(
    envs: Envs = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Conversations in JSON Lines, in place of `solve`."),
    ] = None,
    config: Config = None,
    model: Model = None,
    steps: Steps = None,
    seed: Seed = None,
    out: Out = None,
    sets: Sets = None,
    trackers: Trackers = None,
    resume: Resume = False,
) -> None:
    """Supervised fine-tuning (SFT) on episodes from the environment's `solve`, or on a file."""
    table = None if data is None else {"data": data}
    given = _given(config, None, sets, model=model, steps=steps, seed=seed, sft=table)
    _run("sft", envs, given, trackers, out, resume)


@app.command()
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
    from grpohub.cli import outcomes, results
    from grpohub.learning.distributed import serve_several_runs
    from grpohub.learning.ranks import is_worker_rank
    from grpohub.studies.running import run_study

    if is_worker_rank():
        serve_several_runs()
        return
    flags = _given(None, None, sets, model=model, steps=steps)
    out = (out or Path("runs", file.stem)).expanduser()
    with terminal.stdout_reserved():
        outcome = run_study(file, flags, out, resume, results.progress)
    terminal.print_json(outcome.as_json()) if as_json else outcomes.show(outcome, out)
    raise typer.Exit(bool(outcome.stopped))


@app.command()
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
    from grpohub.cli import human
    from grpohub.settings.mix import make_one

    human.play(make_one(env, _given(config, rewards, sets, seed=seed)), task)


@app.command("eval")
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
        given = _given(config, rewards, sets, model=model, seed=seed)
        mix = make_mix(read_arguments(envs or ()), given, others_allowed=True)
        evaluation = run_evaluation(mix, solve, url)
    if as_json:
        terminal.print_json(json_of(evaluation))
    else:
        results.show_evaluation(mix, evaluation)
    if evaluation.reward is None:
        cause = next(episode.error for episode in evaluation.episodes if episode.error)
        raise RunError(f"no episode could be scored. The first cause: {cause}")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished or running.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file.")] = Path("report.html"),
) -> None:
    """Write one HTML file with the curves and episodes of some runs. It works offline."""
    from grpohub.report.page import write_report

    write_report(runs, out)
    terminal.say(f"The report is in {out}.")


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, or one of its checkpoints.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a run's merged weights, tokenizer and model card, for transformers and vLLM."""
    from grpohub.export import export as export_run

    terminal.say(f"{export_run(run, out)} is exported to {out}.")


def _run(
    command: str,
    envs: list[str] | None,
    given: "Given",
    trackers: list[str] | None,
    out: Path | None,
    resume: bool,
) -> None:
    from grpohub.cli import results
    from grpohub.entrypoints.run import Run
    from grpohub.learning.distributed import serve_rank_zero
    from grpohub.learning.ranks import is_worker_rank
    from grpohub.settings.layers import merge
    from grpohub.settings.mix import read_arguments

    if is_worker_rank():
        serve_rank_zero()
        return
    if trackers:
        tables = {"trackers": {name: dict[str, Any]() for name in trackers}}
        given = dataclasses.replace(given, values=merge(tables, given.values))
    start = Run(command, read_arguments(envs or ()), given, out, resume)
    with results.progress() as progress:
        result = start.run(progress)
    results.show_run(start.mix, result, command == "sft")


def _given(
    config: Path | None, rewards: list[str] | None, sets: list[str] | None, **flags: Any
) -> "Given":
    from grpohub.settings.layers import read_flags
    from grpohub.settings.plan import gather

    return gather(config, rewards or (), *read_flags(sets or ()), **flags)


def main() -> None:
    """Run the CLI. A usage error exits with 2 and a stopped run with 1, each with one message."""
    terminal.set_up()
    try:
        app(prog_name="grpohub")
    except (UsageError, RunError) as error:
        terminal.say_to_stderr(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
