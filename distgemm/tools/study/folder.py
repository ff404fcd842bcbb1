"""A study's folder: saving to it, and resuming from it without mixing unlike measurements."""

import contextlib
import dataclasses
import fcntl
from collections.abc import Iterator, Mapping
from pathlib import Path

from ... import files
from . import journal, results
from .results import Study

RESULTS = "results.json"
_REMEDY = "give another --out"


@contextlib.contextmanager
def occupied(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other studies out of it."""
    with contextlib.ExitStack() as stack:
        with files.blaming("the folder", folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / ".lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another study is running in {folder}") from None
        except OSError:
            pass  # some clusters' file systems have no locks
        yield


def load(folder: Path) -> Study:
    """With whatever a launch that was killed has left in the journal."""
    with files.blaming("the results", folder / RESULTS):
        study = results.from_document(files.read_object(folder / RESULTS))
    environment, outcomes = journal.read(folder)
    study.environment = study.environment or environment
    study.measured |= outcomes
    return study


def save(folder: Path, study: Study) -> None:
    """No ranks may be running, because their journal goes."""
    with files.blaming("the folder", folder):
        files.replace(folder / RESULTS, files.json_bytes(results.to_document(study)))
        (folder / journal.NAME).unlink(missing_ok=True)


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [
        f"{key} was {old.get(key) or 'not set'} and is {new.get(key) or 'not set'}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def check_alike(folder: Path, old: Mapping[str, object], new: Mapping[str, object]) -> None:
    if changes := differences(old, new):
        raise ValueError(
            f"{folder} holds measurements that these would not match: "
            f"{'; '.join(changes)}. Restore that, or {_REMEDY}"
        )


def _flags(study: Study) -> dict[str, str]:
    fields = dataclasses.asdict(study.method).items()
    return {f"--{key.replace('_', '-')}": str(value) for key, value in fields if value is not None}


def resume(folder: Path, study: Study, *, retry: bool) -> None:
    """Takes over what the folder has measured. A study may grow, but never loses a measurement."""
    if not (folder / RESULTS).exists():
        return
    earlier, wanted = load(folder), set(study.cases(projected=False))
    good = [case for case, outcome in earlier.measured.items() if outcome.error is None]
    if not good and earlier.method != study.method:
        return  # the new flags may be the cure
    check_alike(folder, _flags(earlier), _flags(study))
    if lost := [case for case in good if case not in wanted]:
        raise ValueError(
            f"{folder} holds {len(lost)} measurements that these flags leave out, such as "
            f"{lost[0]}. Include them, or {_REMEDY}"
        )
    study.environment = earlier.environment if good else {}
    study.measured = {
        case: outcome
        for case, outcome in earlier.measured.items()
        if case in wanted and not (retry and outcome.error)
    }
