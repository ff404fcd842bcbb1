"""NCCL's own collective beside one whole GEMM. NCCL chooses the route, so it has no program."""

from .cost import Machine
from .program import PITCH_MULTIPLE, Problem

NAME = "nccl"

_EFFICIENCY = 0.9  # of a copy's bandwidth, by published times on 8 H100s


def why_only_by_name(problem: Problem) -> str | None:
    if problem.collective == "gather":
        return None
    return "NCCL adds each block in another order, so a row's bits would depend on its place"


def slot_elements(problem: Problem) -> int:
    """NCCL takes equal blocks, so each has the room of the largest."""
    return -(-max(problem.sizes) * problem.full_extent // PITCH_MULTIPLE) * PITCH_MULTIPLE


def needs_packing(problem: Problem) -> bool:
    """Whether the slots, one after the other, differ from the matrix."""
    in_slots = problem.axis == 0 and slot_elements(problem) * problem.ranks == problem.whole.area
    return not (in_slots or problem.collective == "all-reduce")


def predict(problem: Problem, machine: Machine) -> float:
    """The seconds of rings that leave each host by all of its ranks' ports."""
    link, hops = machine.link, problem.ranks - 1
    bandwidth, latency = link.bandwidth, hops * link.latency
    if problem.hosts and machine.network:
        hosts = problem.ranks_by_host
        bandwidth = min(bandwidth, min(map(len, hosts)) * machine.network.bandwidth)
        latency += (len(hosts) - 1) * (machine.network.latency - link.latency)
    ring = hops * slot_elements(problem) * machine.element_size / (_EFFICIENCY * bandwidth)
    # A shard is staged, or a sum copied to the result.
    copied = problem.whole.area if problem.collective == "all-reduce" else slot_elements(problem)
    copied += problem.whole.area * needs_packing(problem)
    launches = 4 + problem.ranks * needs_packing(problem)
    local = 2 * copied * machine.element_size / machine.memory_bandwidth + launches * machine.launch
    return (ring + latency) * (2 if problem.collective == "all-reduce" else 1) + local
