"""Trains in three ways, alone or under torchrun, and writes what each process did to a file."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import openai

import grpohub as gh
import letters
from grpohub.backends.local.sampling.engine import Engine
from grpohub.model.trainable import TrainableModel

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2, 3]}}, "required": ["a"]}


class Constrained(gh.AgentEnv):
    """One reply under a schema, and one that a stop string ends."""

    rewards = {"picked": gh.Reward(lambda episode: json.loads(episode.reply)["a"])}

    def tasks(self, split):
        return [gh.Task(f"{split}{n}", f"pick {n}") for n in range(16)]

    def run(self, policy):
        client = openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key)
        ask = {"model": "policy", "messages": [{"role": "user", "content": self.task.prompt}]}
        schema = {"name": "pick", "schema": SCHEMA | {"additionalProperties": False}}
        form = {"type": "json_schema", "json_schema": schema}
        picked = client.chat.completions.create(**ask, response_format=form)
        client.chat.completions.create(**ask, stop=list("aeio"))
        return picked.choices[0].message.content


def counted(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


if __name__ == "__main__":
    model, teacher, out = sys.argv[1:]
    common = {"device": "cpu", "eval.every": 0, "batch.group_size": 4}
    runs = {
        "teacher": (letters.Letters, {"teacher.model": teacher}),
        "agent": (Constrained, {"sampling.max_tokens": 40}),
        "overlap": (letters.Letters, {"sampling.overlap": True, "sampling.max_kl": 9}),
    }
    counts = {}
    for name, (env, settings) in runs.items():
        with counted(Engine, "add") as add, counted(TrainableModel, "place") as place:
            gh.train(env, model=model, steps=2, out=f"{out}/{name}", settings=common | settings)
        rows = sum(len(call.args[1]) for call in add.call_args_list)
        counts[name] = {"replies": rows, "models": place.call_count}
    Path(f"{out}-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(counts))
