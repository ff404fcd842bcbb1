"""The tuning file: measured winners, which take precedence over the analytic choice."""

import contextlib
import fcntl
import functools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ... import files
from ...cuda.arguments import TYPES
from ...cuda.jit import cache_directory
from ...spec.activations import ACTIVATIONS
from .choice import Shape, ranked
from .config import KernelConfig, Tiling, Variant

VERSION = 1

# What a field may hold: a type, one of a tuple's values, or an object with fields of its own.
_Rule = type | tuple[object, ...] | Mapping[str, "_Rule"]
# Only dense GEMMs without groups are tuned.
_VARIANT: Mapping[str, _Rule] = {
    "dtype": TYPES,
    "output": TYPES,
    "role": ("local",),
    "a_k_major": bool,
    "b_k_major": bool,
    "activation": tuple(ACTIVATIONS),
    "keeps_preactivations": bool,
    "has_bias": bool,
    "c_type": (None, *TYPES),
}
_ENTRY: _Rule = {
    "gpu": str,
    **dict.fromkeys(("sms", "m", "n", "k", "l"), int),
    "variant": _VARIANT,
    "tiling": {
        **dict.fromkeys(("tile_m", "tile_n", "cluster_m", "cluster_n", "splits"), int),
        "pingpong": bool,
        "swapped": bool,
    },
}
_OPTIONAL = {"swapped"}
_TYPE_NAMES = {str: "a string", int: "a positive integer", bool: "true or false", list: "a list"}


class Case(NamedTuple):
    gpu: str
    sms: int
    shape: Shape
    variant: Variant


def tuning_path() -> Path:
    return Path(os.environ.get("DISTGEMM_TUNING_FILE") or cache_directory() / "tuning.json")


def read(path: Path) -> dict[Case, Tiling]:
    """Empty if there is no such file, or nothing in it."""
    with files.blaming("the tuning file", path), contextlib.suppress(FileNotFoundError):
        if path.stat().st_size:
            return _parse(files.read_object(path))
    return {}


def _check(value: object, rule: _Rule, where: str) -> None:
    if isinstance(rule, Mapping):
        if not isinstance(value, dict):
            raise ValueError(f"{where} must be an object")
        if missing := sorted(rule.keys() - value.keys() - _OPTIONAL):
            raise ValueError(f'{where} lacks the field "{missing[0]}"')
        if unknown := sorted(value.keys() - rule.keys()):
            raise ValueError(f'{where} has an unknown field "{unknown[0]}"')
        for name, inner in value.items():
            _check(inner, rule[name], f'"{name}" in {where}')
    elif isinstance(rule, tuple):
        if value not in rule:
            raise ValueError(f"{where} must be one of {json.dumps(rule)}, not {json.dumps(value)}")
    elif type(value) is not rule or (type(value) is int and value < 1):
        raise ValueError(f"{where} must be {_TYPE_NAMES[rule]}, not {json.dumps(value)}")


def _parse(document: dict[str, Any]) -> dict[Case, Tiling]:
    # The version comes first, because another version may have other fields.
    if document.get("version", VERSION) != VERSION:
        found = json.dumps(document["version"])
        raise ValueError(f"it has version {found}, and this release reads version {VERSION}")
    _check(document, {"version": int, "entries": list}, "the file")
    winners: dict[Case, Tiling] = {}
    for number, entry in enumerate(document["entries"], 1):
        _check(entry, _ENTRY, f"entry {number}")
        shape = Shape(entry["m"], (entry["n"],), entry["k"], entry["l"])
        gpu = " ".join(entry["gpu"].split())  # a pasted name may have no-break spaces
        if not (gpu and gpu.isprintable()):
            raise ValueError(f'"gpu" in entry {number} must be a GPU\'s name, not {gpu!r}')
        case = Case(gpu, entry["sms"], shape, Variant(**entry["variant"]))
        tiling = Tiling(**entry["tiling"])
        if winners.setdefault(case, tiling) != tiling:
            raise ValueError(f"entry {number} gives an earlier entry's GEMM another tiling")
    return winners


def _entry(case: Case, tiling: Tiling) -> dict[str, object]:
    (columns,) = case.shape.columns
    return {
        "gpu": case.gpu,
        "sms": case.sms,
        "m": case.shape.rows,
        "n": columns,
        "k": case.shape.depth,
        "l": case.shape.batches,
        "variant": {name: getattr(case.variant, name) for name in _VARIANT},
        "tiling": {k: v for k, v in tiling._asdict().items() if v or k not in _OPTIONAL},
    }


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock is on a neighbour, because each write replaces the file itself."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def add(path: Path, winners: Mapping[Case, Tiling | None]) -> None:
    """Keeps the file's other entries, also those that another process is adding.

    None removes a case's entry, because cuBLAS has won it.
    """
    target = path.resolve()  # a link stays a link
    try:
        with _locked(target):
            merged = {**read(path), **winners}
            entries = [_entry(case, tiling) for case, tiling in merged.items() if tiling]
            files.replace(target, files.json_bytes({"version": VERSION, "entries": entries}))
    except OSError as error:
        raise ValueError(f"cannot write the tuning file {path}: {error.strerror}") from None
    _read_once.cache_clear()


_read_once = functools.cache(read)


def stored(case: Case) -> Tiling | None:
    return _read_once(tuning_path()).get(case)


def choose(case: Case, *, crowded: bool = False) -> KernelConfig:
    """A stored tiling that is unknown or cannot run gives way to the analytic choice."""
    if tuned := stored(case):
        for config in ranked(case.variant, case.shape, case.sms):
            if config.tiling == tuned:
                return config
    return ranked(case.variant, case.shape, case.sms, crowded=crowded)[0]
