"""`distgemm tune`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...gemms.hopper import tuning
from ..bench.case import Case
from ..terminal import progress, table
from . import cases as flags

if TYPE_CHECKING:
    from ..bench.tuner import Outcome


def _print_outcomes(outcomes: Mapping[Case, "Outcome"]) -> None:
    rows = [
        {
            "MxNxK": f"{case.m}x{case.n}x{case.k}" + f"x{case.batches}" * (case.batches > 1),
            "analytic choice": str(analytic),
            "its time": f"{seconds[analytic] * 1e6:.1f} us",
            "stored": "the same" if winner == analytic else str(winner),
            "time": f"{seconds[winner] * 1e6:.1f} us",
            "TFLOP/s": f"{case.flops / seconds[winner] / 1e12:.4g}",
            "speed-up": f"{seconds[analytic] / seconds[winner]:.3f}",
        }
        for case, (_, analytic, winner, seconds) in outcomes.items()
    ]
    typer.echo(table(rows, ("its time", "time", "TFLOP/s", "speed-up")))


def tune(
    m: flags.M = None,
    n: flags.N = None,
    k: flags.K = None,
    batches: flags.Batches = 1,
    shape: flags.Shapes = None,
    suite: flags.Suite = None,
    dtype: Annotated[str, typer.Option(help="bf16 or fp16.")] = "bf16",
    layout: flags.Layout = "nt",
    beta: flags.Beta = 0.0,
    bias: flags.Bias = False,
    activation: flags.Activation = None,
    sms: Annotated[int | None, typer.Option(min=1, help="Tune for this dg.limit_sms.")] = None,
    candidates: Annotated[int, typer.Option(min=1, help="Tilings measured for a shape.")] = 6,
    file: Annotated[
        Path | None,
        typer.Option("--file", metavar="FILE", help="By default, the one that calls read."),
    ] = None,
) -> None:
    """Measure tilings of local GEMMs on this GPU, and store the winners for later runs."""
    cases = flags.read_cases(
        ["gemm"],
        (m, n, k),
        shape,
        suite,
        None,
        batches=batches,
        dtype=dtype,
        layout=layout,
        beta=beta,
        bias=bias,
        activation=activation,
    )
    if cases[0].dtype == "float32":
        raise ValueError("--dtype fp32 runs on cuBLAS, so it has no tilings to tune")
    path = file or tuning.tuning_path()
    tuning.read(path)  # refuses a damaged file before anything is measured

    from ..bench import tuner

    outcomes: dict[Case, Outcome] = {}
    with tuner.open_gpu() as gpu:
        sms = min(gpu.sms, sms or gpu.sms)
        try:
            for case in progress(dict.fromkeys(cases), "Tuning"):
                outcome = tuner.tune(case, gpu, sms, candidates)
                winner = None if outcome.winner == "cuBLAS" else outcome.winner
                tuning.add(path, {outcome.lookup: winner})
                outcomes[case] = outcome
        finally:  # what was measured before a failure has been stored
            if outcomes:
                typer.echo(f"{gpu.name}, {sms} SMs, {cases[0].dtype}, layout {layout}\n")
                _print_outcomes(outcomes)
                typer.echo(f"\nStored in {path}")
    if path.resolve() != tuning.tuning_path().resolve():
        typer.echo(f"To use it, set DISTGEMM_TUNING_FILE={path.resolve()}")
