"""Lets a rank that is about to die release its peers and drain its GPU first.

Launchers end their ranks with SIGTERM, on Ctrl-C too. Under MPS, a process that dies while its
kernels run can hang the GPU's other clients.
"""

import contextlib
import ctypes
import os
import signal
import threading
from typing import NoReturn

from .failure import Cause
from .transport import Transport

_SECONDS_TO_DRAIN = 10

in_use: set[Transport] = set()


def poison_all(cause: Cause) -> None:
    """Draining one group waits for the kernels of all, so all must be released first."""
    for transport in list(in_use):
        transport.agreement.poison(cause, transport.rank)


def drain_on_sigterm() -> None:
    """Leaves the signal alone if the program has a use for it."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _Watcher().install()


class _Watcher(threading.Thread):
    """Python runs handlers on the main thread, which may be waiting for a kernel that spins."""

    def __init__(self) -> None:
        super().__init__(name="distgemm-sigterm", daemon=True)
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)

    def install(self) -> None:
        self.start()
        signal.signal(signal.SIGTERM, self._handle)
        if (taken := signal.set_wakeup_fd(self._wakeup)) != -1:
            signal.set_wakeup_fd(taken)
        os.register_at_fork(after_in_child=self._uninstall)

    def _uninstall(self) -> None:
        """Otherwise a signal to a forked worker would end its parent."""
        if self._is_in_charge():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (taken := signal.set_wakeup_fd(-1)) != self._wakeup:
            signal.set_wakeup_fd(taken)

    def _is_in_charge(self) -> bool:
        """A later handler may call the one that it replaced, and still mean to live on."""
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, frame: object) -> None:
        if self._is_in_charge():
            os.write(self._wakeup, bytes([number]))  # an event loop may have taken the descriptor
            self.join()

    def run(self) -> None:
        while not (signal.SIGTERM in os.read(self._signals, 64) and self._is_in_charge()):
            pass
        try:
            poison_all(Cause.TERMINATED)
            draining = threading.Thread(target=_drain_all, daemon=True)
            draining.start()
            draining.join(_SECONDS_TO_DRAIN)
        finally:
            _die_by_sigterm()


def _drain_all() -> None:
    for transport in list(in_use):
        with contextlib.suppress(RuntimeError):
            transport.drain()


def _die_by_sigterm() -> NoReturn:
    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # signal.signal refuses other threads
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # a container's first process outlives the signal
