"""`distgemm bench`."""

import functools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ...launch.gpus import visible_gpus
from ...launch.start import start_ranks
from ..bench.case import COLLECTIVES, ONE_RANK_RIGS, OPERATIONS, Size
from . import cases as flags

_FIRST_LOOK_SECONDS = 0.004  # a turn on CPU ranks, when no shape is given


def _default_size(op: str, ranks: int, shrink: int) -> Size:
    """A Llama-3-70B MLP's share for each rank, scaled down where there is no whole GPU for it."""
    tokens, hidden, share = 8192 // shrink, 8192 // shrink, 3584 // shrink
    if op == "experts":  # Qwen3-235B's
        return tokens * ranks, 1536 // shrink, 4096 // shrink
    if op in ("gemm", "all_gather_gemm"):
        return tokens, 2 * share * (ranks if op != "gemm" else 1), hidden
    return (tokens, share * ranks, hidden) if op == "mlp" else (tokens, hidden, share * ranks)


def bench(
    op: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(OPERATIONS)}. By default, the collectives."),
    ] = None,
    m: flags.M = None,
    n: flags.N = None,
    k: flags.K = None,
    batches: flags.Batches = 1,
    shape: flags.Shapes = None,
    suite: flags.Suite = None,
    dtype: flags.Dtype = "bf16",
    scaling: flags.Scaling = None,
    sparse: flags.Sparse = False,
    groups: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Weights that share the M rows; once, or once for each shape."),
    ] = None,
    skew: Annotated[bool, typer.Option("--skew", help="Uneven groups, some empty.")] = False,
    top_k: flags.TopK = 0,
    backward: Annotated[bool, typer.Option("--backward", help="Of experts: time it too.")] = False,
    layout: flags.Layout = "nt",
    alpha: Annotated[float, typer.Option(help="Scales the product.")] = 1.0,
    beta: flags.Beta = 0.0,
    bias: flags.Bias = False,
    activations: Annotated[
        list[str] | None,
        typer.Option("--activation", help=f"{flags.ACTIVATION_NAMES}; may be repeated."),
    ] = None,
    invariant: Annotated[
        bool, typer.Option("--invariant", help="With invariant=True, beside the ordinary call.")
    ] = False,
    schedule: flags.Schedule = "auto",
    backend: flags.Backend = None,
    ranks: flags.Ranks = None,
    rig: flags.Rig = None,
    iterations: flags.Iterations = None,
    warmup_iterations: flags.WarmupIterations = None,
    rounds: flags.Rounds = 5,
    turn_seconds: Annotated[
        float | None,
        typer.Option(min=0.001, max=60, help="Of timed calls in a round, after as many untimed."),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Save the results.")
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Save one call's timeline for Perfetto."),
    ] = None,
) -> None:
    """Time an operation beside its baselines, and check every element. All shapes are global."""
    flags.check_rig_and_backend(rig, backend)
    results, timeline = {"version", "hardware", "effort", "results"}, {"traceEvents", "otherData"}
    flags.check_outputs(json=(json, results), trace=(trace, timeline))
    if groups and op is None:
        op = "experts" if top_k else "gemm"
    simulated = rig in ONE_RANK_RIGS
    launched = flags.check_ranks(ranks, simulated=simulated)
    gpus = 0 if backend == "cpu" else len(visible_gpus())
    if simulated and (launched or 1) > 1:
        raise ValueError(f"--rig {rig} is one process, so start it without a launcher")
    if simulated:
        count = ranks or 8
    else:
        count = ranks or launched or (1 if op == "gemm" else 2 if rig or not gpus else gpus)
    if count == 1 and (rig or op in (*COLLECTIVES, "mlp")):
        raise ValueError(f"{f'--rig {rig}' if rig else f'--op {op}'} needs --ranks 2 or more")

    possible = ["gemm"] if count == 1 else ["all_gather_gemm"] if rig == "paced" else [*COLLECTIVES]
    # Another host's GPUs cannot be counted from here, so a launcher's ranks are taken to have one.
    whole_gpus = gpus > 0 and (simulated or gpus >= count or gpus > 1)
    cases = flags.read_cases(
        [op] if op else flags.ops_with(schedule, possible),
        (m, n, k),
        shape,
        suite,
        functools.partial(
            _default_size, ranks=count, shrink=1 if whole_gpus else 8 if gpus else 64
        ),
        ranks=count,
        batches=batches,
        dtype=dtype,
        scaling=scaling,
        sparse=sparse,
        schedule=schedule,
        layout=layout,
        alpha=alpha,
        beta=beta,
        bias=bias,
        invariant=invariant,
        groups=groups[0] if groups and op == "experts" else 0,
        top_k=top_k,
        backward=backward,
    )
    cases = flags.in_groups(cases, groups or [], skew)
    if activations:
        cases = [replace(case, activation=name) for name in activations for case in cases]
    flags.check_rig(rig, cases, gpus)
    flags.check_backend_takes(backend, cases)
    if trace is not None and (len(cases) > 1 or cases[0].op not in COLLECTIVES):
        raise ValueError(f"--trace needs one shape and one --op of {', '.join(COLLECTIVES)}")
    if launched is None and count > 1 and not simulated:
        raise typer.Exit(start_ranks(count, ["-m", "distgemm", *sys.argv[1:]], use_gpus=gpus > 0))

    from ..bench import job
    from ..bench.timing import Effort

    if not (turn_seconds or gpus or m or n or k or shape or suite):
        turn_seconds = _FIRST_LOOK_SECONDS
    effort = Effort(iterations, warmup_iterations, rounds, turn_seconds or Effort.seconds)
    if not job.run(cases, effort, rig, backend, json, trace):
        raise typer.Exit(1)
