"""Keeping a run's tensors on the server for just as long as one of its checkpoints names them."""

import json
import logging
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpohub.backends.tinker.service import Service, as_future
from grpohub.errors import UsageError
from grpohub.runs.reading import read_record
from grpohub.runs.tinker_checkpoint import FILE, TinkerCheckpoint

log = logging.getLogger(__name__)

TEMPORARY_SECONDS = 2 * 24 * 3600
"""The lifetime of weights that are saved for a lag, a KL reference or a probe."""
CLOSE_SECONDS = 10
_ABSENT = (404, 405)
"""The statuses for a path that is gone already, and of a server without these routes."""


class Storage:
    """Keeps and deletes a run's tensors in the background, since training need not wait."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._run: Path | None = None
        self._newest_state = ""
        self._saved_by_run: set[str] = set()
        self._requests: dict[Future[Any], str] = {}

    def add(self, run: Path, record: TinkerCheckpoint) -> None:
        """Record a checkpoint that is being written, and stop its lagged weights from expiring."""
        self._run = run
        self._newest_state = record.state
        for path in record.lagged_paths - self._saved_by_run:
            set_lifetime = self._service.rest.set_checkpoint_ttl_from_tinker_path
            self._send(f"lift the lifetime of {path}", set_lifetime, path, None)
        self._saved_by_run |= record.paths

    def resume(self, run: Path, record: TinkerCheckpoint) -> None:
        """Record the checkpoints that the run saved itself. Copied ones belong to another run."""
        self._run = run
        self._newest_state = record.state
        for file in run.rglob(FILE):
            # The tensors of a damaged checkpoint are left alone.
            with suppress(UsageError):
                found = read_record(TinkerCheckpoint, file)
                if found.run == run:
                    self._saved_by_run |= found.paths

    def delete_unused(self) -> None:
        """Delete the tensors of the checkpoints that are no longer in the run's folder."""
        if self._run is None:
            return
        try:
            records = b"".join(file.read_bytes() for file in self._run.rglob(FILE))
        except OSError:
            return
        unused = {path for path in self._saved_by_run if json.dumps(path).encode() not in records}
        if self._newest_state in unused:
            # The folder was moved, so its checkpoints may all still exist.
            return
        for path in sorted(unused):
            delete = self._service.rest.delete_checkpoint_from_tinker_path
            self._send(f"delete {path}", delete, path)
        self._saved_by_run -= unused

    def close(self) -> None:
        self.delete_unused()
        futures.wait(self._requests, min(CLOSE_SECONDS, self._service.timeout))
        if failed := [action for request, action in self._requests.items() if _failed(request)]:
            log.warning(
                "On %s, grpohub could not %s. Use `tinker checkpoint` for that.",
                self._service.name,
                ", or ".join(failed),
            )

    def _send(self, action: str, request: Callable[..., Any], *arguments: Any) -> None:
        # The SDK cannot parse the paths of SkyRL's sampler weights.
        with suppress(ValueError):
            self._requests[as_future(request(*arguments))] = action


def _failed(request: Future[Any]) -> bool:
    """A request that has no answer yet is cancelled, and has failed too."""
    if request.cancel():
        return True
    error = request.exception()
    return error is not None and getattr(error, "status_code", None) not in _ABSENT
