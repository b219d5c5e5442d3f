"""Run one of the benchmarks behind docs/performance.md: python benchmarks/run.py NAME [OPTIONS]."""

import argparse
import importlib
import os
import sys
from importlib.metadata import version

import typer

# Only the chosen module is imported, because some must set things up before torch loads.
MODULES = {
    "activations": "memory_activations",
    "agent": "cases.agent",
    "contention": "cases.contention",
    "dataset": "cases.dataset",
    "endurance": "cases.endurance",
    "growth": "cases.growth",
    "host": "cases.host",
    "holes": "cases.planted_holes",
    "hub": "cases.hub",
    "humaneval": "cases.humaneval",
    "judge": "cases.judge",
    "kernels": "cases.kernels",
    "overlap": "cases.overlap",
    "plan": "memory_plan",
    "programmatic": "cases.programmatic",
    "ranks": "cases.ranks",
    "search": "cases.search",
    "shards": "cases.shards",
    "structured": "cases.structured",
    "why": "cases.why",
    "workers": "cases.workers",
    "sync": "cases.sync",
}


def describe_machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{os.cpu_count()} cores at a load average of {os.getloadavg()[0]:.1f}; {libraries}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODULES)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="`NAME --help` lists them")
    arguments = parser.parse_args()
    print(describe_machine(), file=sys.stderr)
    app = typer.Typer(add_completion=False)
    app.command()(importlib.import_module(MODULES[arguments.name]).main)
    app(arguments.options, prog_name=f"run.py {arguments.name}")


if __name__ == "__main__":
    main()
