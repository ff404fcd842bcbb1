"""The options of `distgemm serve`."""

from dataclasses import dataclass
from pathlib import Path

TOKEN_VARIABLE = "DISTGEMM_TOKEN"


@dataclass(frozen=True)
class Settings:
    version: str  # distgemm's own
    weights: Path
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
