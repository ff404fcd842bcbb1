"""Under two torchrun agents, rank 1 fails once. Usage: restarted.py FOLDER."""

import os
import sys
import time
from pathlib import Path

from distgemm.launch import connect

world = connect(timeout=60)
failed = Path(sys.argv[1], "failed")
is_retry = failed.exists()
for _ in range(3):
    assert world.exchange(b"%d" % is_retry, 60) == [b"%d" % is_retry] * 2
if is_retry:
    print("recovered after", os.environ["TORCHELASTIC_RESTART_COUNT"])
elif world.rank == 1:
    failed.touch()
    sys.exit(3)
else:
    time.sleep(600)  # until its agent sees the new rendezvous, which it does not count as a restart
