"""Under torchrun: how far the ranks' gradient is from one process's, if only one has pictures."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import grpohub as gh
import tiny
from grpohub.algorithm.objective import Objective
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.learning.shards import Fsdp
from vision_episodes import TEXT_ONLY, TURNS, scripted


def compare(folders, name, rank, precision):
    whole = tiny.load_policy(name, folders.get, rank, precision=precision)
    if precision == "bfloat16" and not rank:
        # FSDP also rounds the trainable norms and embeddings, which autocast leaves in float32.
        for parameter in whole.trainable.values():
            parameter.data = parameter.data.bfloat16()
    sharded = tiny.load_policy(name, folders.get, rank, precision=precision)
    shards = Fsdp(sharded.model, sharded.placement)
    groups = [[scripted(whole, TURNS)], [scripted(whole, 3 * TEXT_ONLY, advantage=-0.5)]]
    loss = gh.get_loss("cispo")
    tiny.accumulator(whole.network, loss, 1.0, 1).backward(groups)
    runner = LogprobRunner(sharded.network, 1.0, 1, True, shards)
    GradientAccumulator(runner, Objective(loss), "token").backward(groups)
    found = torch.cat([shards.whole(p.grad).flatten() for p in sharded.trainable.values()])
    return {
        "case": f"{name}, rank {rank}",
        "precision": precision,
        "gradient": tiny.relative_error(found, tiny.take_gradient(whole).float()),
        "encoded": shards.gather(len(sharded.image_encoder._encoded)),
    }


if __name__ == "__main__":
    folders = json.loads(sys.argv[1])
    dist.init_process_group("gloo")
    rows = [
        compare(folders, name, rank, precision)
        for name in folders
        for rank in (4, 0)
        for precision in ("float32", "bfloat16")
    ]
    if not dist.get_rank():
        Path("gradients.json").write_text(json.dumps(rows))
    dist.destroy_process_group()
