"""Follow a tiny model's memory over a long run, and time the report on that run."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import psutil
import transformers
import typer

from compare import MODEL
from grpohub.app.progress import Progress
from grpohub.app.run import Run
from grpohub.config.plan import gather

SETTINGS = {
    "device": "cpu",
    "batch.drop": False,
    "optimizer.lr": 1e-4,
    "sampling.lag": 2,
    "kl.weight": 0.01,
    "eval.every": 50,
}


def save_tiny_model(folder: Path) -> None:
    """Random weights, and a small vocabulary under the real model's chat template."""
    real = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer = real.train_new_from_iterator([real.chat_template, "up down left right Goal"], 400)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main(steps: Annotated[int, typer.Option(min=10)] = 1000) -> None:
    resident: list[float] = []

    class Gauge(Progress):
        def step(self, metrics: dict[str, Any]) -> None:
            resident.append(psutil.Process().memory_info().rss / 1e6)

    with tempfile.TemporaryDirectory() as scratch:
        model, run, page = (Path(scratch, name) for name in ("model", "run", "report.html"))
        save_tiny_model(model)
        given = gather(settings=SETTINGS, model=str(model), steps=steps)
        Run("train", [("reverse-text", None)], given, run).run(Gauge())
        tenths = [resident[n * steps // 10 : (n + 1) * steps // 10] for n in range(10)]
        means = [statistics.fmean(tenth) for tenth in tenths]
        print("resident MB in each tenth of the run:", *(f"{mean:.0f}" for mean in means))
        print(f"the last over the second: {means[-1] / means[1]:.3f}x")
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "grpohub", "report", run, "--out", page], check=True)
        print(f"report: {time.perf_counter() - began:.1f} s, {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    typer.run(main)
