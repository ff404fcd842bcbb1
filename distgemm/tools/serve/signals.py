"""The signals that ask the server to finish its requests and stop."""

import signal
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopSignals:
    """Once installed, these signals no longer end the process. They are noted and passed on."""

    def __init__(self, pass_on: Callable[[], None] = lambda: None) -> None:
        self.received = False
        self._pass_on = pass_on

    def install(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._receive)

    def _receive(self, _number: int, _frame: object) -> None:
        self.received = True
        self._pass_on()
