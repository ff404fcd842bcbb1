"""`distgemm study`."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ...cuda.arguments import MAX_RANKS
from ...launch import launched_size
from ...launch.gpus import visible_gpus
from ...schedules import SCHEDULES
from .. import machine as machines
from ..bench.case import (
    COLLECTIVES,
    CUTLASS_SCHEDULES,
    ONE_RANK_RIGS,
    Case,
    check_choice,
    parse_dtype,
    parse_shape,
)
from ..doctor.software import gpu_memory_gb
from ..study import folder, layers, report, shape_table, sizing, tables
from ..study.analysis import curves_of
from ..study.layers import GATHERS, REDUCTIONS, Layer, Model, parse_sizes
from ..study.points import SCALINGS, points_of
from ..study.projection_pool import project_all
from ..study.results import Method, Outcome, Study
from ..study.supervisor import Interrupted, Supervisor, parse_launcher
from ..terminal import microseconds, progress, table
from . import cases as flags

_OPS = (*COLLECTIVES, "experts")
_TOKENS = [64, 512, 2048, 8192]
_SCHEDULES = ("auto", *{name: 0 for names in SCHEDULES.values() for name in names})
# A Llama-3-70B MLP at a sixteenth of its width, which CPU ranks get through in a minute or two.
_CPU_LAYERS = layers.with_tokens(
    [Layer("MLP gate and up", 1, 3584, 512, GATHERS), Layer("MLP down", 1, 512, 1792, REDUCTIONS)],
    [64, 512],
)


def _sizes(what: str, *names: str) -> object:
    return typer.Option(*names, metavar="SIZES", help=f"{what}: 1,2,4, or 8:64:8 with its end.")


def _names(help: str) -> object:
    return typer.Option(metavar="NAMES", help=help)


def _listed(texts: Sequence[str] | None, default: str = "") -> list[str]:
    """A flag that may be repeated, or list several names with commas."""
    names = (name.strip() for name in ",".join(texts or [default]).split(","))
    return list(dict.fromkeys(filter(None, names)))


def _chosen(
    flag: str, texts: list[str] | None, choices: tuple[str, ...], default: str
) -> list[str]:
    names = _listed(texts, default)
    for name in names or [""] * bool(texts):
        check_choice(flag, name, choices)
    return names


def _doubling(most: int) -> list[int]:
    """Powers of two and then `most`, without one that is too near it to tell anything."""
    return [*(1 << power for power in range(most.bit_length()) if 1.5 * (1 << power) <= most), most]


def _read_layers(
    sizes: tuple[str | None, str | None, str | None],
    shape: list[str] | None,
    suite: str | None,
    model: str | None,
    file: Path | None,
    default: list[Layer],
) -> tuple[list[Layer], Model | None]:
    ms, ns, ks = (
        None if text is None else parse_sizes(flag, text)
        for flag, text in zip(("--m", "--n", "--k"), sizes, strict=True)
    )
    if sum(each is not None for each in (ns or ks, shape or None, suite, model, file)) > 1:
        raise ValueError("give only one of --n/--k, --shape, --suite, --model and --shapes")
    if ns or ks:
        if not (ms and ns and ks):
            raise ValueError("give all of --m, --n and --k")
        return layers.grid(ms, ns, ks), None
    if ms and (shape or file):
        raise ValueError("--shape and --shapes give M themselves, so leave --m out")
    if shape:
        return [Layer("", *parse_shape(text)) for text in shape], None
    if file is not None:
        return shape_table.read_layers(file), None
    if model is not None:
        from ..study.model import read_model  # which imports torch and transformers

        return (whole := read_model(model)).layers(ms or _TOKENS), whole
    found = default if suite is None else layers.of_suite(suite)
    return layers.with_tokens(found, ms) if ms else found, None


def _check_hardware(study: Study, gpus: int, *, elsewhere: bool) -> None:
    """With `elsewhere`, the ranks run on hosts whose GPUs cannot be counted from here."""
    method, cases = study.method, study.cases(projected=False)
    if not cases:
        if method.rig or method.backend:
            raise ValueError("--rig and --backend are for measuring; add --measure-up-to")
        return
    most = max(case.ranks for case in cases)
    flags.check_rig(method.rig, [case for case in cases if case.ranks > 1], gpus or elsewhere)
    if method.rig in ONE_RANK_RIGS and elsewhere:
        raise ValueError(f"--rig {method.rig} is one process, so leave --start-with out")
    flags.check_backend_takes(method.backend, cases)
    if method.backend not in (None, "cpu") and not (gpus or elsewhere):
        raise ValueError(f"--backend {method.backend} needs a CUDA GPU")
    if 0 < gpus < most and not (method.rig or elsewhere):
        raise ValueError(
            f"{most} ranks need {most} GPUs, and this host has {gpus}; "
            "use --rig scaled, --project MACHINE, or --start-with for several hosts"
        )


def _measure(out: Path, study: Study, timeout: float, launcher: list[str] | None) -> None:
    total = len(study.cases(projected=False))
    if total:
        left = total - len(study.measured)
        typer.echo(f"{left} of {total} cases to measure, into {out}", err=True)

    def show(case: Case, outcome: Outcome) -> None:
        result = f"FAILED: {outcome.error}" if outcome.error else f"{microseconds(outcome.time)} us"
        count = f"[{len(study.measured):{len(str(total))}}/{total}]"
        typer.echo(f"{count} {case}, {outcome.source}: {result}", err=True)

    try:
        Supervisor(out, study, timeout, launcher, show).measure()
    except Interrupted as interruption:
        report.write_table(out, study)
        typer.echo(
            f"Stopped after {len(study.measured)} of {total} cases. The same command resumes.",
            err=True,
        )
        raise typer.Exit(interruption.status) from None


def _conclude(out: Path, study: Study) -> None:
    curves = curves_of(study)
    for answer in sizing.answers(study, curves):
        listed = f"{table(answer.rows, answer.figures)}\n\n" if answer.rows else ""
        typer.echo(f"{answer.headline}\n\n{listed}{textwrap.fill(answer.basis, 100)}\n")
    if rows := tables.advice(study, curves):
        typer.echo("\n".join([*study.notes().values(), "", table(rows, tables.ADVICE_FIGURES)]))
        typer.echo(f"\n{textwrap.fill(tables.explain_advice(study), 100)}")
    typer.echo(f"Report: {out / folder.PAGE}, with {folder.TABLE} and {folder.RESULTS} beside it")
    if not report.can_plot():
        typer.echo(
            "The report has no plots, because matplotlib is not installed. Install it (the extra "
            "`plot`) and repeat the command: nothing is measured again.",
            err=True,
        )
    if failed := sum(outcome.error is not None for outcome in study.measured.values()):
        total = len(study.measured)
        typer.echo(f"{failed} of {total} cases failed; --retry measures them again.", err=True)
        raise typer.Exit(1)


def study(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where results go. A study there is resumed.")
    ],
    ranks: Annotated[str | None, _sizes("Rank counts", "--ranks", "-n")] = None,
    scaling: Annotated[
        list[str] | None, _names("strong (default), weak (M times the ranks), or both.")
    ] = None,
    op: Annotated[
        list[str] | None, _names(f"{', '.join(_OPS)}. By default, the first two.")
    ] = None,
    schedule: Annotated[
        list[str] | None, _names("auto (default), or schedules' or CUTLASS's names.")
    ] = None,
    dtype: Annotated[list[str] | None, _names("bf16 (default), fp16, fp32.")] = None,
    m: Annotated[str | None, _sizes("Rows, or a model's or suite's tokens")] = None,
    n: Annotated[str | None, _sizes("Columns")] = None,
    k: Annotated[str | None, _sizes("The inner dimension")] = None,
    shape: flags.Shapes = None,
    groups: Annotated[int, typer.Option(min=0, help="For --op experts: their number.")] = 0,
    top_k: flags.TopK = 0,
    suite: flags.Suite = None,
    model: flags.Model = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="For --model. By default, the machine's or this host's."),
    ] = None,
    shapes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV file with columns m, n and k.")
    ] = None,
    project: Annotated[
        str | None,
        typer.Option(
            metavar="MACHINE",
            help=f"Predict instead of measuring: {', '.join(machines.BUILT_IN)}, or a file.",
        ),
    ] = None,
    measure_up_to: Annotated[
        int | None,
        typer.Option(metavar="RANKS", help="With --project, also measure up to this many ranks."),
    ] = None,
    min_efficiency: Annotated[
        float, typer.Option(metavar="PERCENT", help="What a recommended rank count must reach.")
    ] = 70,
    rig: flags.Rig = None,
    backend: flags.Backend = None,
    iterations: flags.Iterations = None,
    warmup_iterations: flags.WarmupIterations = None,
    rounds: flags.Rounds = 5,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="A point that takes longer fails.")
    ] = 600,
    retry: Annotated[bool, typer.Option("--retry", help="Measure failed points again.")] = False,
    start_with: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Starts ranks on a cluster: 'srun --ntasks {ranks}'."),
    ] = None,
) -> None:
    """Measure or project how layers scale, and write a report. All shapes are global."""
    if launched_size() is not None:
        raise ValueError(
            "a study starts its own ranks, so run it once and name the launcher, "
            "as in --start-with 'mpirun -n {ranks}'"
        )
    flags.check_rig_and_backend(rig, backend)
    if not 1 <= min_efficiency <= 100:
        raise ValueError(f"--min-efficiency must be from 1 to 100 percent, not {min_efficiency}")
    flags.check_positive(timeout=timeout, gpu_memory=gpu_memory)
    if measure_up_to is not None and project is None:
        raise ValueError("--measure-up-to needs --project")
    machine = None if project is None else machines.load(project)
    launcher = None if start_with is None else parse_launcher(start_with)
    measures = machine is None or measure_up_to is not None
    gpus = len(visible_gpus()) if measures and backend != "cpu" else 0
    on_cpu = measures and (backend == "cpu" or not (gpus or launcher))

    if ranks is not None:
        counts = parse_sizes("--ranks", ranks, MAX_RANKS)
    else:
        most = machine.gpus_per_domain if machine else 8 if rig or launcher else gpus or 2
        counts = _doubling(min(most, MAX_RANKS))
    measured = [count for count in counts if machine is None or count <= (measure_up_to or 0)]
    if measures and not measured:
        raise ValueError(f"--measure-up-to {measure_up_to} is below every count in --ranks")

    scalings = _chosen("--scaling", scaling, (*SCALINGS, "both"), "strong")
    default = _CPU_LAYERS if on_cpu else layers.of_suite("llama-3-70b")
    found, whole = _read_layers((m, n, k), shape, suite, model, shapes, default)
    if groups and not (shape or shapes or n):
        raise ValueError("experts need their sizes from --shape, --shapes, or --m, --n and --k")
    points = points_of(
        found,
        ops=_chosen("--op", op, _OPS, "all_gather_gemm" * (rig == "paced")),
        schedules=_chosen("--schedule", schedule, (*_SCHEDULES, *CUTLASS_SCHEDULES), "auto"),
        dtypes=[parse_dtype(name) for name in _listed(dtype, "bf16") or [""]],
        scalings=SCALINGS if "both" in scalings else scalings,
        measured=measured,
        projected=counts if machine else [],
        routing=(groups, top_k),
    )
    method = Method(rig, backend, iterations, warmup_iterations, rounds)
    if whole and not gpu_memory:
        gpu_memory = machine.memory_gb if machine else gpu_memory_gb() if gpus else None
    planned = Study(points, method, min_efficiency / 100, machine, model=whole)
    planned.gpu_memory_gb = gpu_memory
    _check_hardware(planned, gpus, elsewhere=launcher is not None)

    with folder.occupied(out):
        folder.resume(out, planned, retry=retry)
        if machine is not None:
            cases = planned.cases(projected=True)
            planned.projected |= progress(project_all(cases, machine), "Projecting", len(cases))
        folder.save(out, planned)
        if on_cpu and not launcher and measured[-1] > (cores := len(os.sched_getaffinity(0))):
            typer.echo(f"Warning: {measured[-1]} CPU ranks take turns on {cores} cores.", err=True)
        _measure(out, planned, timeout, launcher)
        report.write_table(out, planned)
        report.write_page(out, planned)
    _conclude(out, planned)
