"""`distgemm explain`."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ...cuda.arguments import MAX_RANKS
from ...gemms.hopper.config import default_sent_type
from ...runtime.task import Setting
from ...schedules.cost import CPU_LINK, NCCL_SMS, NVLINK, Link
from ...schedules.program import number_hosts
from ..bench.case import COLLECTIVES, Case, Size, check_choice
from ..explain import Explanation, in_binary_units, in_words, kernels_of
from ..machine import H200
from ..study.projection import shrunk
from ..terminal import table
from . import cases as flags
from .cases import parse_wider_dtype

_TOKENS = 2048
_SMS = 132  # of an H100 SXM or an H200
_TRANSPORTS = {"peer": "peer memory", "nccl": "nccl"}
_MOST_ELEMENTS = 1 << 28  # of a rank's result, for all its tiles to be played through
_MOST_BYTES = 512 << 30  # more than any GPU has
_MEANINGS = {
    "sequential": "The transfer and one whole GEMM run one after the other, with no overlap.",
    "rotate": "Each rank multiplies its own shard first, and each other one as it arrives.",
    "direct": "Each finished block of the product goes straight to the rank that adds it up.",
    "ring": "Running sums pass from rank to rank, while each computes its next block.",
    "one-shot": "Each rank sends its whole product to every rank, and all add them up.",
    "two-shot": "Each rank adds up one block of the product, and sends that total to all.",
    "hierarchical": "Each block crosses between two hosts once, and is shared or added there.",
    "nccl": "NCCL's own collective and one whole GEMM run one after the other.",
}


def _link(name: str, default: Link, bandwidth: float | None, latency: float | None) -> Link:
    flags.check_positive(**{f"{name}_bandwidth": bandwidth})
    if latency is not None and not 0 <= latency < math.inf:
        raise ValueError(f"--{name}-latency must be zero or more microseconds, not {latency}")
    return Link.nominal(
        default.bandwidth if bandwidth is None else bandwidth * 1e9,
        default.latency if latency is None else latency / 1e6,
    )


def _setting(backend: str | None, case: Case, transport: str, link: Link, sms: int) -> Setting:
    flags.check_rig_and_backend(None, backend)
    check_choice("--transport", transport, tuple(_TRANSPORTS))
    flags.check_backend_takes(backend, [case])
    if backend == "cpu":
        if transport == "nccl":
            raise ValueError("--transport nccl needs GPUs, not --backend cpu")
        return Setting(backend, "shared memory", link, 0)
    best = "portable" if case.dtype == "float32" else "hopper"
    return Setting(backend or best, _TRANSPORTS[transport], link, sms)


def _on_hosts(setting: Setting, ranks: int, count: int, network: Link) -> Setting:
    """Neighbouring ranks share a host, as launchers place them."""
    if not 1 <= count <= ranks:
        raise ValueError(f"--hosts must be from 1 to the number of ranks, not {count}")
    if count == 1:
        return setting
    if setting.backend == "cpu":
        raise ValueError("--hosts needs GPUs, because CPU ranks must share one host")
    if not (hosts := number_hosts([rank * count // ranks for rank in range(ranks)])):
        return setting._replace(transport="nccl", link=network)
    transport = "nccl" if setting.has_nccl else "peer memory and nccl"
    return setting._replace(transport=transport, network=network, hosts=hosts)


def _rates(link: Link) -> str:
    return f"{link.bandwidth / 1e9:g} GB/s and {link.latency * 1e6:g} us, assumed, not measured"


def _played(case: Case) -> Case:
    """The case whose tiles the cost model plays through, which is slow if they are very many."""
    m, n, k = case.local()
    if (size := 2 * (m * k + k * n + m * n)) > _MOST_BYTES:
        raise ValueError(
            f"a rank's matrices for {case.rows}x{case.n}x{case.k} would take "
            f"{in_binary_units(size)}, and the limit is {in_binary_units(_MOST_BYTES)}"
        )
    tall = m * max(n, 256) > _MOST_ELEMENTS
    return shrunk(dataclasses.replace(case, m=case.rows, batches=1)) if tall else case


def _print_explanation(title: str, case: Case, sent_type: str, setting: Setting) -> None:
    played, link = _played(case), setting.link
    explanation = Explanation(case, played, sent_type, setting)
    plan, local = explanation.plan, "x".join(map(str, case.local()))
    sms = f", {setting.sms} SMs" if setting.sms else ""
    launches = kernels_of(plan.schedule, plan.chunking, plan.executor)
    network = f"Network: {_rates(setting.network)}\n" if setting.network else ""
    typer.echo(
        f"{title}{case.op} on {case.ranks} ranks, {case.operands}\n"
        f"Shape:   {case.rows}x{case.n}x{case.k} global, {local} local (MxNxK)\n"
        f"Backend: {setting.backend} over {setting.transport}{sms}\n"
        f"Link:    {_rates(link)}\n{network}"
        f"Choice:  {plan.schedule}, with {launches}\n"
        f"         {_MEANINGS.get(plan.schedule, '')}\n"
        f"Sending: {in_words(plan.chunking)}\n"
        f"Why:     {plan.why}\n"
        f"Memory:  {in_binary_units(explanation.shared_bytes)} of shared buffers on each rank\n"
    )
    if played is not case:
        typer.echo(
            f"The choice and the times are for M = {played.m}. More rows repeat its pattern.\n"
        )
    typer.echo(table(explanation.alternatives(), ["predicted"]))
    for name, reason in explanation.left_out().items():
        typer.echo(f"auto leaves {name} out: {reason}.")
    typer.echo("\nThe ranks' parts of D = A @ B:\n")
    typer.echo(table(explanation.holdings(), ["rank", "sends"]))
    if plan.executor == "nccl":
        typer.echo("\nNCCL chooses who sends what.")
        return
    blocks = f"; block r is rank r's share of D's {'columns' if case.columns else 'rows'}"
    if case.scaling and case.collective == "gather":
        sent_type = f"{case.dtype} with each row's scales"
    typer.echo(
        f"\nWhat is sent, in {sent_type}. Ranks count modulo {case.ranks}"
        f"{blocks * (case.collective != 'gather')}:\n"
    )
    typer.echo(table(explanation.traffic(), ["size"]))
    if crossing := explanation.between_hosts():
        typer.echo(f"\nBetween the hosts: {crossing}.")


def _calls_of(name: str, ops: list[str], ranks: int, m: int) -> Iterator[tuple[str, str, Size]]:
    """Each of a model's GEMMs, with the first of the operations that suits it."""
    from ..study.model import read_model  # which imports torch and transformers

    model = read_model(name)
    cut = f" {ranks} ranks would cut an attention head." * bool(model.head_groups % ranks)
    typer.echo(f"The model is {model}.{cut}\n")
    for layer in model.layers([m]):
        if suited := [op for op in ops if op in layer.ops]:
            yield f"{layer.name}: ", suited[0], (m, layer.n, layer.k)


def explain(
    op: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(COLLECTIVES)}. By default, the first with the schedule."),
    ] = None,
    ranks: Annotated[int, typer.Option("--ranks", "-n", help="How many ranks.")] = 8,
    m: flags.M = None,
    n: flags.N = None,
    k: flags.K = None,
    batches: flags.Batches = 1,
    shape: flags.Shapes = None,
    suite: flags.Suite = None,
    model: flags.Model = None,
    dtype: flags.Dtype = "bf16",
    scaling: flags.Scaling = None,
    sparse: flags.Sparse = False,
    schedule: flags.Schedule = "auto",
    reduce_dtype: flags.ReduceDtype = None,
    backend: flags.Backend = None,
    transport: Annotated[str, typer.Option(help="peer or nccl.")] = "peer",
    sms: Annotated[int, typer.Option(min=1, help="The SMs that a rank may use.")] = _SMS,
    link_bandwidth: Annotated[
        float | None, typer.Option(help="GB/s one way. By default, NVLink's between H100s.")
    ] = None,
    link_latency: Annotated[float | None, typer.Option(help="Microseconds a chunk.")] = None,
    hosts: Annotated[int, typer.Option(help="How many hosts the ranks are on.")] = 1,
    network_bandwidth: Annotated[
        float | None, typer.Option(help="GB/s between hosts, for each GPU. By default 50.")
    ] = None,
    network_latency: Annotated[
        float | None, typer.Option(help="Microseconds. By default 15.")
    ] = None,
) -> None:
    """Show the plan for a call, its rivals, and who sends what. Needs no GPU. Shapes are global."""
    check_choice("--op", op, (None, *COLLECTIVES))
    if not 2 <= ranks <= MAX_RANKS:
        raise ValueError(f"--ranks must be from 2 to {MAX_RANKS}, not {ranks}")
    ops = [op] if op else flags.ops_with(schedule, list(COLLECTIVES))
    calls = [("", ops[0], (m, n, k))]
    if model is not None:
        if shape or suite or (n, k) != (None, None):
            raise ValueError("--model gives N and K itself, so give only --m, the number of tokens")
        calls = list(_calls_of(model, ops, ranks, _TOKENS if m is None else m))
    form: dict[str, Any] = {
        "batches": batches,
        "dtype": dtype,
        "scaling": scaling,
        "sparse": sparse,
    }
    form |= {"ranks": ranks, "schedule": schedule}
    titled = [
        (title, case)
        for title, name, sizes in calls
        for case in flags.read_cases([name], sizes, shape, suite, None, **form)
    ]
    cases = [case for _, case in titled]
    if reduce_dtype is not None and all(case.collective == "gather" for case in cases):
        raise ValueError("--reduce-dtype needs --op gemm_reduce_scatter or gemm_all_reduce")
    sent_type = parse_wider_dtype("--reduce-dtype", reduce_dtype, cases[0].result_dtype)
    if reduce_dtype is None:
        sent_type = default_sent_type(sent_type, sent_type)
    link = _link("link", CPU_LINK if backend == "cpu" else NVLINK, link_bandwidth, link_latency)
    setting = _setting(backend, cases[0], transport, link, sms)
    network = _link("network", H200.network, network_bandwidth, network_latency)
    setting = _on_hosts(setting, ranks, hosts, network)
    if setting.has_nccl:
        setting = setting._replace(sms=min(sms, max(sms, _SMS) - NCCL_SMS))
    elif schedule == "nccl":
        raise ValueError("--schedule nccl needs --transport nccl, or several --hosts")
    for index, (title, case) in enumerate(titled):
        sent = case.result_dtype if case.collective == "gather" else sent_type
        _print_explanation("\n\n" * bool(index) + title, case, sent, setting)
