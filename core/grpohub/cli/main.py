"""The command line's entry point, and its commands in the order that the help shows them."""

import sys
from collections.abc import Callable

import typer

from grpohub.cli import terminal
from grpohub.cli.commands import evaluating, parts, planning, runs, training
from grpohub.cli.repeated_options import CheckedCommand
from grpohub.cli.shutdown import register_exit_hooks
from grpohub.errors import RunError, UsageError

app = typer.Typer(
    help="Train language models with GRPO on any installed environment.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "list": parts.list_parts,
    "info": parts.info,
    "new": parts.new,
    "check": parts.check,
    "plan": planning.plan,
    "train": training.train,
    "sft": training.sft,
    "study": training.study,
    "play": parts.play,
    "eval": evaluating.evaluate,
    "compare": evaluating.compare,
    "report": runs.report,
    "why": runs.why,
    "export": runs.export,
}
for name, function in COMMANDS.items():
    app.command(name, cls=CheckedCommand)(function)


def main() -> None:
    """Run the CLI. A usage error exits with 2 and a stopped run with 1, each with one message."""
    terminal.set_up()
    register_exit_hooks()
    try:
        app(prog_name="grpohub")
    except (UsageError, RunError) as error:
        terminal.say_to_stderr(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
