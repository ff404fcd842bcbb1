"""`distgemm explain`."""

import math
from typing import Annotated

import typer

from ...cuda.arguments import MAX_RANKS
from ...runtime.planner import CPU_LINK, NCCL_SMS, Setting
from ...schedules.cost import NVLINK, Link
from ..bench.case import COLLECTIVES, Case
from ..explain import Explanation, in_binary_units
from . import cases as flags
from .dtypes import ReduceDtype, parse_wider_dtype
from .tables import print_table

_SMS = 132  # of an H100 SXM or an H200
_TRANSPORTS = {"peer": "peer memory", "nccl": "nccl"}


def _link(default: Link, bandwidth: float | None, latency: float | None) -> Link:
    if bandwidth is not None and not 0 < bandwidth < math.inf:
        raise ValueError(f"--link-bandwidth must be a positive number of GB/s, not {bandwidth}")
    if latency is not None and not 0 <= latency < math.inf:
        raise ValueError(f"--link-latency must be zero or more microseconds, not {latency}")
    return Link.nominal(
        default.bandwidth if bandwidth is None else bandwidth * 1e9,
        default.latency if latency is None else latency / 1e6,
    )


def _setting(backend: str | None, dtype: str, transport: str, link: Link, sms: int) -> Setting:
    if backend not in (None, "hopper", "portable", "cpu"):
        raise ValueError(f"--backend must be hopper, portable or cpu, not {backend!r}")
    if transport not in _TRANSPORTS:
        raise ValueError(f"--transport must be peer or nccl, not {transport!r}")
    if backend == "hopper" and dtype == "float32":
        raise ValueError("--backend hopper does not take --dtype fp32")
    if backend == "cpu":
        if transport == "nccl":
            raise ValueError("--transport nccl needs GPUs, not --backend cpu")
        return Setting(backend, "shared memory", link, 0)
    if transport == "nccl":
        sms = min(sms, max(sms, _SMS) - NCCL_SMS)
    best = "portable" if dtype == "float32" else "hopper"
    return Setting(backend or best, _TRANSPORTS[transport], link, sms)


def _print_explanation(case: Case, sent_type: str, setting: Setting) -> None:
    explanation, link = Explanation(case, sent_type, setting), setting.link
    plan, local = explanation.plan, "x".join(map(str, case.local()))
    sms = f", {setting.sms} SMs" if setting.sms else ""
    launches = f"one launch with tiles of {plan.kernel}" if plan.kernel else "a launch per region"
    typer.echo(
        f"{case.op} on {case.ranks} ranks, {case.operands}\n"
        f"Shape:   {case.rows}x{case.n}x{case.k} global, {local} local (MxNxK)\n"
        f"Backend: {setting.backend} over {setting.transport}{sms}\n"
        f"Link:    {link.bandwidth / 1e9:g} GB/s and {link.latency * 1e6:g} us, "
        "assumed, not measured\n"
        f"Choice:  {plan.schedule} in {plan.chunking}, {launches}\n"
        f"Why:     {plan.why}\n"
        f"Memory:  {in_binary_units(explanation.shared_bytes)} of shared buffers on each rank\n"
    )
    print_table(explanation.alternatives(), figures=["predicted"])
    for name, reason in explanation.left_out().items():
        typer.echo(f"auto leaves {name} out: {reason}.")
    typer.echo("\nThe ranks' parts of D = A @ B:\n")
    print_table(explanation.holdings(), figures=["rank", "sends"])
    blocks = f"; block r is rank r's share of D's {'columns' if case.columns else 'rows'}"
    if case.scaling and case.collective == "gather":
        sent_type = f"{case.dtype} with each row's scales"
    typer.echo(
        f"\nWhat is sent, in {sent_type}. Ranks count modulo {case.ranks}"
        f"{blocks * (case.collective != 'gather')}:\n"
    )
    print_table(explanation.traffic(), figures=["size"])


def explain(
    op: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(COLLECTIVES)}. By default, the first with the schedule."),
    ] = None,
    ranks: Annotated[int, typer.Option(help="How many ranks.")] = 8,
    m: flags.M = None,
    n: flags.N = None,
    k: flags.K = None,
    batches: flags.Batches = 1,
    shape: flags.Shapes = None,
    suite: flags.Suite = None,
    dtype: flags.Dtype = "bf16",
    scaling: flags.Scaling = None,
    sparse: flags.Sparse = False,
    schedule: flags.Schedule = "auto",
    reduce_dtype: ReduceDtype = None,
    backend: Annotated[str | None, typer.Option(help="hopper, portable or cpu.")] = None,
    transport: Annotated[str, typer.Option(help="peer or nccl.")] = "peer",
    sms: Annotated[int, typer.Option(min=1, help="The SMs that a rank may use.")] = _SMS,
    link_bandwidth: Annotated[
        float | None, typer.Option(help="GB/s one way. By default, NVLink's between H100s.")
    ] = None,
    link_latency: Annotated[float | None, typer.Option(help="Microseconds a chunk.")] = None,
) -> None:
    """Show the plan for a call, its rivals, and who sends what. Needs no GPU. Shapes are global."""
    if op is not None and op not in COLLECTIVES:
        raise ValueError(f"--op must be one of {', '.join(COLLECTIVES)}, not {op!r}")
    if not 2 <= ranks <= MAX_RANKS:
        raise ValueError(f"--ranks must be from 2 to {MAX_RANKS}, not {ranks}")
    cases = flags.read_cases(
        [op or flags.ops_with(schedule, list(COLLECTIVES))[0]],
        (m, n, k),
        shape,
        suite,
        None,
        ranks=ranks,
        batches=batches,
        dtype=dtype,
        scaling=scaling,
        sparse=sparse,
        schedule=schedule,
    )
    if reduce_dtype is not None and cases[0].collective == "gather":
        raise ValueError("--reduce-dtype needs --op gemm_reduce_scatter or gemm_all_reduce")
    sent_type = parse_wider_dtype("--reduce-dtype", reduce_dtype, cases[0].result_dtype)
    link = _link(CPU_LINK if backend == "cpu" else NVLINK, link_bandwidth, link_latency)
    setting = _setting(backend, cases[0].dtype, transport, link, sms)
    for index, case in enumerate(cases):
        if index:
            typer.echo("\n")
        _print_explanation(case, sent_type, setting)
