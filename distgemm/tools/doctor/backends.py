"""Times the Ampere kernel against cuBLAS on the group's GPUs, so that `auto` may take it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...comm.topology import Topology
from ...errors import DistGemmError
from ...functional import all_gather_gemm, gemm_all_reduce, gemm_reduce_scatter
from ...gemms.families import can_run
from ...runtime import verdicts
from ...runtime.group import Group
from ..bench.timing import Effort, Timing, compare
from ..bench.tuner import beats
from .report import Finding

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "gather": all_gather_gemm,
    "scatter": gemm_reduce_scatter,
    "all-reduce": gemm_all_reduce,
}
_ROWS = (8192, 2048, 512, 128)
_HIDDEN, _WIDTHS = 8192, (8192, 28672)  # the attention and the MLP of Llama 3 70B
_TOLERANCE = 2**-4  # of the largest result. The schedules round their partial sums differently.


def _race(group: Group, collective: str, rows: int, width: int) -> tuple[Timing, Timing]:
    """The times of the Ampere kernel's best plan, and of cuBLAS's."""
    runtime, share, timings = group.runtime, width // group.size // 8 * 8, []
    m, n, k = (rows, _HIDDEN, share)
    if collective == "gather":
        m, n, k = group.split(rows)[group.rank], share, _HIDDEN
    a, weight = (torch.randn(r, k, dtype=torch.bfloat16, device=group.device) for r in (m, n))
    contenders = {"": lambda _: _OPERATIONS[collective](a, weight.T, group)}
    for fewest_rows in ({collective: 1}, {}):
        runtime.ampere_rows = fewest_rows
        runtime.forget()
        timings.append(compare(contenders, group.device, Effort(), runtime.agreement)[""])
        group.synchronize()
    ours, library = timings
    close = (ours.result - library.result).abs().max() <= _TOLERANCE * library.result.abs().max()
    if not all(runtime.from_every_rank("doctor", bool(close))):
        raise DistGemmError(
            f"the Ampere kernel and cuBLAS disagree on a {collective} of {rows} rows"
        )
    return ours, library


def check_backends(group: Group, topology: Topology) -> Iterator[Finding]:
    """The kernel is taken from the fewest rows at which it wins, as it has at all the greater."""
    can_choose = all(can_run("ampere", (*site.capability,)) for site in topology.sites)
    if group.size == 1 or group.runtime.backend != "portable" or not can_choose:
        return
    fewest_rows, ratios = {}, {}
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for collective in _OPERATIONS:
            for rows in _ROWS:
                races = [_race(group, collective, rows, width) for width in _WIDTHS]
                ratios[f"{collective} of {rows} rows"] = [b.seconds / a.seconds for a, b in races]
                if not all(beats(*race) for race in races):
                    break
                fewest_rows[collective] = rows
    group.runtime.ampere_rows = fewest_rows
    group.runtime.forget()
    if group.rank == 0:
        verdicts.store(group.runtime.transport, topology.gpus, fewest_rows)
    wins = ", ".join(f"{name} from {rows} rows" for name, rows in fewest_rows.items())
    summary = f"the Ampere kernel beats cuBLAS, and will be taken, for {wins}"
    if not wins:
        summary = "the Ampere kernel does not beat cuBLAS here, so it will not be taken"
    yield Finding("ok", summary, details={"speed-ups over cuBLAS": ratios})
