"""`distgemm bench --trace`."""

import collections
import itertools
import json
import re
from unittest import mock

import pytest

from distgemm.cuda.arguments import Span
from distgemm.cuda.jit import compile_recipe
from distgemm.gemms.hopper import launch
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.schedules import build_programs
from distgemm.schedules.program import Chunking, Problem
from distgemm.tools.bench import kernel_trace
from tests.commands import assert_refused
from tests.ranks import run_python

PROGRAM = build_programs(Problem("gather", (4, 4), 8), "rotate", Chunking())[0]


def traced(tmp_path, flags, gpus=False):
    """Returns each rank's slices, and the file's other data."""
    path = tmp_path / "trace.json"
    quick = ["--rounds", 1, "--iterations", 1, "--warmup-iterations", 0]
    job = run_python(
        ["-m", "distgemm", "bench", *flags.split(), *quick, "--trace", path], gpus=gpus
    )
    assert job.returncode == 0, job.stdout + job.stderr
    document = json.loads(path.read_text())
    shares = document["otherData"]["waiting_share"]
    assert ", ".join(f"{share:.1%}" for share in shares) in job.stdout
    assert all(0 <= share < 1 for share in shares)
    ranks = collections.defaultdict(list)
    for entry in document["traceEvents"]:
        if entry["ph"] == "X":
            assert min(entry["ts"], entry["dur"]) >= 0
            ranks[entry["pid"] - 1].append(entry)
    return ranks, document["otherData"]


def test_cpu_ranks(tmp_path):
    ranks, other = traced(tmp_path, "--op gemm_reduce_scatter --schedule direct --shape 64x32x32")
    assert (other["version"], len(other["waiting_share"])) == (1, 2)
    events = {rank: {entry["name"]: entry for entry in own} for rank, own in ranks.items()}
    assert set(events[0]) == {
        "multiply [32:64, 0:32]",
        "send [32:64, 0:32] to rank 1",
        "multiply [0:32, 0:32]",
        "wait for [0:32, 0:32] from rank 1",
        "add [0:32, 0:32]",
    }
    assert events[1]["send [0:32, 0:32] to rank 0"]["ts"] < events[0]["add [0:32, 0:32]"]["ts"]


def test_bad_flags(tmp_path):
    assert_refused(f"bench --trace {tmp_path}/t.json", "--trace needs one shape and one --op")
    assert_refused(f"bench --op gemm --trace {tmp_path}/t.json", "--trace needs one shape")
    assert_refused(f"bench --trace {tmp_path}/no/t.json", "--trace: cannot write")


def profile_of(*kernels):
    entries = [
        {"cat": "kernel", "name": name, "ts": start, "dur": end - start, "args": {"stream": 7}}
        for name, start, end in kernels
    ]
    copy = {"cat": "gpu_memcpy", "name": "copy", "ts": 112, "dur": 3}
    entries += [copy | {"args": {"stream": 9, "bytes": 4096}}, {"name": "other", "ph": "M"}]
    return {"baseTimeNanoseconds": 10**18, "traceEvents": entries}


def test_a_kernels_log_joins_the_profilers():
    profile = profile_of(
        ("distgemm_begin", 0, 5), ("distgemm_begin", 100, 110), ("distgemm_gemm", 105, 150)
    )
    log = [
        Span(5_010_000, 5_050_000, 0, 4, 0, 0, 128),
        Span(5_010_000, 5_030_000, 0, 0, 3, 0, 1),
        Span(5_010_000, 5_050_000, 1, 4, 0, 128, 0),
        Span(4_000_000, 4_020_000, 0, 0, 3, 0, 1),  # of the replay before
        Span(),
    ]
    events, share = kernel_trace.merge(profile, log, PROGRAM)
    assert [(e.track, e.name, e.start - 10**18, e.end - 10**18) for e in events] == [
        ("stream 7", "distgemm_begin", 100_000, 110_000),
        ("stream 7'", "distgemm_gemm", 105_000, 150_000),
        ("stream 9", "copy, 4,096 bytes", 112_000, 115_000),
        ("block 0 loader", "wait for [4:8, 0:8] from rank 1", 110_000, 130_000),
        ("block 0 consumer 0", "multiply tile (0, 128)", 110_000, 150_000),
        ("block 1 consumer 0", "multiply tile (128, 0)", 110_000, 150_000),
    ]
    assert share == 0.25


def test_without_a_log_the_waiting_kernels_count():
    kernels = ("distgemm_begin", 100, 110), ("distgemm_wait", 110, 120), ("cublas", 120, 150)
    assert kernel_trace.without_a_log(profile_of(*kernels), "stepwise").waiting_share == 0.2
    assert kernel_trace.without_a_log(profile_of(*kernels), "fused").waiting_share is None


def test_a_low_latency_round_is_the_last_of_the_replays():
    entries = [
        {"cat": "kernel", "name": name, "ts": start + delay, "dur": 4, "args": {"stream": 7}}
        for start in (0, 10, 20)
        for name, delay in [("distgemm_gemm", 0), ("distgemm_exchange", 5)]
    ]
    events, share = kernel_trace.without_a_log({"traceEvents": entries}, "low-latency")
    assert ([event.start for event in events], share) == ([20_000, 25_000], None)


def test_the_captured_call_gets_the_traced_kernel():
    config, kernels = configs_for(Variant(role="gather"))[0], []

    def call():
        kernels.append(launch.load_kernel("a GPU", config)[0])

    with (
        mock.patch.object(launch, "load_kernel", return_value=("plain", 1)),
        mock.patch.multiple(
            kernel_trace, cached_cubin=mock.Mock(), load_module=mock.Mock(), Kernel=mock.Mock()
        ),
        mock.patch("torch.cuda.CUDAGraph"),
        mock.patch("torch.profiler.profile", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        kernel_trace.trace_on_gpu(mock.Mock(), call)
    eager, captured = kernels
    assert captured is eager != "plain"


@pytest.mark.parametrize("role", ["gather", "scatter"])
def test_only_a_traced_kernel_has_a_log(role):
    config = configs_for(Variant(role=role))[0]
    (plain, _), (cubin, log) = (compile_recipe(config.recipe(n)) for n in (0, kernel_trace.SPANS))
    assert (b"distgemm_spans" in plain, b"distgemm_spans" in cubin) == (False, True)
    assert not re.search(r"C75\d\d|warning", log)


@pytest.mark.gpu
def test_a_gather_on_the_paced_rig(tmp_path):
    # Its shard is too large to be pushed, so a copy engine moves it at any speed of the link.
    ranks, other = traced(tmp_path, "--rig paced --schedule rotate --shape 20480x10240x8192", True)
    (gemm,) = (entry for entry in ranks[0] if entry["name"] == "distgemm_gemm")
    during = [e for e in ranks[0] if gemm["ts"] < e["ts"] < gemm["ts"] + gemm["dur"]]
    assert {"chunk", "tile", "wait"} <= {entry["cat"] for entry in during}
    assert other["waiting_share"][0] > 0  # the link is the limit for this shape


@pytest.mark.gpu
def test_a_scatter_on_ranks_that_share_the_gpu(tmp_path):
    flags = "--ranks 2 --op gemm_reduce_scatter --schedule direct --shape 1024x1024x2048"
    ranks, other = traced(tmp_path, flags, True)
    names = [entry["name"].partition(" tile")[0] for entry in itertools.chain(*ranks.values())]
    assert len(ranks) == 2
    assert names.count("multiply") == names.count("send")
    assert ("multiply" in names) == ("one launch" in other["plan"])
