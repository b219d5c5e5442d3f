"""Under torchrun: prints how far the ranks' gradient is from one process's, for each case."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import grpohub as gh
import tiny
from episodes import groups_of_episodes
from grpohub.algorithm.objective import Objective
from grpohub.backends.local.learning.batches import shares, units_of
from grpohub.backends.local.learning.gradients import GradientAccumulator
from grpohub.backends.local.learning.logprob_runner import LogprobRunner
from grpohub.backends.local.learning.replicas import Replicas
from grpohub.backends.local.learning.shards import Fsdp
from grpohub.backends.ranks import current_rank
from grpohub.model.layers import recompute_layers
from grpohub.types.tokens import Sample


def compare(folders, name, rank, device, layout, recompute):
    whole = tiny.load_policy(name, folders.get, rank, device)
    sharded = tiny.load_policy(name, folders.get, rank, device)
    shards = layout(sharded.model, sharded.placement)
    parameters = list(sharded.trainable.values())
    if recompute:
        recompute_layers(sharded.model)
    groups = groups_of_episodes()
    cispo = gh.get_loss("cispo")
    unrelated_branches = [group[3].branches[0] for group in groups[:2]]
    cases = {
        "uneven": (groups, 60, "token"),
        "split": (groups[:1], 30, "sequence"),
        "branches apart": ([[Sample(unrelated_branches, 0.5)]], 1, "token"),
        "one rank empty": ([groups[0][:1]], 10_000, "constant"),
    }
    for case, (given, budget, average) in cases.items():
        # GSPO's ratio is of the whole episode, whose branches here go to different ranks.
        loss = gh.get_loss("gspo", low=0.9, high=9) if case == "branches apart" else cispo
        expected = tiny.accumulator(whole.network, loss, 0.7, 10_000, False, average).backward(
            given
        )
        gradient = tiny.take_gradient(whole)
        runner = LogprobRunner(sharded.network, 0.7, budget, True, shards)
        logprobs = runner.logprobs(given)
        metrics = GradientAccumulator(runner, Objective(loss), average).backward(given)
        norm = shards.norms([p.grad for p in parameters]).norm()
        found = torch.cat([shards.whole(p.grad).flatten() for p in parameters])
        sharded.model.zero_grad()
        plain = LogprobRunner(whole.network, 0.7, 10_000, False).logprobs(given)
        tree = not sharded.network.no_tree
        rank_shares = shares(units_of(given, budget, tree), budget, shards.count, tree)
        yield {
            "case": f"{name}, rank {rank}, {layout.__name__}, {case}",
            "gradient": tiny.relative_error(found, gradient),
            "norm": abs(float(norm / gradient.norm()) - 1),
            "loss": abs(metrics["loss"] / expected["loss"] - 1),
            "logprobs": tiny.relative_error(*map(_flat, (logprobs, plain))),
            "episodes": [sum(map(len, share)) for share in rank_shares],
            "held": sum(shards.local(p).numel() for p in parameters) / len(gradient),
        }


def check_that_other_weights_are_refused(folders, device):
    model = tiny.load_policy("llama", folders.get, 4, device)
    model.model.model.norm.weight.data += dist.get_rank()
    with pytest.raises(gh.UsageError, match="rank 1 has loaded other weights than rank 0"):
        Replicas(model.model, model.placement)


def _flat(groups):
    return torch.tensor([value for group in groups for row in group for value in row])


if __name__ == "__main__":
    folders = json.loads(sys.argv[1])
    device = current_rank().own_device(sys.argv[2])
    dist.init_process_group("gloo")
    if device != "cpu":
        torch.cuda.set_device(device)
    rows = [
        row
        for name in [*folders, "no-cache"]
        for rank in (4, 0)
        for layout in (Fsdp, Replicas)
        for row in compare(folders, name, rank, device, layout, recompute=name == "gemma2")
    ]
    if dist.get_world_size() > 1:
        check_that_other_weights_are_refused(folders, device)
    if not dist.get_rank():
        Path("gradients.json").write_text(json.dumps(rows))
    dist.destroy_process_group()
