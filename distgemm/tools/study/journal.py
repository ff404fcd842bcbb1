"""Where rank 0 writes each outcome as soon as it has it, a line of JSON at a time.

The first line of a launch describes its hardware and software.
"""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ... import files
from ..bench.case import Case
from .results import Outcome, reporting_damage

VERSION = 1
NAME = "journal.jsonl"


class Contents(NamedTuple):
    environment: dict[str, str]  # empty until the ranks have met
    outcomes: dict[Case, Outcome]


def _append(folder: Path, **entry: Any) -> None:
    # Closed each time, because only that makes NFS show it to another host.
    with (folder / NAME).open("a") as file:
        file.write(json.dumps({"version": VERSION, **entry}) + "\n")
        file.flush()
        os.fsync(file.fileno())


def begin(folder: Path, environment: dict[str, str]) -> None:
    _append(folder, environment=environment)


def record(folder: Path, case: Case, outcome: Outcome) -> None:
    _append(folder, case=dataclasses.asdict(case), outcome=dataclasses.asdict(outcome))


def length(folder: Path) -> int:
    """In bytes. It opens the file, because NFS may answer a `stat` from its cache."""
    try:
        with (folder / NAME).open("rb") as file:
            return file.seek(0, os.SEEK_END)
    except FileNotFoundError:
        return 0


def read(folder: Path) -> Contents:
    contents, path = Contents({}, {}), folder / NAME
    with files.blaming("the journal", path), reporting_damage():
        try:
            # What follows the last newline is still being written, or was cut off by a kill.
            *lines, _ = path.read_bytes().split(b"\n")
        except FileNotFoundError:
            return contents
        for entry in map(json.loads, lines):
            files.check_version(entry, VERSION)
            if "environment" in entry:
                contents.environment.update(entry["environment"])
            else:
                contents.outcomes[Case(**entry["case"])] = Outcome(**entry["outcome"])
    return contents
