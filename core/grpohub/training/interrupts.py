"""Ctrl-C, SIGTERM and SIGHUP, which end a run only where it can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpohub.backends.distributed import STOP_SIGNALS
from grpohub.training.lost_terminal import discard_lost_output, watching_terminal

_replaced_handlers: dict[signal.Signals, Any] = {}
"""The handlers that the process had before the run, and that a forked child gets back."""
_forking = threading.local()


class Interrupts:
    """Turns Ctrl-C into `KeyboardInterrupt`, and the other signals into `SystemExit`.

    The exception is raised at once, unless signals are being held.
    """

    def __init__(self) -> None:
        self._is_holding = False
        self._signal = 0

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Handle the signals inside this block. Only the main thread can."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        signals = filter(_is_caught, STOP_SIGNALS) if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, self._handle) for number in signals}
        outermost = previous_handlers.keys() - _replaced_handlers.keys()
        _replaced_handlers.update({number: previous_handlers[number] for number in outermost})
        try:
            with watching_terminal():
                yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
            for number in outermost:
                _replaced_handlers.pop(number, None)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold signals inside this block. If it raises, they stay held, so the run can save."""
        was_holding = self._is_holding
        self._is_holding = True
        yield
        if not was_holding:
            self.let_through()

    def hold(self) -> None:
        self._is_holding = True

    def let_through(self) -> None:
        """Stop holding signals, and raise for one that has arrived."""
        self._is_holding = False
        if self._signal:
            self._raise()

    def _handle(self, number: int, frame: object) -> None:
        # A step that is finished first may log, and a write that fails would cost the step.
        discard_lost_output()
        # A second Ctrl-C stops the run at once. A second SIGTERM does not, because schedulers
        # and wrappers forward one SIGTERM several times.
        is_repeated_ctrl_c = self._signal and number == signal.SIGINT
        self._signal = number
        if is_repeated_ctrl_c or not self._is_holding:
            self._raise()

    def _raise(self) -> None:
        # The run saves a checkpoint next, which another signal must not interrupt.
        self._is_holding = True
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self._signal)


def _is_caught(number: signal.Signals) -> bool:
    """Whether to handle this signal. SIGHUP stays ignored if it is, as under `nohup`."""
    return number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN


def _block_signals() -> None:
    """Block signals during a fork, or one that the child gets too early would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced_handlers))


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    """Undo the run's handlers in a child, or in a native call it would survive `terminate()`."""
    while _replaced_handlers:
        number, handler = _replaced_handlers.popitem()
        signal.signal(number, handler or signal.SIG_DFL)
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_handlers
    )
