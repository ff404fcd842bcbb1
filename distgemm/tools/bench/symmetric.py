"""torch's symmetric-memory operations, as further baselines between real GPUs."""

import os
from typing import Any

import torch
import torch.distributed._symmetric_memory as symmetric

from ...errors import DistGemmError
from ...runtime.group import Group
from .case import LAYOUTS, Case
from .data import Data
from .rotation import rotated, rotating
from .timing import Contender

_MOST_BLOCKS, _ELEMENTS_PER_BLOCK = 24, 4096  # of torch's all-reduce


def suit(case: Case, group: Group) -> bool:
    """They take even, contiguous shards of rows in bf16, and have no epilogue."""
    if case.collective == "gather" and not LAYOUTS[case.layout][0]:
        return False
    plain = case.is_plain and (case.dtype, case.alpha, case.beta) == ("bfloat16", 1, 0)
    even = case.collective == "all-reduce" or (case.rows % case.ranks == 0 and not case.columns)
    return plain and even and group.runtime.transport.name == "peer memory"


def _could_deadlock(data: Data) -> bool:
    """Its blocks spin with no deadline, and could hold every SM that a late rank's GEMM needs."""
    blocks = min(_MOST_BLOCKS, -(-data.problem.whole.area // _ELEMENTS_PER_BLOCK))
    sms = torch.cuda.get_device_properties(data.device).multi_processor_count
    return data.case.collective == "all-reduce" and (data.case.ranks - 1) * blocks >= sms


def contenders(data: Data, group: Group) -> dict[str, Contender]:
    """All ranks call. Where torch refuses on any rank, there are none, and a note says why."""
    if group.runtime.shares_gpus and _could_deadlock(data):
        data.notes.append("torch's all-reduce could deadlock with so many ranks on one GPU")
        return {}
    if group.runtime.shares_gpus:
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
    found, problem = {}, None
    try:
        operands = rotated(data.a, data.b)
        found = {name: rotating(call, operands) for name, call in _calls(data, group).items()}
        for contender in found.values():
            contender(0)
    except RuntimeError as error:
        problem = str(error).partition("\n")[0][:120]
    group.synchronize()
    try:
        group.runtime.agreement.confirm(problem)
    except DistGemmError as error:
        data.notes.append(f"torch's symmetric memory does not run here ({error})")
        return {}
    return found


def _calls(data: Data, group: Group) -> dict[str, Any]:
    name, ops = group.mesh.get_group().group_name, torch.ops.symm_mem
    whole = data.problem.whole
    if data.case.collective == "all-reduce":

        def after_gemm(all_reduce: Any) -> Any:
            """Each has a buffer of its own, because one of them leaves its result there."""
            out = symmetric.empty(whole.rows, whole.columns, dtype=data.dtype, device=data.device)
            symmetric.rendezvous(out, name)
            return lambda a, b: all_reduce(torch.mm(a, b, out=out), "sum", name)

        return {
            "torch one-shot": after_gemm(ops.one_shot_all_reduce),
            "torch two-shot": after_gemm(ops.two_shot_all_reduce_),
        }
    symmetric.get_symm_mem_workspace(name, 2 * whole.area * data.dtype.itemsize)

    def async_tp(a: torch.Tensor, b: torch.Tensor) -> Any:
        if data.case.collective == "scatter":
            return ops.fused_matmul_reduce_scatter(a, b, "sum", 0, name)
        return ops.fused_all_gather_matmul(group.shard(a), [b], 0, name)[1][0]

    return {"torch async-TP": async_tp}
