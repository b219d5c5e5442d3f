"""Logging a run's metrics to experiment trackers. A tracker that fails never stops the run."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from grpohub.app.progress import Progress
from grpohub.config.run_config import RunConfig
from grpohub.errors import UsageError
from grpohub.evaluation.metrics import Metrics
from grpohub.isolation.calls import Caller
from grpohub.isolation.event_loop import submit
from grpohub.isolation.faults import Fault
from grpohub.registry.files import absolute, label_of
from grpohub.registry.parts import bind, check_options
from grpohub.runs.folder import RunFolder

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 120.0
MAX_FAULTS = 3
"""This many failures in a row turn a tracker off, as does one timeout or a failed start."""


class Trackers:
    """The trackers that the settings name. Their options are checked on construction."""

    def __init__(self, config: RunConfig) -> None:
        self._trackers: dict[str, Any] = {}
        self.options: dict[str, Any] = {}
        """Each tracker's options, with the defaults filled in."""
        for name, options in config.settings.trackers.items():
            if options is False:
                continue
            name = absolute(name)
            part = config.scope.find("trackers", name)
            table = f"trackers.{label_of(name)}"
            if not (isinstance(part, type) and hasattr(part, "log")):
                raise UsageError(f"the tracker {name!r} must be a class with a method `log`.")
            self.options[name] = check_options(part, options, table, config.request.flag_texts)
            self._trackers[name] = bind(part, self.options[name], table)
        self._callers = {name: Caller(TIMEOUT_SECONDS) for name in self._trackers}
        self._faults = dict.fromkeys(self._trackers, 0)
        self._warned: set[str] = set()

    @contextmanager
    def following(
        self, folder: RunFolder, config: RunConfig, step: int, displays: Sequence[Progress]
    ) -> Iterator[Callable[[Metrics], None]]:
        """Gives a function that reports a step's metrics, to each display and each tracker."""

        def on_step(metrics: Metrics) -> None:
            for progress in displays:
                progress.step(metrics)
            self._call_all("log", metrics["step"], dict(metrics), folder.episodes)

        self._call_all("start", folder.path, config.as_saved, step)
        try:
            yield on_step
        finally:
            self._call_all("close")
            for caller in self._callers.values():
                caller.release()

    def _call_all(self, method: str, *arguments: Any) -> None:
        for name, tracker in self._trackers.items():
            if self._faults[name] >= MAX_FAULTS or not hasattr(tracker, method):
                continue
            call = functools.partial(getattr(tracker, method), *arguments)
            try:
                submit(self._callers[name].call(call)).result()
                self._faults[name] = 0
            except Fault as fault:
                self._faults[name] += MAX_FAULTS if fault.timed_out or method == "start" else 1
                if name not in self._warned:
                    self._warned.add(name)
                    log.warning("The tracker %r failed, and the run goes on: %s", name, fault)
                if self._faults[name] >= MAX_FAULTS:
                    log.warning("The tracker %r is off for the rest of the run.", name)
