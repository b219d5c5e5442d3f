"""What it costs to train reverse-text as an agent over HTTP, with a new client for each episode."""

import ssl
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, Any

import openai
import typer

import grpohub as gh
from grpohub_reverse_text.env import ReverseText
from measuring import MODEL, print_table

WORKLOAD = {
    "env": {"favour_long": False, "length_reward": False},
    "rewards.exact-match.weight": 0.0,
    "batch": {"prompts": 4, "group_size": 8},
    "algorithm.advantage": "grpo",
    "optimizer": {"lr": 7e-4, "warmup": 5, "schedule": "constant"},
}
"""The workload is fixed, so that figures stay comparable when the environment is tuned."""


class OverHttp(gh.AgentEnv):
    tls: ssl.SSLContext | None = None
    """Without one, each new client loads the system's certificates."""

    async def run(self, policy: gh.Endpoint) -> None:
        messages: Any = [{"role": "user", "content": self.task.prompt}]
        http = openai.DefaultAsyncHttpxClient(verify=self.tls or True)
        client = openai.AsyncOpenAI(
            base_url=policy.base_url, api_key=policy.api_key, http_client=http
        )
        async with client:
            await client.chat.completions.create(model=policy.model, messages=messages)


class WithSharedTls(OverHttp):
    tls = ssl.create_default_context()


def train(bases: tuple[type, ...], model: str, steps: int) -> tuple[float, str]:
    """The median time of a step, and the held-out reward before and after."""
    # Tasks and seeds derive from the class's name, so all forms get the same.
    env = type("Reverse", bases, {})
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        settings = {**WORKLOAD, "eval.every": steps}
        result = gh.train(env, model=model, steps=steps, out=out, settings=settings, quiet=True)
    assert result.before is not None and result.after is not None
    lines = [line for line in result.metrics if "time/learn" in line]
    seconds = statistics.median(line["time/rollout"] + line["time/learn"] for line in lines)
    return seconds, f"{result.before.reward:.3f} to {result.after.reward:.3f}"


def main(
    steps: Annotated[int, typer.Option()] = 10, model: Annotated[str, typer.Option()] = MODEL
) -> None:
    """Print each form's step time and held-out reward."""
    forms = {
        "plain": (ReverseText,),
        "agent, one TLS context": (WithSharedTls, ReverseText),
        "agent, default clients": (OverHttp, ReverseText),
    }
    results = {name: train(bases, model, steps) for name, bases in forms.items()}
    plain_seconds, _ = results["plain"]
    print_table(
        [
            {
                "environment": name,
                "s/step": f"{seconds:.2f}",
                "ratio": f"{seconds / plain_seconds:.2f}x",
                "held-out reward": reward,
            }
            for name, (seconds, reward) in results.items()
        ]
    )
