"""Starting ranks on this machine."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(*arguments, ranks=2, machines=1, machine=0, port=None):
    where = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    layout = [f"--nproc-per-node={ranks}", f"--nnodes={machines}", f"--node-rank={machine}"]
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *where, *layout, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, succeeds=True):
    """Wait for the process, check its exit code, and return its output."""
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output[-6000:]
    return output
