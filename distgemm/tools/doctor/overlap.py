"""Runs the riskiest case: a GEMM that holds every SM while it waits for copy engines.

If the driver gives some size of copy to a kernel instead, that kernel never starts.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...errors import DistGemmError, PeerTimeout
from ...functional import all_gather_gemm
from ...runtime.group import Group
from ...runtime.runtime import Runtime
from ...schedules.rotate import MOST_PUSHED
from .report import Finding

_WIDEST_TILE = 256
_DEPTH = 8192
_CALLS = 3  # the second builds a graph of its copies


class Gather(NamedTuple):
    """A rank's shard, the dimension that is gathered, and the columns of its `b`."""

    shard: tuple[int, int]
    dim: int
    columns: int

    def __str__(self) -> str:
        return f"shards of {self.shard[0]}x{self.shard[1]} along {'MK'[self.dim]}"


def gathers_for(sms: int) -> list[Gather]:
    """The kernel never pushes shards of K or very large ones, whatever the link's speed."""
    wide, rows = _WIDEST_TILE * sms, MOST_PUSHED // _DEPTH + 8
    small = [Gather(shard, 1, wide) for shard in [(1, 1), (1, 1024), (4, 8)]]
    return [*small, Gather((sms * 128, 1024), 1, 512), Gather((rows, _DEPTH), 0, 4096)]


def _is_exact(group: Group, gather: Gather) -> bool:
    def numbers(seed: int, *shape: int) -> torch.Tensor:
        generator = torch.Generator(group.device).manual_seed(seed)
        return torch.randint(-1, 2, shape, generator=generator, device=group.device).bfloat16()

    whole = torch.cat([numbers(rank, *gather.shard) for rank in range(group.size)], gather.dim)
    a = whole.chunk(group.size, gather.dim)[group.rank].clone()
    b = numbers(group.size, gather.columns, whole.shape[1]).T
    expected, exact = (whole.float() @ b.float()).bfloat16(), True
    graph = torch.cuda.CUDAGraph()
    for call in range(2 * _CALLS):
        if call == _CALLS:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                result = all_gather_gemm(a, b, group, gather.dim, schedule="rotate")
        # What the last call left behind is then wrong.
        a.neg_()
        expected.neg_()
        if call < _CALLS:
            result = all_gather_gemm(a, b, group, gather.dim, schedule="rotate")
        else:
            graph.replay()
        group.synchronize()
        exact &= torch.equal(result, expected)
    return all(group.runtime.from_every_rank("doctor", exact))


@contextlib.contextmanager
def _fusing_any_rows(runtime: Runtime) -> Iterator[None]:
    """The Ampere kernel is taken only for many rows, but the smallest copies are the risk."""
    rows = runtime.ampere_rows
    runtime.ampere_rows = dict.fromkeys(rows, 1)
    runtime.forget()
    try:
        yield
    finally:
        runtime.ampere_rows = rows
        runtime.forget()


def check_overlap(group: Group) -> Iterator[Finding]:
    """Only the fused kernel waits for copies."""
    runtime, plans = group.runtime, {}
    fuses = runtime.backend == "hopper" or "gather" in runtime.ampere_rows
    if group.size == 1 or not fuses or "nccl" in runtime.transport.name:
        return
    for gather in gathers_for(min(runtime.from_every_rank("doctor", runtime.transport.sms))):
        try:
            with _fusing_any_rows(runtime):
                exact = _is_exact(group, gather)
        except PeerTimeout as error:
            raise DistGemmError(
                f"copies of {gather} did not arrive beside a GEMM on every SM, "
                f"so use init(transport='nccl') on this machine ({error})"
            ) from error
        plans[str(gather)] = str(group.last_plan)
        if not exact:
            advice = "Do not trust results from this set-up, and please report it."
            yield Finding("FAILED", f"a gather of {gather} was wrong", advice, plans)
            return
    beside = getattr(runtime.transport, "copies_run_beside_kernels", False)
    when = "beside a GEMM on every SM" if beside else "ahead of the GEMM, because they need SMs"
    summary = f"{len(plans)} sizes of copy arrived {when}, eager and replayed"
    yield Finding("ok", summary, details=plans)
