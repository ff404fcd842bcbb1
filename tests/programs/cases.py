"""Small inputs for kinds of fault that users of similar libraries have reported.

It is used like operations.py. The sections of ON_GPUS need GPU ranks.
"""

import concurrent.futures
import ctypes
import gc
import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.ops import operands
from distgemm.tools.doctor.soak import memory_in_use
from tests.exact import assert_exact, check_gather, check_scatter, product
from tests.programs import operations
from tests.programs.gpu_operations import Layer, graphs, two_streams


def changing_rows(group, numbers):
    for m in (4096, 17, 1, 0, 1023, 4097):
        check_gather(group, numbers, (m, 1024), 1024)
        check_scatter(group, numbers, (m, 1024), 1024)


def two_forwards_then_both_backwards(group, numbers):
    plains = [torch.nn.Linear(16, 24, False, group.device, torch.bfloat16) for _ in range(2)]
    passes = []
    for plain in plains:
        plain.weight.data.copy_(numbers(24, 16))
        layer = dg.nn.ColumnParallelLinear.from_linear(plain, group=group, sequence_parallel=True)
        x = numbers(20, 16).requires_grad_()
        shard = group.shard(x).detach().requires_grad_()
        passes.append((plain, layer, x, shard, layer(shard)))
    for plain, layer, x, shard, result in passes:
        expected, seed = plain(x), numbers(20, 24)
        expected.backward(seed)
        result.backward(group.shard(seed, 1))
        assert_exact(result, group.shard(expected, 1))
        assert_exact(shard.grad, group.shard(x.grad))
        assert_exact(layer.weight.grad.to_local(), group.shard(plain.weight.grad))


def results_too_large(group, numbers):
    """Only the last rank's result is too large, or all ranks' are."""
    one, last = numbers(1, 1), group.size - 1
    a, wide = one.expand(1 << 18, 8), one.expand(8, 1 << 26)
    own = wide if group.rank == last else wide[:, :8]
    with pytest.raises(dg.DistGemmError, match=f"rank {last}: .* needs {group.size << 45:,} bytes"):
        dg.all_gather_gemm(a, own, group)
    with pytest.raises(dg.DistGemmError, match=f"gemm_all_reduce needs {1 << 45:,} bytes"):
        dg.gemm_all_reduce(a, wide, group)
    check_gather(group, numbers, (32, 64), 64)


def large_calls_stay_in_step(group, numbers):
    """Each rank asks for room once, whether it has bound the call before or not."""
    a, b = numbers(16, 16), numbers(16, 16)
    expected, out = group.size * product(a, b), torch.empty_like(a)
    group.runtime.forget()
    with mock.patch.object(operands, "LARGE_BYTES", 1):
        for turn in range(4):
            own = a.clone()
            if group.rank == 0 and turn == 2:
                group.runtime.forget()
            target = own if group.rank == 1 and turn == 3 else out
            before = group.runtime.agreement.sequence
            assert_exact(dg.gemm_all_reduce(own, b, group, out=target), expected)
            assert turn == 0 or group.runtime.agreement.sequence == before + 2
    group.runtime.forget()


def memory_is_nobodys_file(group, numbers):
    """So no other user can open it, and nothing is left however a rank ends."""
    check_gather(group, numbers, (32, 64), 64)
    board = ctypes.addressof(ctypes.c_char.from_buffer(group.runtime.agreement.board))
    on_cpu = [group.runtime.transport.memory.data_ptr()] * (group.device.type == "cpu")
    maps = Path("/proc/self/maps").read_text().splitlines()
    for address in (board, *on_cpu):
        (line,) = (line for line in maps if line.startswith(f"{address:x}-"))
        assert "/memfd:distgemm-" in line


def open_and_close(group, numbers):
    """CPU ranks are slow to fault 256 MiB in, so there most rounds are small."""
    on_gpu = group.device.type == "cuda"
    shard = torch.ones(8192 // group.size, 8192, device=group.device)

    def usage():
        gc.collect()
        group.synchronize()
        group.runtime.agreement.confirm(None)
        free = torch.cuda.mem_get_info()[0] if on_gpu else 0
        group.runtime.agreement.confirm(None)
        return memory_in_use(group) - free, len(list(Path("/proc/self/fd").iterdir()))

    for turn in range(-2, 200):
        if turn == 0:
            memory, descriptors = usage()
        own = shard if on_gpu or turn % 50 == 49 or "LARGE_EVERY_TIME" in os.environ else shard[:1]
        with dg.init(timeout=60) as another:
            assert (dg.all_gather_gemm(own, shard[:1].T, another) == 8192).all()
    later_memory, later_descriptors = usage()
    assert later_memory - memory < 32 << 20
    assert later_descriptors <= descriptors


def first_use_on_a_new_thread(group, numbers):
    for check, name in (check_gather, "rotate"), (check_scatter, "direct"):
        for schedule in name, "auto":  # which takes the low-latency kernel
            options = {"dtype": torch.float16, "schedule": schedule}
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                thread.submit(check, group, numbers, (96, 64), 80, **options).result()


def late_with_a_cold_cache(group, numbers):
    """Loading a kernel holds the host until the kernels that spin have ended."""
    a, b = numbers(512, 512), numbers(512, 512).T
    time.sleep(2 * (group.rank == 0))
    result = dg.all_gather_gemm(group.shard(a), b, group, schedule="rotate")
    assert torch.equal(torch.digamma(result.abs() + 1), torch.digamma((a @ b).abs() + 1))


def more_than_2_gib(group, numbers):
    weight = numbers(256, 8192)
    for m in (131_072, 131_328):
        a, b = numbers(m, 8192), group.shard(weight).T
        result = dg.all_gather_gemm(group.shard(a), b, group)
        for rows in (slice(256), slice(-256, None)):
            assert_exact(result[rows], product(a[rows], b).bfloat16())  # a few exceed 256


def every_pipeline_remainder(group, numbers):
    for k in range(64, 640, 64):
        for _ in range(50):
            check_gather(group, numbers, (32_768, k), 1024, schedule="rotate")


def thousand_rounds_on_two_streams(group, numbers):
    two_streams(group, numbers, 1000, 20e-3)


def thousand_replays(group, numbers):
    graphs(group, numbers, 1000)


def replay_after_close(group, numbers):
    """The graph also outlives the program."""
    with dg.init(timeout=5) as another:
        layer = Layer(another, numbers, 128, 256)
        layer.gather("rotate")
        graph = sys.modules[__name__].kept = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = layer.gather("rotate")
        graph.replay()
    gc.collect()
    torch.cuda.empty_cache()
    sentinels = [torch.full((1 << 20,), 7, device=group.device) for _ in range(16)]
    layer.refresh()
    group.runtime.agreement.confirm(None)
    graph.replay()
    layer.count_wrong([result])
    assert layer.wrong.item() == 0
    assert all((sentinel == 7).all() for sentinel in sentinels)


ON_FOUR_RANKS = [
    first_use_on_a_new_thread,
    changing_rows,
    two_forwards_then_both_backwards,
    results_too_large,
    large_calls_stay_in_step,
    memory_is_nobodys_file,
]
ON_TWO_RANKS = [open_and_close]
ON_GPUS = [
    more_than_2_gib,
    every_pipeline_remainder,
    thousand_rounds_on_two_streams,
    thousand_replays,
    replay_after_close,
]

if __name__ == "__main__":
    operations.main([late_with_a_cold_cache, *ON_FOUR_RANKS, *ON_TWO_RANKS, *ON_GPUS])
