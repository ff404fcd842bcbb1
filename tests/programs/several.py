"""Runs scripts one after another in this process, and keeps what each of them prints.

Usage: several.py FOLDER JSON, where JSON maps a name to a script and its arguments.
"""

import contextlib
import json
import runpy
import sys
from pathlib import Path

from distgemm.launch import launched_rank

folder, commands = Path(sys.argv[1]), json.loads(sys.argv[2])
for name, command in commands.items():
    sys.argv = command
    with (folder / f"{name}.{launched_rank()}").open("w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(command[0], run_name="__main__")
