"""Ctrl-C and SIGTERM, which end a run only where it can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    """Raises `KeyboardInterrupt`, or for SIGTERM `SystemExit`: at once, unless deferred."""

    def __init__(self) -> None:
        self._deferring = False
        self._signal = 0

    @contextmanager
    def caught(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, self._handle) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        was_deferring = self._deferring
        self._deferring = True
        yield
        if not was_deferring:
            self.let_through()

    def hold(self) -> None:
        self._deferring = True

    def let_through(self) -> None:
        self._deferring = False
        if self._signal:
            self._raise()

    def _handle(self, number: int, frame: object) -> None:
        # A second Ctrl-C stops the run at once. A second SIGTERM does not, because schedulers
        # and wrappers forward one SIGTERM several times.
        is_repeated_ctrl_c = self._signal and number == signal.SIGINT
        self._signal = number
        if is_repeated_ctrl_c or not self._deferring:
            self._raise()

    def _raise(self) -> None:
        # The run saves a checkpoint next, which another signal must not interrupt.
        self._deferring = True
        raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)
