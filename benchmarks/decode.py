"""What the collective adds to a GEMM of few tokens, replayed from a graph. N is 8192, in bf16.

python benchmarks/decode.py                      one rank of 8 on the loopback rig
python -m distgemm run -n 2 benchmarks/decode.py real ranks, beside torch's symmetric memory
"""

import functools
import statistics
import time

import torch

import distgemm as dg
from distgemm.launch import launched_size
from distgemm.tools.bench import symmetric
from distgemm.tools.bench.case import Case
from distgemm.tools.bench.data import Data
from distgemm.tools.bench.rigs import open_rig
from distgemm.tools.bench.rotation import rotated, rotating
from distgemm.tools.bench.timing import Effort, compare

N, EAGER_CALLS = 8192, 200
EFFORT = Effort(48, 4, rounds=9)


def microseconds(contenders, group):
    timings = compare(contenders, group.device, EFFORT, group.runtime.agreement)
    group.synchronize()
    return {name: timing.seconds * 1e6 for name, timing in timings.items()}


def on_loopback(group, m, k):
    like = {"device": group.device, "dtype": torch.bfloat16}
    a, b, wide = torch.randn(m, k, **like), torch.randn(N, k, **like).T, torch.randn(m, N, **like)
    reduce = functools.partial(dg.gemm_all_reduce, group=group)
    calls = {
        "gemm": dg.gemm,
        "all-reduce": reduce,
        "with the norm": functools.partial(reduce, c=wide, rms_norm=wide[0]),
    }
    contenders = {name: rotating(call, rotated(a, b)) for name, call in calls.items()}
    if m % group.size == 0:
        scatter = functools.partial(dg.gemm_reduce_scatter, group=group)
        up = rotated(wide, torch.randn(k, N, **like).T)
        contenders["scatter"] = rotating(scatter, rotated(a, b))
        contenders["other gemm"] = rotating(dg.gemm, up)
        contenders["gather"] = rotating(
            lambda a, b: dg.all_gather_gemm(group.shard(a), b, group), up
        )
    us = microseconds(contenders, group)
    reduce(a, b)
    bases = {
        "all-reduce": "gemm",
        "with the norm": "all-reduce",
        "scatter": "gemm",
        "gather": "other gemm",
    }
    added = [f"{name} {us[name] - us[base]:+.1f}" for name, base in bases.items() if name in us]
    print(f"M={m} K={k}: gemm {us['gemm']:.1f} us, {', '.join(added)}; {group.last_plan.schedule}")


def eagerly(contender, group):
    times = []
    for _ in range(5):
        group.runtime.agreement.confirm(None)
        start = time.perf_counter()
        for index in range(EAGER_CALLS):
            contender(index)
        group.synchronize()
        times.append((time.perf_counter() - start) / EAGER_CALLS * 1e6)
    return statistics.median(times)


def on_real_ranks(group, m):
    """K is small, so that this times the protocol."""
    case = Case("gemm_all_reduce", m, N, 128 * group.size, ranks=group.size)
    data = Data(case, group.device, group.rank)
    ours = rotating(functools.partial(dg.gemm_all_reduce, group=group), rotated(data.a, data.b))
    assert data.count_wrong(ours(0)) == 0
    contenders = {"distgemm": ours, **symmetric.contenders(data, group)}
    eager = {name: eagerly(contender, group) for name, contender in contenders.items()}
    for how, us in (("replayed", microseconds(contenders, group)), ("eager", eager)):
        own, theirs = us.pop("distgemm"), min(us.values(), default=None)
        beside = f"torch {theirs:.1f} us, {own / theirs:.2f}x" if theirs else data.notes[0]
        if group.rank == 0:
            print(f"P={group.size} M={m} {how}: {own:.1f} us, {beside}", flush=True)


def main():
    if (launched_size() or 1) == 1:
        with open_rig("loopback", 8, None) as group:
            for k in (1024, 3584):
                for m in (1, 8, 16, 32, 128):
                    on_loopback(group, m, k)
        return
    with dg.init(timeout=20) as group, torch.cuda.stream(torch.cuda.Stream()):
        for m in (1, 8, 32, 64, 128):
            on_real_ranks(group, m)


if __name__ == "__main__":
    main()
