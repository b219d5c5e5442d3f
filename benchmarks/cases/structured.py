"""What structured output adds to a training step, beside the same prompts with free replies."""

import json
import ssl
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import openai
import pydantic
import transformers
import typer

import grpohub as gh
from measuring import MODEL, print_table
from random_models import save_tiny_llama

SETTINGS = {"batch": {"prompts": 4, "group_size": 8}, "sampling.max_tokens": 64, "eval.every": 0}
TLS = ssl.create_default_context()


class Review(pydantic.BaseModel, extra="forbid"):
    mood: Literal["good", "bad"]
    stars: int = pydantic.Field(ge=1, le=5)
    text: str


class Reviews(pydantic.BaseModel, extra="forbid"):
    # So many never fit, so a constrained reply is at least as long as a free one.
    reviews: list[Review] = pydantic.Field(min_length=20)


SCHEMA = Reviews.model_json_schema()


class Free(gh.AgentEnv):
    rewards = {"noise": 1.0}

    def tasks(self, split: str) -> list[gh.Task]:
        return [gh.Task(f"{split}{n}", f"Write 20 reviews of hotel {n}.") for n in range(64)]

    def fields(self) -> dict[str, Any]:
        prompt = f"{self.task.prompt}\n\nAnswer in JSON with this schema: {json.dumps(SCHEMA)}"
        return {"messages": [{"role": "user", "content": prompt}]}

    async def run(self, policy: gh.Endpoint) -> None:
        http = openai.DefaultAsyncHttpxClient(verify=TLS)
        client = openai.AsyncOpenAI(
            base_url=policy.base_url, api_key=policy.api_key, http_client=http
        )
        async with client:
            await client.chat.completions.create(model=policy.model, **self.fields())


class Constrained(Free):
    def fields(self) -> dict[str, Any]:
        schema = {"name": "Reviews", "schema": SCHEMA, "strict": True}
        return {
            "messages": [{"role": "user", "content": self.task.prompt}],
            "response_format": {"type": "json_schema", "json_schema": schema},
        }


def save_wide_llama(folder: Path, tokenizer_of: str) -> None:
    """A tiny model with a real vocabulary, in which the masks are the largest share of the work."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_of)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(env: type[Free], model: str, steps: int) -> list[dict[str, Any]]:
    """The metrics of each step but the first, which warms up."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        result = gh.train(env, model=model, steps=steps + 1, out=out, settings=SETTINGS, quiet=True)
    return [line for line in result.metrics if "time/learn" in line][1:]


def compare(name: str, model: str, steps: int) -> dict[str, str]:
    lines: dict[type[Free], list[dict[str, Any]]] = {Free: [], Constrained: []}
    for env in (Free, Constrained, Constrained, Free):
        lines[env] += train(env, model, steps)
    free, constrained = (
        statistics.median(line["time/rollout"] + line["time/learn"] for line in found)
        for found in lines.values()
    )
    return {
        "model": name,
        "free, s/step": f"{free:.2f}",
        "constrained, s/step": f"{constrained:.2f}",
        "ratio": f"{constrained / free:.2f}x",
        "largest KL": f"{max(line['staleness/kl'] for line in lines[Constrained]):.0e}",
    }


def main(
    steps: Annotated[int, typer.Option()] = 3, model: Annotated[str, typer.Option()] = MODEL
) -> None:
    """Print the step times of two tiny random models and of a real one."""
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_llama(Path(folder, "tiny"), model)
        save_wide_llama(Path(folder, "wide"), model)
        rows = [
            compare("tiny, 400 tokens", f"{folder}/tiny", 3 * steps),
            compare("tiny, the real vocabulary", f"{folder}/wide", 3 * steps),
            compare(model, model, steps),
        ]
    print_table(rows)
