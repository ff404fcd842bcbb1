"""The flags that several commands take, and their checks."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ...cuda.arguments import MAX_RANKS
from ...gemms.families import FAMILIES
from ...gemms.hopper.config import Variant
from ...launch import launched_size
from ...schedules import names_of
from ...spec.activations import ACTIVATIONS
from ..bench.case import (
    COLLECTIVES,
    CUTLASS_SCHEDULES,
    ONE_RANK_RIGS,
    RIGS,
    Case,
    Size,
    check_choice,
    parse_dtype,
    parse_shape,
    scaling_for,
)
from ..bench.suites import SUITES, shapes_in

M = Annotated[int | None, typer.Option("--m", help="Rows of the result.")]
N = Annotated[int | None, typer.Option("--n", help="Columns of the result.")]
K = Annotated[int | None, typer.Option("--k", help="The inner dimension.")]
Batches = Annotated[int, typer.Option("--l", help="Batches.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="MxNxK", help="Instead of --m --n --k; may be repeated."),
]
Suite = Annotated[str | None, typer.Option(help=f"A set of shapes: {', '.join(SUITES)}.")]
Dtype = Annotated[str, typer.Option(help="bf16, fp16, fp32, e4m3 (or fp8) or e5m2.")]
Scaling = Annotated[str | None, typer.Option(help="Of FP8: tensor (the default), row or block.")]
Sparse = Annotated[bool, typer.Option("--sparse", help="With a 2:4 sparse weight.")]
TopK = Annotated[int, typer.Option(min=0, help="For --op experts: how many a token chooses.")]
Layout = Annotated[str, typer.Option(help="nt is x @ W.T, nn is g @ W, tn is g.T @ x; or tt.")]
Bias = Annotated[bool, typer.Option("--bias", help="Add a bias.")]
ACTIVATION_NAMES = f"One of {', '.join(filter(None, ACTIVATIONS))}"
Activation = Annotated[str | None, typer.Option(help=f"{ACTIVATION_NAMES}.")]
Schedule = Annotated[str, typer.Option(help="auto, a schedule's name, or CUTLASS's name for it.")]
Backend = Annotated[str | None, typer.Option(help="hopper, ampere, portable or cpu.")]
Rig = Annotated[str | None, typer.Option(help=f"Use one GPU: {', '.join(RIGS)}.")]
Beta = Annotated[float, typer.Option(help="Adds this much of a matrix c.")]
ReduceDtype = Annotated[str | None, typer.Option(help="fp32 sends partial sums unrounded.")]
Model = Annotated[
    str | None, typer.Option(help="A Hugging Face config.json, its folder, or a name on the hub.")
]
Ranks = Annotated[
    int | None, typer.Option("--ranks", "-n", help="How many ranks. By default, one for each GPU.")
]
Iterations = Annotated[int | None, typer.Option(min=1, help="Timed calls a round.")]
WarmupIterations = Annotated[
    int | None, typer.Option(min=0, help="Untimed calls before each round.")
]
Rounds = Annotated[int, typer.Option(min=1, max=100, help="The median round is reported.")]


def read_cases(
    ops: Sequence[str],
    sizes: tuple[int | None, int | None, int | None],
    shapes: Sequence[str] | None,
    suite: str | None,
    default: Callable[[str], Size] | None,
    **fields: Any,
) -> list[Case]:
    """A case for each operation and shape. `default` gives an operation's missing sizes.

    FP8 is for the commands that pass a `scaling`.
    """
    some_size = any(size is not None for size in sizes)
    if some_size + bool(shapes) + (suite is not None) > 1:
        raise ValueError("give only one of --m/--n/--k, --shape and --suite")
    fields["dtype"] = parse_dtype(fields["dtype"], fp8="scaling" in fields)
    fields["scaling"] = scaling_for(fields["dtype"], fields.get("scaling"))
    if (name := fields.get("schedule")) in CUTLASS_SCHEDULES:
        op, fields["schedule"], fields["columns"] = CUTLASS_SCHEDULES[name]
        if op not in ops:
            raise ValueError(f"--schedule {name} belongs to --op {op}")
    cases = []
    for op in ops:
        template = Case(op, *[8 * fields.get("ranks", 1)] * 3, **fields)
        if suite is not None:
            found = shapes_in(suite, op)
        elif shapes:
            found = [parse_shape(shape) for shape in shapes]
        elif default is None and None in sizes:
            raise ValueError("give --shape, --suite, or all of --m, --n and --k")
        else:
            defaults = default(op) if default else (0, 0, 0)
            m, n, k = (d if size is None else size for size, d in zip(sizes, defaults, strict=True))
            found = [(m, n, k)]
        cases += [dataclasses.replace(template, m=m, n=n, k=k) for m, n, k in found]
    if not cases:
        raise ValueError(f"--suite {suite} has no shape for {' or '.join(ops)}")
    return cases


def in_groups(cases: Sequence[Case], counts: Sequence[int], skew: bool) -> list[Case]:
    """`counts` is empty, or has one entry for all the cases, or one for each."""
    if len(counts) not in (0, 1, len(cases)):
        raise ValueError(f"give --groups once, or once for each of the {len(cases)} shapes")
    pairs = zip(cases, itertools.cycle(counts or [0]))
    return [dataclasses.replace(case, groups=count, skew=skew) for case, count in pairs]


def ops_with(schedule: str, ops: Sequence[str]) -> list[str]:
    """Those of the operations that have the schedule; all of them if none does."""
    if schedule in CUTLASS_SCHEDULES:
        return [CUTLASS_SCHEDULES[schedule][0]]
    return [
        op for op in ops if op in COLLECTIVES and schedule in names_of(COLLECTIVES[op])
    ] or list(ops)


def check_rig_and_backend(rig: str | None, backend: str | None) -> None:
    check_choice("--rig", rig, (None, *RIGS))
    check_choice("--backend", backend, (None, "hopper", "ampere", "portable", "cpu"))


def check_backend_takes(backend: str | None, cases: Sequence[Case]) -> None:
    for case in cases:
        variant = Variant(case.dtype, form=case.form, leaves=int(case.invariant))
        if case.groups:
            variant = variant._replace(grouping="rows")
        if backend and (lacked := FAMILIES[backend].lacks(variant)):
            raise ValueError(f"--backend {backend} does not take {lacked}")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be positive and finite, not {value}")


def check_ranks(ranks: int | None, *, simulated: bool = False) -> int | None:
    """Returns how many ranks a launcher has started, if one has."""
    if ranks is not None and not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"--ranks (-n) must be from 1 to {MAX_RANKS}, not {ranks}")
    launched = launched_size()
    if launched is not None and ranks not in (None, launched) and not simulated:
        raise ValueError(f"--ranks is {ranks}, but the launcher started {launched}")
    return launched


def check_outputs(**outputs: tuple[Path | None, set[str]]) -> None:
    """By flag: a file, and the keys that show that the same flag wrote what is there now."""
    taken: dict[Path, str] = {}
    for flag, (path, keys) in outputs.items():
        if path is None or (path.exists() and not path.is_file()):
            continue
        target = path.resolve()
        if taken.setdefault(target, flag) != flag:
            raise ValueError(f"--{taken[target]} and --{flag} name the same file")
        if not all(os.access(each, os.W_OK) for each in [target.parent, *[path] * path.exists()]):
            raise ValueError(f"--{flag}: cannot write {path}")
        if path.exists() and path.stat().st_size and not _has_keys(path, keys):
            raise ValueError(f"--{flag} would overwrite {path}, which it did not write")


def _has_keys(path: Path, keys: set[str]) -> bool:
    try:
        return keys.issubset(json.loads(path.read_bytes()).keys())
    except (OSError, ValueError, AttributeError):
        return False


def parse_wider_dtype(flag: str, text: str | None, dtype: str) -> str:
    """The usual result's dtype, which is the default, or float32."""
    with contextlib.suppress(ValueError):
        if (name := parse_dtype(text or dtype)) in (dtype, "float32"):
            return name
    raise ValueError(f"{flag} must be fp32 or the same as --dtype (bf16 for FP8), not {text!r}")


def check_rig(rig: str | None, cases: Sequence[Case], gpus: int) -> None:
    if rig is not None and not gpus:
        raise ValueError(f"--rig {rig} needs a CUDA GPU")
    for case in cases if rig in ONE_RANK_RIGS else ():
        if case.op != "all_gather_gemm" and (rig == "paced" or case.op in ("gemm", "experts")):
            raise ValueError(f"--rig {rig} cannot show --op {case.op}")
        if rig == "loopback" and (case.op == "mlp" or case.scaling == "block"):
            raise ValueError("--rig loopback cannot show --op mlp or --scaling block")
        # The low-latency kernel deals a row out in pieces of 512 bytes.
        if rig == "loopback" and case.collective == "all-reduce" and case.n % (256 * case.ranks):
            raise ValueError("--rig loopback needs an N that 256 times --ranks divides")
        if (case.n if case.columns else case.rows) % case.ranks:
            raise ValueError(
                f"a rig's ranks are all alike, so --ranks must divide {'MN'[case.columns]}"
            )
