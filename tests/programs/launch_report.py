"""Writes this rank's arguments and environment to the folder that the first argument names."""

import json
import os
import sys
from pathlib import Path

from distgemm.launch import launched_rank

report = {"arguments": sys.argv[2:], "environment": dict(os.environ)}
report |= {"file": __file__, "path": sys.path}
if pipes := os.environ.get("CUDA_MPS_PIPE_DIRECTORY"):
    report["daemon_listening"] = Path(pipes, "control").exists()
Path(sys.argv[1], f"rank-{launched_rank()}.json").write_text(json.dumps(report))
sys.exit(int(os.environ.get("REPORT_STATUS", "0")))
