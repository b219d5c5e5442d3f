"""The Ray actor, which carries messages between Ray's calls and the worker's event loop."""

import contextlib
import os
import queue
import socket
import sys
from collections.abc import Sequence

HEARTBEAT_SECONDS = 1.0


class EpisodeWorker:
    """Ray calls its methods on several threads. One `send` and one `receive` run at a time."""

    def __init__(self, drivers_folder: str) -> None:
        # Ray puts that folder first, where a file such as `queue.py` would hide Python's own.
        with contextlib.suppress(ValueError):
            sys.path.remove(drivers_folder)
        # Ray's driver imports this module too, and needs none of these.
        from grpohub.isolation.event_loop import event_loop
        from grpohub.rollout.actors.host import Host

        # The watchdog ends this process group, with what plugins have started, after the worker.
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        self._loop = event_loop()
        self._outbox = queue.SimpleQueue[bytes]()
        self._host = Host(self._outbox.put)

    def place(self) -> str:
        return f"{socket.gethostname()} (process {os.getpid()})"

    def send(self, messages: Sequence[bytes]) -> None:
        def deliver() -> None:
            for message in messages:
                self._host.channel.receive(message)

        self._loop.call_soon_threadsafe(deliver)

    def receive(self) -> list[bytes]:
        """The messages for the run. An empty list still shows that the worker is alive."""
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._outbox.get(timeout=HEARTBEAT_SECONDS))
            while True:
                messages.append(self._outbox.get_nowait())
        return messages

    def stop(self) -> None:
        """Exit as Python does, so that plugins' exit hooks run."""
        import ray

        from grpohub.isolation.event_loop import submit

        submit(self._host.stop()).result()
        ray.actor.exit_actor()
