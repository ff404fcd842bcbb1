"""Rank 1 fails in the way that the first argument names, while the others wait for it."""

import atexit
import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from distgemm.launch import connect, launched_rank

how, folder = sys.argv[1], Path(sys.argv[2])


def main():
    (folder / f"{os.getpid()}.pid").touch()
    if how == "raise-early" and launched_rank() == 1:
        raise KeyError("the cause")
    if how == "exit-early" and launched_rank() == 1:
        return 7
    if how == "crash-early" and launched_rank() == 1:
        signal.raise_signal(signal.SIGKILL)
    world = connect(timeout=600)
    if how == "succeed":
        with contextlib.suppress(SystemExit):
            sys.exit(5)
        # Longer than a failing rank lingers, so that a mistaken abort would cut this short.
        time.sleep(2 * (world.rank == 0))
        (folder / f"{world.rank}.finished").touch()
        return 0
    if how == "hang":
        (folder / f"{world.rank}.maps").write_text(Path("/proc/self/maps").read_text())
        (folder / f"{world.rank}.ready").touch()
        time.sleep(600)
    if world.rank != 1:
        world.exchange(b"", 600)
    if how == "raise":
        raise KeyError("the cause")
    if how == "system-exit":
        raise SystemExit(7)
    return 7


atexit.register((folder / f"{launched_rank()}.cleaned").touch)
sys.exit(main())
