"""`distgemm explain`."""

import re
import sys

import pytest

from distgemm.schedules import SCHEDULES
from distgemm.schedules.program import Chunking
from distgemm.tools.explain import in_words
from tests.commands import assert_refused, output_of
from tests.ranks import ROOT, run_python


def rows(output):
    return [re.split(r"\s{2,}", line.strip()) for line in output.splitlines()]


def test_a_gather():
    output = output_of("explain --shape 4096x8192x1024 --ranks 4 --schedule sequential")
    assert "4096x8192x1024 global, 4096x2048x1024 local" in output
    assert "370 GB/s and 5 us, assumed" in output
    assert "8 MiB of shared buffers" in output
    holdings = ["1", "A[1024:2048, :], B[:, 2048:4096]", "4096x2048x1024", "D[:, 2048:4096]"]
    assert [*holdings, "6 MiB"] in rows(output)
    assert ["0", "every rank", "r+3", "its shard of A", "2 MiB"] in rows(output)


def test_cutlass_names_choose_the_operation_and_the_axis():
    output = output_of(
        "explain --shape 64x5x64 --ranks 4 --schedule ReduceScatter1D_TilingB_RotatingC"
    )
    assert output.startswith("gemm_reduce_scatter on 4 ranks")
    assert "asked for by name" in output
    assert re.findall(r"D\[:, (\S+)\]", output) == ["0:2", "2:4", "4:5", "5:5"]
    assert "3 ranks' running sum of block r+1" in output


@pytest.mark.parametrize("op", ["all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce"])
@pytest.mark.parametrize("shape", ["3x1001x999", "4099x8192x7000"])
def test_the_marked_alternative_is_the_plan(op, shape):
    output = output_of(f"explain --op {op} --shape {shape} --ranks 3")
    ((schedule, predicted, how, chunks, _),) = (row for row in rows(output) if row[-1] == "chosen")
    choice = re.search(f"Choice:  {schedule}, with (.*)", output)[1]
    assert ("low-latency" in choice) == ("low-latency" in how)
    assert f"Sending: {chunks}\n" in output
    planned = re.search(r"predicted at (\d+) us", output)[1]
    assert float(predicted.removesuffix(" us")) == pytest.approx(int(planned), abs=0.6)


def test_it_says_why_auto_leaves_a_schedule_out():
    scatter = "explain --op gemm_reduce_scatter --shape 512x512x512"
    assert "auto leaves ring out: each block is added in another order" in output_of(scatter)


def test_slabs_share_a_row():
    output = output_of("explain --op gemm_all_reduce --shape 8192x8192x28672 --ranks 4")
    assert "auto leaves one-shot out" in output
    assert ["pieces of" in row[-1] for row in rows(output) if "every rank" in row] == [True] * 6


def test_the_setting_follows_the_flags():
    flags = "--transport nccl --link-bandwidth 25 --link-latency 12 --sms 64"
    output = output_of(f"explain --shape 2048x2048x2048 {flags}")
    assert "hopper over nccl, 64 SMs" in output
    assert "25 GB/s and 12 us" in output
    assert "tiles of" not in output
    assert "portable over peer memory" in output_of("explain --shape 64x64x64 --dtype fp32")


def test_two_hosts():
    call = "explain --op gemm_reduce_scatter --shape 8192x8192x28672 -n 16 --hosts 2"
    output = output_of(f"{call} --network-bandwidth 25")
    assert "hopper over peer memory and nccl, 124 SMs" in output
    assert "Network: 25 GB/s and 15 us" in output
    assert "Choice:  hierarchical" in output
    assert "auto leaves nccl out: NCCL adds each block in another order" in output
    assert ["another host", "its host's sum of a block"] in [row[2:4] for row in rows(output)]
    assert "128 MiB in all, where the least possible is 128 MiB" in output
    assert "hosts: 1 GiB in all" in output_of(f"{call} --schedule direct")
    assert "NCCL chooses who sends what" in output_of(f"{call} --schedule nccl")


def test_every_schedule_and_cut_has_plain_words():
    meanings = sys.modules["distgemm.tools.cli.explain"]._MEANINGS
    assert meanings.keys() >= {name for names in SCHEDULES.values() for name in names}
    assert in_words(Chunking(2, range(1, 2))) == "whole blocks, but the first to arrive in 2 pieces"
    assert in_words(Chunking(2, range(3, 4))) == "whole blocks, but the last to arrive in 2 pieces"


def test_sequential_is_said_to_launch_one_gemm():
    call = "explain --op gemm_reduce_scatter -n 4 --shape 2048x4096x8192 --backend portable"
    output = output_of(f"{call} --schedule sequential")
    assert "Choice:  sequential, with one whole GEMM\n" in output
    assert re.search(r"^sequential .* us +one whole GEMM ", output, re.MULTILINE)
    assert re.search(r"^direct .* us +a GEMM for each part ", output, re.MULTILINE)


def test_a_model_gives_each_gemm_its_operation():
    llama = f"explain --model {ROOT}/benchmarks/llama-3-70b.json --m 16"
    output = output_of(f"{llama} -n 4")
    assert re.findall(r"^(.+): (\w+) on 4 ranks.*\nShape: +(\S+)", output, re.MULTILINE) == [
        ("attention QKV", "all_gather_gemm", "16x10240x8192"),
        ("attention output", "gemm_reduce_scatter", "16x8192x8192"),
        ("MLP gate and up", "all_gather_gemm", "16x57344x8192"),
        ("MLP down", "gemm_reduce_scatter", "16x8192x28672"),
    ]
    output = output_of(f"{llama} -n 3 --op gemm_all_reduce")
    assert output.count("gemm_all_reduce on 3 ranks") == 2
    assert "3 ranks would cut an attention head" in output
    assert_refused(f"{llama} --k 8", "give only --m")


def test_a_very_tall_matrix_is_planned_on_fewer_rows_and_says_so():
    output = output_of("explain --shape 1048576x57344x8192")
    assert "The choice and the times are for M = 8192." in output
    assert "16 GiB of shared buffers" in output


def test_sizes_beyond_the_limits_are_refused():
    assert_refused("explain --shape 2000000000x8192x8192", "the limit is 512 GiB")
    assert_refused("explain --shape 2048x80000000x64", "the limit here is 4194304")


def test_it_does_not_import_torch():
    program = (
        "import sys; from tests.commands import output_of;"
        "output_of('explain --shape 64x64x64'); print('torch' in sys.modules)"
    )
    result = run_python(["-c", program])
    assert result.stdout == "False\n", result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--op gemm",
        "--ranks 1",
        "--ranks 129",
        "--schedule spiral",
        "--schedule ring --op all_gather_gemm",
        "--reduce-dtype fp32",
        "--reduce-dtype fp16 --op gemm_all_reduce",
        "--backend tpu",
        "--backend hopper --dtype fp32",
        "--backend ampere --dtype e4m3",
        "--backend ampere --sparse",
        "--transport tcp",
        "--transport nccl --backend cpu",
        "--link-bandwidth 0",
        "--link-bandwidth nan",
        "--link-latency -1",
        "--schedule nccl",
        "--hosts 9",
        "--hosts 2 --backend cpu",
        "--network-bandwidth 0",
        "--network-latency -1",
    ],
)
def test_bad_flags(flags):
    assert_refused(f"explain --shape 64x64x64 {flags}", flags.split()[0])
