"""Predicts a case's times on a described machine, with the planner's own cost model.

That model knows one GPU, the H200. Another GPU, or a GEMM whose time is known, is that one under a
slower or faster clock: the link is converted to the clock, and the predictions are converted back.
"""

import dataclasses

from ...gemms.hopper import choice
from ...runtime import planner
from ...runtime.task import Setting, Task
from ...schedules import build_programs, nccl, sequential
from ...schedules.cost import NCCL_SMS, Link, longest, predict_stepwise
from ...schedules.program import Problem, number_hosts
from ..bench.case import Case
from ..explain import task_of
from ..machine import Description
from .results import Outcome

_RATED = Case("gemm", 8192, 8192, 8192)  # whose speed a description gives
_MOST_ELEMENTS = 1 << 26  # of a result whose tiles are played through one by one
_WIDEST = 1 << 30  # elements that are left when the rows can shrink no further
_TILE = 256  # each rank keeps this many rows, so that shrinking never narrows a tile


def _task(case: Case) -> Task:
    """The model takes the other ranks to mirror this one, so all get the largest shard."""
    if case.op == "gemm":
        case = dataclasses.replace(case, op="gemm_reduce_scatter")
    task = task_of(case, case.dtype)
    sizes = (max(task.problem.sizes),) * case.ranks
    return task._replace(problem=dataclasses.replace(task.problem, sizes=sizes))


def _modelled_gemm(case: Case, setting: Setting) -> float:
    task = _task(Case("gemm", *case.local(), dtype=case.dtype))
    return setting.product_seconds(task, task.problem.whole)


def shrunk(case: Case) -> Case:
    """Beyond a few dozen waves of tiles, more rows only repeat the pattern."""
    m, n, _ = case.local()
    covered = m * max(n, _TILE)
    rows = max(_TILE, case.m * _MOST_ELEMENTS // covered // case.ranks)
    played = dataclasses.replace(case, m=min(case.m, rows // _TILE * _TILE * case.ranks))
    if (widest := case.n * _WIDEST // (played.local()[0] * n or 1)) < case.n:
        raise ValueError(f"N = {case.n} has too many tiles to predict; the limit here is {widest}")
    return played


def problem_played(case: Case) -> Problem:
    return _task(shrunk(case)).problem


def predict(case: Case, setting: Setting, gemm_seconds: float) -> tuple[float, str]:
    """The time and the schedule of a case whose local GEMM alone takes `gemm_seconds`."""
    played = shrunk(case)
    clock = gemm_seconds / _modelled_gemm(played, setting)
    # A gather of b sends no fewer bytes for having fewer rows.
    fewer_bytes = problem_played(case).whole.area / _task(case).problem.whole.area
    rate = clock * fewer_bytes

    def converted(link: Link) -> Link:
        return Link(
            link.bandwidth * rate,
            link.latency / clock,
            link.store_bandwidth * rate,
            link.store_latency / clock,
        )

    network = setting.network and converted(setting.network)
    setting = setting._replace(link=converted(setting.link), network=network)
    best = planner.options(_task(played).on_hosts(setting.hosts), setting, case.schedule)[0]
    return best.seconds * clock, best.schedule


def predict_sequential(case: Case, setting: Setting, gemm_seconds: float) -> float:
    """The baseline: the transfer, and a library's GEMM in a launch of its own."""
    task = _task(case).on_hosts(setting.hosts)
    if setting.has_nccl:
        return gemm_seconds + nccl.predict(task.problem, setting.machine(task))
    (chunking,) = sequential.chunkings(task.problem)
    program = build_programs(task.problem, "sequential", chunking)[0]
    return predict_stepwise(program, setting.machine(task), lambda _: gemm_seconds)


def transfer_seconds(case: Case, setting: Setting) -> float:
    """Each block to each peer, twice for an all-reduce, by the quickest means that it has."""
    task, link = _task(case), setting.link
    size = task.problem.block(0).area * task.element_size
    hop = size / link.bandwidth + link.latency
    if case.collective != "gather" and setting.backend == "hopper" and not setting.has_nccl:
        hop = min(hop, size / link.store_bandwidth + link.store_latency)
    seconds = hop * (case.ranks - 1)
    if network := setting.network:  # side by side, on a rank of the smallest host
        hosts = task.on_hosts(setting.hosts).problem.ranks_by_host
        fewest = min(map(len, hosts))
        relayed = -(-(case.ranks - fewest) // fewest)
        crossing = relayed * (size / network.bandwidth + network.latency)
        seconds = max(crossing, hop * (case.ranks - 1 - relayed))
    return seconds * (2 if case.collective == "all-reduce" else 1)


def gemm_seconds(case: Case, machine: Description, setting: Setting) -> float:
    """The model's time, scaled by how the two GPUs' arithmetic and memory limit this shape."""
    m, n, k = case.local()
    flops, traffic = 2 * m * n * k, 2 * (m * k + n * k + m * n)
    modelled_rate = _RATED.flops / _modelled_gemm(_RATED, setting._replace(sms=machine.sms))
    modelled = longest(flops / modelled_rate, traffic / choice.memory_bandwidth(machine.sms))
    described = longest(flops / machine.bf16_tflops / 1e12, traffic / machine.memory_gb_per_s / 1e9)
    return float(_modelled_gemm(case, setting) * described / modelled)


def setting_on(machine: Description, case: Case) -> Setting:
    backend = "portable" if case.dtype == "float32" else machine.backend
    if case.ranks <= machine.gpus_per_domain:
        return Setting(backend, "peer memory", machine.link, machine.sms)
    sms = max(1, machine.sms - NCCL_SMS)
    if hosts := number_hosts([rank // machine.gpus_per_domain for rank in range(case.ranks)]):
        transport, network = "peer memory and nccl", machine.network
        return Setting(backend, transport, machine.link, sms, network=network, hosts=hosts)
    return Setting(backend, "nccl", machine.network, sms)


def project(case: Case, machine: Description, setting: Setting) -> Outcome:
    gemm = gemm_seconds(case, machine, setting)
    seconds, schedule = {"distgemm": gemm}, None
    if case.ranks > 1:
        seconds["distgemm"], schedule = predict(case, setting, gemm)
        seconds["sequential"] = predict_sequential(case, setting, gemm)
        seconds |= {"our gemm": gemm, "transfer": transfer_seconds(case, setting)}
    return Outcome(
        "projected",
        seconds=seconds,
        schedule=schedule,
        backend=setting.backend,
        transport=setting.transport,
        hosts=-(-case.ranks // machine.gpus_per_domain),
    )
