"""Rank 0 never makes the call that the others wait in. Usage: endings.py raise|exit|hang FOLDER."""

import os
import sys
import time
from pathlib import Path

import torch

import distgemm as dg

how, folder = sys.argv[1], Path(sys.argv[2])
(folder / f"{os.getpid()}.pid").touch()
group = dg.init(timeout=600)
transport = group.runtime.transport
drain = transport.drain
transport.drain = lambda: (drain(), (folder / f"{group.rank}.drained").touch())
(folder / f"{group.rank}.ready").touch()
if group.rank == 0:
    if how == "raise":
        raise KeyError("the cause")
    if how == "exit":
        with group:
            sys.exit(3)
    time.sleep(600)
a = torch.ones(8, 8, dtype=torch.bfloat16, device=group.device)
dg.all_gather_gemm(a, a, group)
