"""Reads the files that people edit, and writes files that a kill cannot leave half done."""

import collections
import contextlib
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_JOINERS = "\u200c\u200d"
# A few lines are too little to tell the code pages apart, so only Windows' usual one is offered.
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


@contextlib.contextmanager
def blaming(what: str, path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a file into one line that names it."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot use {what} {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot use {what} {path}: {error}") from None


def read_text(path: Path) -> str:
    from charset_normalizer import from_path

    readings = map(str, from_path(path, cp_isolation=_ENCODINGS, threshold=math.inf))
    # Its own scores are for prose, and would take a lone Greek letter in UTF-8 for two others.
    if (text := max(readings, key=_ascii_share, default=None)) is None:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return text.lstrip("\ufeff")


def _ascii_share(text: str) -> float:
    return 0 if "\0" in text[:4] else len(text.encode("ascii", "ignore")) / (len(text) + 1)


def clean_name(text: str) -> str:
    """One line, with nothing that a terminal would act on. Scripts and emoji need the joiners."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", text)
    return " ".join("".join(c if c.isprintable() or c in _JOINERS else " " for c in plain).split())


def read_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :]
        place = f"at {rest[:20]!r}; JSON has no comments or trailing commas"
        ending = place if rest else "where the file ends"
        raise ValueError(f"it is not valid JSON: {error}, {ending}") from None
    except RecursionError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError("it must hold one JSON object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f'"{key}" is given {count} times')
    return dict(pairs)


def check_version(document: dict[str, Any], known: int) -> None:
    if "version" not in document:
        raise ValueError('it has no "version"')
    if document["version"] != known or document["version"] is True:
        found = json.dumps(document["version"])
        raise ValueError(f"its version is {found}, and this release needs the number {known}")


def replace(path: Path, content: bytes, *, mode: int = 0o666) -> None:
    """Readers see the old content or the new. A link stays one, and a file keeps its mode."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(content)
        return
    target = path.resolve()
    partial = target.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=1) + "\n").encode()
