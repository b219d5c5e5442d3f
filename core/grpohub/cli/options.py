"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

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
    typer.Option(
        metavar="NAME|DIR|RUN",
        help="A hub model, a model plugin, a folder, a run, RUN:best or RUN:STEP.",
    ),
]
Steps = Annotated[int | None, typer.Option(metavar="N", help="Training steps, one batch each.")]
Epochs = Annotated[
    float | None, typer.Option(metavar="N", help="Passes over the tasks, in place of --steps.")
]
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
FromStep = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="With --resume: go back to step N, and set the later ones aside."
    ),
]
Trackers = Annotated[
    list[str] | None,
    typer.Option("--tracker", metavar="NAME", help="tensorboard, wandb or a plugin. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
