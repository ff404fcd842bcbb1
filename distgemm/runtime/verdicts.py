"""Where `distgemm doctor` has seen the Ampere kernel beat cuBLAS, on exactly these GPUs."""

import contextlib
import hashlib
import json
import marshal
from collections.abc import Mapping
from pathlib import Path

from .. import files
from ..comm.transport import Transport
from ..cuda.jit import cache_directory


def _path(transport: Transport, gpus: list[str]) -> Path:
    name = hashlib.sha256(repr((transport.name, gpus)).encode()).hexdigest()[:32]
    return cache_directory() / "backends" / f"{name}.json"


def store(transport: Transport, gpus: list[str], fewest_rows: Mapping[str, int]) -> None:
    """`fewest_rows` has an entry for each collective that the kernel has won."""
    path = _path(transport, gpus)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.replace(path, files.json_bytes({"version": 1, "ampere_from_rows": dict(fewest_rows)}))


def recall(transport: Transport, gpus: list[str]) -> dict[str, int]:
    """All ranks call, and go by the first one's file. A damaged one counts as no timing."""
    fewest_rows = {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads(_path(transport, gpus).read_text())
        if stored["version"] == 1:
            entries = stored["ampere_from_rows"].items()
            fewest_rows = {name: rows for name, rows in entries if type(rows) is int and rows > 0}
    return dict(marshal.loads(transport.agreement.exchange(marshal.dumps(fewest_rows))[0]))
