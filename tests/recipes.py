"""The full-size recipes, and the flags that put a tiny model and a few tasks in their place."""

import json
from pathlib import Path

import corpora
import templates
import tiny

FOLDER = Path(__file__).parents[1] / "docs/recipes"
MATH = FOLDER / "dataset-qwen3-8b.toml"
SEARCH = FOLDER / "sec-search-qwen3.6-35b-a3b.toml"
# A random model earns nothing, so only noise gives it something to learn from.
_SMALL = ["device=cpu", "batch.prompts=4", "batch.group_size=2", "sampling.max_tokens=4"]
_SMALL += ["eval.tasks=1", "rewards.noise.std=0.1"]


def math_tasks():
    """A dataset with the subset and the columns of the recipe's own."""
    rows = []
    for number in range(100):
        prompt = f"What is {number} + {number}?"
        row = {"prompt": prompt, "solution": str(2 * number), "data_source": "math_dapo"}
        row |= {"source_prompt": [{"role": "user", "content": prompt}], "ability": "MATH"}
        rows.append(row | {"reward_model": {"ground_truth": row["solution"], "style": "rule"}})
    corpora.jsonl(Path("math/en/train.jsonl"), rows)
    configs = [{"config_name": "en", "data_files": "en/train.jsonl"}]
    Path("math/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return "--set=env.path=math"


def search_tasks():
    return f"--set=env.corpus={corpora.prepared().absolute()}"


def tiny_math():
    return [_model("qwen3"), math_tasks(), *(f"--set={setting}" for setting in _SMALL)]


def tiny_search():
    """Its model is dense, since the tests' vLLM ignores the adapters of Qwen3.6."""
    settings = [*_SMALL, "rollout.max_turns=2", "vllm.devices=[]"]
    return [_model("qwen3_6"), search_tasks(), *(f"--set={setting}" for setting in settings)]


def _model(template):
    tokenizer = templates.tokenizer_of(template)
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 16384, "head_dim": 32}
    tiny.save_model("qwen3", "model", **shape)
    tokenizer.save_pretrained("model")
    return f"--model={Path('model').absolute()}"
