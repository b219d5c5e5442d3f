"""Messages between rank 0 and each other rank, beside the collectives that all ranks join."""

import atexit
import faulthandler
import functools
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from grpohub.backends.ranks import ON_LOOPBACK, current_rank
from grpohub.errors import UsageError

COLLECTIVE_TIMEOUT = timedelta(days=30)
"""Ranks wait through all rollouts. One that dies is noticed by its closed connection."""
CLOSING_SECONDS = 5

out_of_sync = threading.Event()
"""Whether work that all ranks do together has failed, or on rank 0 is still going on."""


class Link:
    """A connection to one other rank. Threads of its own send and receive, so nothing blocks.

    `receive` gets each message in order, and None once the other rank has ended.
    """

    def __init__(self, peer: int, group: Any, receive: Callable[[Any], None]) -> None:
        self._peer = peer
        self._group = group
        self._receive = receive
        self._outbox = queue.SimpleQueue[Any]()
        self._threads = [
            threading.Thread(target=target, name="grpohub-link", daemon=True)
            for target in (self._send_all, self._receive_all)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()
        atexit.register(self._close)

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def wait_until_closed(self, seconds: float) -> None:
        for thread in self._threads:
            thread.join(seconds / len(self._threads))

    def _close(self) -> None:
        # A thread that is still inside gloo when Python ends would abort the process.
        self.send(None)
        self.wait_until_closed(CLOSING_SECONDS)

    def _send_all(self) -> None:
        import torch
        import torch.distributed as dist

        messages: list[Any] = []
        # The other thread reports a lost connection.
        with suppress(RuntimeError):
            while None not in messages:
                messages = [self._outbox.get()]
                while not self._outbox.empty():
                    messages.append(self._outbox.get())
                payload = torch.frombuffer(bytearray(pickle.dumps(messages)), dtype=torch.uint8)
                dist.send(torch.tensor(len(payload)), self._peer, self._group)
                dist.send(payload, self._peer, self._group)

    def _receive_all(self) -> None:
        try:
            while (messages := self._next_messages()) is not None:
                for message in messages:
                    if message is None:
                        return
                    self._receive(message)
        finally:
            self.send(None)
            self._receive(None)

    def _next_messages(self) -> list[Any] | None:
        import torch
        import torch.distributed as dist

        size = torch.tensor(0)
        try:
            dist.recv(size, self._peer, self._group)
            payload = torch.empty(int(size), dtype=torch.uint8)
            dist.recv(payload, self._peer, self._group)
        except RuntimeError:
            return None
        return pickle.loads(payload.numpy().data)


@functools.cache
def join_ranks() -> Any:
    """Start torch.distributed, and return the process group that carries the links."""
    import torch.distributed as dist

    if dist.is_initialized():
        raise UsageError("grpohub starts torch.distributed itself; do not call init_process_group.")
    if (rank := current_rank()) is not None and rank.machines == 1:
        for variable, interface in ON_LOOPBACK.items():
            os.environ.setdefault(variable, interface)
    dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
    atexit.register(_leave_ranks)
    return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)


def _leave_ranks() -> None:
    """NCCL's teardown waits for the other ranks, which after a failure may wait for this one."""
    import torch.distributed as dist

    with Path(os.devnull).open("wb") as nowhere:
        if out_of_sync.is_set():
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            # No Python thread can start at exit, so faulthandler's own one ends the process.
            faulthandler.dump_traceback_later(CLOSING_SECONDS, file=nowhere, exit=True)
        dist.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()
