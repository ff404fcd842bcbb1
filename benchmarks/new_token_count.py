"""What a token count that has not been seen before costs the host, beside `torch.mm`.

python -m distgemm run -n 2 benchmarks/new_token_count.py [--memory]
"""

import statistics
import sys
import time

import torch

import distgemm as dg
from distgemm.tools.doctor.soak import memory_in_use

N, K, COUNTS = 8192, 3584, range(1032, 8192, 232)


def time_first_calls(group):
    a, b = (torch.randn(8192, K, device=group.device, dtype=torch.bfloat16) for _ in range(2))
    calls = {
        "torch.mm": torch.mm,
        "dg.gemm": dg.gemm,
        "dg.all_gather_gemm": lambda a, b: dg.all_gather_gemm(a[: len(a) // group.size], b, group),
        "dg.gemm_reduce_scatter": lambda a, b: dg.gemm_reduce_scatter(a, b, group),
        "dg.gemm_all_reduce": lambda a, b: dg.gemm_all_reduce(a, b, group),
    }
    for name, call in calls.items():
        call(a, b.T)  # so that torch and the group have their memory
        first, again = [], []
        for m in COUNTS:
            for log in (first, again):
                rows, weight = a[:m], b.T
                group.synchronize()
                group.runtime.agreement.confirm(None)
                start = time.perf_counter()
                call(rows, weight)
                log.append((time.perf_counter() - start) * 1e6)
        if group.rank == 0:
            new, known = map(statistics.median, (first, again))
            slowest = f"the slowest {max(first) / 1e3:.0f} ms"
            print(f"{name:24} new {new:.0f} us ({slowest}), again {known:.0f} us", flush=True)


def watch_memory(group):
    a = torch.ones(10_000, 64, device=group.device, dtype=torch.bfloat16)
    for m in range(len(a), 0, -1):
        dg.gemm_all_reduce(a[:m], a[:256].T, group, schedule="two-shot")
        if m % 2500 == 1:
            group.synchronize()
            if group.rank == 0:
                print(f"after {len(a) - m + 1} counts: {memory_in_use(group) / 2**20:.1f} MiB")


if __name__ == "__main__":
    with dg.init(timeout=60) as group:
        (watch_memory if "--memory" in sys.argv else time_first_calls)(group)
