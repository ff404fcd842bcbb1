"""`distgemm explain`."""

import re

import pytest

from tests.commands import assert_refused, output_of
from tests.ranks import run_python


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
    ((schedule, predicted, _, chunks, _),) = (row for row in rows(output) if row[-1] == "chosen")
    assert f"Choice:  {schedule} in {chunks}," in output
    planned = re.search(r"predicted at (\d+) us", output)[1]
    assert float(predicted.removesuffix(" us")) == pytest.approx(int(planned), abs=0.6)


def test_it_says_why_auto_leaves_a_schedule_out():
    scatter = "explain --op gemm_reduce_scatter --shape 512x512x512"
    assert "auto leaves ring out: it rounds at every hop" in output_of(scatter)
    assert "leaves ring out" not in output_of(f"{scatter} --reduce-dtype fp32")


def test_slabs_share_a_row():
    output = output_of("explain --op gemm_all_reduce --shape 8192x8192x28672 --ranks 4")
    assert "auto leaves one-shot out" in output
    assert ["slabs of" in row[-1] for row in rows(output) if "every rank" in row] == [True] * 6


def test_the_setting_follows_the_flags():
    flags = "--transport nccl --link-bandwidth 25 --link-latency 12 --sms 64"
    output = output_of(f"explain --shape 2048x2048x2048 {flags}")
    assert "hopper over nccl, 64 SMs" in output
    assert "25 GB/s and 12 us" in output
    assert "tiles of" not in output
    assert "portable over peer memory" in output_of("explain --shape 64x64x64 --dtype fp32")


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
        "--transport tcp",
        "--transport nccl --backend cpu",
        "--link-bandwidth 0",
        "--link-bandwidth nan",
        "--link-latency -1",
    ],
)
def test_bad_flags(flags):
    assert_refused(f"explain --shape 64x64x64 {flags}", flags.split()[0])
