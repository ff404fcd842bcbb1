"""A GEMM waits for copies while more streams are busy than the GPU has queues, as beside FSDP."""

import ctypes

import torch

import distgemm as dg
from benchmarks.beside_another_kernel import HELD_SHARED_BYTES, HOG
from distgemm.cuda.driver import Kernel, load_module
from distgemm.cuda.jit import compile_recipe
from distgemm.cuda.launch import Launch
from distgemm.schedules.program import Chunking
from distgemm.tools.bench.rigs import open_rig
from tests.exact import Numbers, assert_exact, forcing, product
from tests.jobs import chosen, reported

HELD_NANOSECONDS = 20_000_000  # the first is still running when the GEMM starts


def beside_streams(group, count, priority):
    """Each stream's second kernel needs SMs that the waiting GEMM has taken by then."""
    numbers = Numbers(group.device)
    a, b = numbers(256, 8192), numbers(3584, 8192).T
    kernel = Kernel(load_module(compile_recipe(HOG)[0]), "hog", 32, HELD_SHARED_BYTES)
    hog = Launch((ctypes.c_uint64 * 1)(HELD_NANOSECONDS)).configure(kernel, 2)
    streams = [torch.cuda.Stream(priority=priority) for _ in range(count)]
    with forcing(group, Chunking()):
        for busy in ([], [], streams, streams, streams):
            for stream in busy * 2:
                with stream:
                    hog()
            result = dg.all_gather_gemm(a, b, group, schedule="rotate")
            group.synchronize()
            torch.cuda.synchronize()
            assert_exact(result[: len(a)], product(a, b).bfloat16())
    assert group.last_plan.executor == "fused"


def eight_streams(group):
    beside_streams(group, 8, 0)


def many_streams(group):
    beside_streams(group, 32, 0)


def many_urgent_streams(group):
    beside_streams(group, 32, -100)  # torch takes the highest priority that there is


CASES = [eight_streams, many_streams, many_urgent_streams]

if __name__ == "__main__":
    for case in chosen(CASES):
        with reported(case.__name__), open_rig("paced", 8, None) as rig:
            case(rig)
