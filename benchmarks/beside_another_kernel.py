"""Times a GEMM under an SM limit, alone and while another kernel holds the SMs that it leaves.

python benchmarks/beside_another_kernel.py
"""

import ctypes
import statistics

import torch

import distgemm as dg
from distgemm.cuda.driver import Kernel, load_module
from distgemm.cuda.jit import Recipe, compile_recipe
from distgemm.cuda.launch import Launch

SIDE, HELD_SMS, CALLS, ROUNDS = 4096, 16, 100, 5
HELD_NANOSECONDS = 300_000_000  # far longer than the calls take
HELD_SHARED_BYTES = 200 << 10  # so that neither a second block nor the GEMM fits beside one


class Hog(Recipe):
    def source(self):
        return """
        #include "flags.cuh"
        extern "C" __global__ void hog(u64 duration) {
            for (const u64 start = nanoseconds(); nanoseconds() - start < duration;) {}
        }
        """


HOG = Hog("hog", (), "sm_90")


def main():
    a, weight = torch.randint(-1, 2, (2, SIDE, SIDE), device="cuda").bfloat16()
    expected, out = (a.float() @ weight.float().T).bfloat16(), torch.empty_like(a)
    kernel = Kernel(load_module(compile_recipe(HOG)[0]), "hog", 32, HELD_SHARED_BYTES)
    hog = Launch((ctypes.c_uint64 * 1)(HELD_NANOSECONDS)).configure(kernel, HELD_SMS)
    sms, other = torch.cuda.get_device_properties().multi_processor_count, torch.cuda.Stream()

    def microseconds(limit, *, held):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        with dg.limit_sms(limit):
            dg.gemm(a, weight.T, out=out).zero_()
            torch.cuda.synchronize()
            if held:
                with other:
                    hog()
            start.record()
            for _ in range(CALLS):
                dg.gemm(a, weight.T, out=out)
            end.record()
        end.synchronize()
        assert not (held and other.query()), "the GEMMs waited for the other kernel to end"
        assert torch.equal(out, expected), "the result is wrong"
        return start.elapsed_time(end) * 1e3 / CALLS

    settings = {
        "alone, on every SM": (sms, False),
        "alone, under the limit": (sms - HELD_SMS, False),
        f"beside a kernel on {HELD_SMS} SMs": (sms - HELD_SMS, True),
    }
    rounds = [[microseconds(n, held=held) for n, held in settings.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, median in zip(settings, medians, strict=True):
        print(f"{name:28} {median:6.1f} us  {median / medians[0]:.2f}x")


if __name__ == "__main__":
    main()
