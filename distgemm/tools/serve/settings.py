"""The options of `distgemm serve`, and the signals that stop it."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

TOKEN_VARIABLE = "DISTGEMM_TOKEN"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@dataclass(frozen=True)
class Settings:
    weights: Path
    embeddings: bool
    dtype: str | None
    device: str | None
    timeout: float
    host: str
    port: int
    token_file: Path | None
    max_body_bytes: int
    max_queue: int
    max_batch_rows: int
    client_timeout: float

    def padded(self, rows: int) -> int:
        """Batches come in few sizes, so that all their kernels and plans can be made at start."""
        return min(1 << (rows - 1).bit_length(), self.max_batch_rows)

    def batch_sizes(self) -> list[int]:
        """Largest first, so that the group's memory grows once."""
        powers = range(self.max_batch_rows.bit_length() + 1)
        return sorted({self.padded(1 << power) for power in powers}, reverse=True)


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
