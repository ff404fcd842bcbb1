"""How long first calls take with an empty kernel cache.

python benchmarks/first_call.py
"""

import os
import tempfile
import time

import torch

import distgemm as dg


def main():
    weight = torch.randn(7168, 8192, device="cuda", dtype=torch.bfloat16)
    forms = {
        "plain": lambda x: dg.gemm(x, weight.T),
        "bias and gelu": lambda x: dg.gemm(x, weight.T, bias=weight[0, :7168], activation="gelu"),
        "swiglu": lambda x: dg.gemm(x, weight.T.chunk(2, -1), activation="swiglu"),
    }
    for name, form in forms.items():
        for rows in (1, 4096):
            x = weight[:rows].clone()
            torch.cuda.synchronize()
            start = time.perf_counter()
            form(x)
            torch.cuda.synchronize()
            print(f"{name:14} {rows:5} rows  {time.perf_counter() - start:4.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        # From release 12.9 on, NVRTC keeps a cache of its own.
        os.environ.update(DISTGEMM_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
        main()
