"""What an eager call costs the host, beside `torch.mm`.

python -m distgemm run -n 2 benchmarks/host_time.py
"""

import statistics
import time

import torch

import distgemm as dg

CALLS, ROUNDS = 40, 50  # few enough calls that the launch queue never fills


def main():
    with dg.init(timeout=20) as group:
        a = torch.randn(256, 256, device=group.device, dtype=torch.bfloat16)
        b, bias = a.clone().T, a[0].clone()
        calls = {
            "torch.mm": lambda: torch.mm(a, b),
            "dg.gemm": lambda: dg.gemm(a, b),
            "dg.gemm with bias and relu": lambda: dg.gemm(a, b, bias=bias, activation="relu"),
            "dg.all_gather_gemm, rotate": lambda: dg.all_gather_gemm(
                a, b, group, schedule="rotate"
            ),
            "dg.gemm_reduce_scatter, direct": lambda: dg.gemm_reduce_scatter(
                a, b, group, schedule="direct"
            ),
            "dg.gemm_all_reduce, two-shot": lambda: dg.gemm_all_reduce(
                a, b, group, schedule="two-shot"
            ),
            "dg.all_gather_gemm, sequential": lambda: dg.all_gather_gemm(
                a, b, group, schedule="sequential"
            ),
            "dg.gemm_reduce_scatter, sequential": lambda: dg.gemm_reduce_scatter(
                a, b, group, schedule="sequential"
            ),
        }
        seconds = {name: [] for name in calls}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                call()
                group.synchronize()
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                seconds[name].append((time.perf_counter() - start) / CALLS)
        if group.rank == 0:
            unit = statistics.median(seconds["torch.mm"])
            for name, times in seconds.items():
                median = statistics.median(times)
                print(f"{name:34} {median * 1e6:6.1f} us  {median / unit:4.1f}x")


if __name__ == "__main__":
    main()
