"""Under torchrun: makes the given runs, and notes what each rank read and built for them."""

import errno
import json
import os
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import grpohub as gh
from grpohub.backends.local.sampling.local import LocalSampler
from grpohub.model import tensor_files
from grpohub.model.deferred_loading import _Checkpoint

counts = Counter()
read = _Checkpoint.read
start_sampler = LocalSampler.__init__
as_bytes = tensor_files.as_bytes


def counted_read(*arguments):
    tensor = read(*arguments)
    counts["read"] += tensor.numel()
    return tensor


def counted_start(*arguments):
    counts["samplers"] += 1
    start_sampler(*arguments)


def until_the_disk_is_full(tensor):
    counts["written"] += 1
    if counts["written"] > 30:
        raise OSError(errno.ENOSPC, "No space left on device")
    return as_bytes(tensor)


if __name__ == "__main__":
    _Checkpoint.read = counted_read
    LocalSampler.__init__ = counted_start
    notes = {}
    for name, (method, arguments) in json.loads(sys.argv[1]).items():
        counts.clear()
        writer = until_the_disk_is_full if name == "full-disk" else as_bytes
        try:
            with mock.patch.object(tensor_files, "as_bytes", writer):
                getattr(gh, method)(**{"out": name, "quiet": True, **arguments})
        except gh.RunError as error:
            counts["error"] = str(error)
        notes[name] = dict(counts)
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(notes))
