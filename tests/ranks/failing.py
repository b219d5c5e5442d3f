"""Under torchrun: rank 0 fails while the other waits for it in a collective."""

import contextlib
import time

import torch.distributed as dist

from grpohub.backends.distributed import coordinating
from grpohub.backends.ranks import is_worker_rank
from grpohub.backends.worker_ranks import serve_rank_zero
from grpohub.errors import RunError


def fail_on_rank_zero():
    if dist.get_rank() == 0:
        # As NCCL's does while another rank is in a collective.
        dist.destroy_process_group = lambda: time.sleep(3600)
        raise RunError("out of memory")
    dist.barrier()


if __name__ == "__main__":
    if is_worker_rank():
        serve_rank_zero()
    for run in ("first", "second"):
        try:
            with coordinating(contextlib.nullcontext) as coordinator:
                coordinator.call(fail_on_rank_zero)
        except RunError as error:
            print(f"{run} run: {error}", flush=True)
