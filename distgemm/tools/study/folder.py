"""A study's folder: saving to it, and resuming from it without mixing unlike measurements."""

import base64
import contextlib
import dataclasses
import fcntl
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ... import files
from . import journal, results
from .results import Study
from .tables import COLUMNS

RESULTS, TABLE, PAGE, LOG = "results.json", "results.csv", "report.html", "ranks.log"
PLOTS, PLOT_MARK = "plots", "distgemm study"

_REMEDY = "give another --out"
_PLOT_NAME = r"(throughput|efficiency|speed-up-(sequential|chunked)|link-bound|recommended)(-[23])?"
# How each file begins if a study wrote it.
_BEGINNINGS = {
    TABLE: ",".join(COLUMNS) + "\n",
    PAGE: r"(?s)<!DOCTYPE html>.{,500}<title>distgemm scaling study</title>",
    LOG: r"(?s)\$ .* distgemm[.\w]*\.study\.worker |\Z",
    journal.NAME: r'\{"version": \d+, "environment"|\Z',
}


def plots_in(folder: Path) -> list[Path]:
    return [path for path in (folder / PLOTS).glob("*.png") if re.fullmatch(_PLOT_NAME, path.stem)]


def _is_ours(folder: Path, path: Path) -> bool:
    content, page = path.read_bytes(), folder / PAGE
    if path.name in _BEGINNINGS:
        return re.match(_BEGINNINGS[path.name].encode(), content) is not None
    inline = b',%s"' % base64.b64encode(content)
    return PLOT_MARK.encode() in content or (page.exists() and inline in page.read_bytes())


def check_ownership(folder: Path) -> None:
    """Refuses a folder in which a study would change a file that it did not write."""
    with files.blaming("the folder", folder):
        found = filter(Path.exists, [*(folder / name for name in _BEGINNINGS), *plots_in(folder)])
        is_study = (folder / RESULTS).exists()  # which a study saves before anything else
        if foreign := [str(path) for path in found if not (is_study and _is_ours(folder, path))]:
            raise ValueError(
                f"it holds {', '.join(foreign)}, which this study did not write and would "
                f"overwrite; move that away, or {_REMEDY}"
            )


@contextlib.contextmanager
def occupied(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other studies out of it."""
    check_ownership(folder)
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
