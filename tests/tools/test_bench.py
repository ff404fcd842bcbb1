"""`distgemm bench`: its flags, its results, and its check of every element."""

import json
import re

import pytest
import torch

from distgemm.tools.bench import local
from distgemm.tools.bench.case import COLLECTIVES, CUTLASS_SCHEDULES, Case
from distgemm.tools.bench.data import Data
from tests.commands import assert_refused, output_of, run_command
from tests.exact import GATES
from tests.ranks import LAUNCHERS, run_python, run_ranks

QUICK = "--iterations 2 --warmup-iterations 0 --rounds 1"


def test_it_starts_its_own_ranks_and_saves_the_results(tmp_path):
    saved = tmp_path / "results.json"
    flags = f"-n 3 --m 50 --n 40 --k 72 --l 2 --alpha 0.5 --beta 2 {QUICK}".split()
    result = run_python(["-m", "distgemm", "bench", *flags, "--json", saved])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Hardware:") == 1
    headings = next(line for line in result.stdout.splitlines() if "MxNxK" in line)
    for heading in set(re.split(r"\s{2,}", headings.strip())) - {"MxNxK", "schedule"}:
        assert f"\n  {heading}: " in result.stdout
    assert "sequential" not in headings
    document = json.loads(saved.read_text())
    assert (document["version"], document["ranks"], document["rig"]) == (1, 3, "none")
    assert (document["effort"]["iterations"], document["effort"]["warmup_iterations"]) == (2, 0)
    assert {each["case"]["op"]: each["local"] for each in document["results"]} == {
        "all_gather_gemm": [100, 14, 72],
        "gemm_reduce_scatter": [100, 40, 24],
        "gemm_all_reduce": [100, 40, 24],
    }
    for each in document["results"]:
        assert (each["backend"], each["wrong_elements"]) == ("cpu", 0)
        assert (each["case"]["alpha"], each["case"]["beta"]) == (0.5, 2)
        assert each["plan"].startswith(each["schedule"])
        assert {"distgemm", "sequential", "chunked", "transfer"} <= each["seconds"].keys()
        assert min(each["seconds"].values()) > 0


def test_a_rank_imports_nothing_slow_that_it_does_not_use():
    slow = {"torch._dynamo", "torch.distributed.tensor", "transformers", "matplotlib"}
    program = (
        "import sys; from tests.commands import output_of;"
        f"output_of('bench --op gemm {QUICK}'); print({slow} & sys.modules.keys())"
    )
    result = run_python(["-c", program])
    assert result.stdout == "set()\n", result.stderr


def test_an_mlp_forward_and_backward(tmp_path):
    saved = tmp_path / "results.json"
    output_of(f"bench -n 2 --backend cpu --op mlp --shape 16x32x24 {QUICK} --json {saved}")
    (measured,) = json.loads(saved.read_text())["results"]
    assert measured["wrong_elements"] == 0
    assert {"distgemm", "sequential", "chunked"} <= measured["seconds"].keys()


def test_experts_with_their_backward_pass(tmp_path):
    saved, sizes = tmp_path / "results.json", "--groups 5 --top-k 2 --shape 33x16x40 --skew"
    output_of(f"bench -n 2 --backend cpu --op experts --backward {sizes} {QUICK} --json {saved}")
    (measured,) = json.loads(saved.read_text())["results"]
    assert (measured["local"], measured["wrong_elements"]) == ([40, 16, 40], 0)
    assert measured["seconds"].keys() == {"distgemm", "sequential", "our gemm", "transfer"}


# One job runs several commands, because starting ranks takes most of the time.
EACH_COMMAND = """
import sys
from tests.commands import output_of
for line in sys.argv[1:]:
    output_of(line)
"""


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_cutlass_schedules_and_invariance_under_a_launcher(tmp_path, launcher):
    lines = [
        f"bench --schedule {name} --m 33 --n 21 --k 40 {QUICK} --json {tmp_path / name}"
        for name in CUTLASS_SCHEDULES
    ]
    invariant = tmp_path / "invariant"
    lines.append(f"bench --invariant --shape 33x64x256 {QUICK} --json {invariant}")
    result = run_ranks(2, ["-c", EACH_COMMAND, *lines], launcher=launcher)
    assert result.returncode == 0, result.stderr
    results = json.loads(invariant.read_text())["results"]
    assert [each["case"]["op"] for each in results] == [*COLLECTIVES]
    for each in results:
        assert each["seconds"]["ordinary"] > 0
        assert 1e-3 < each["errors"]["ordinary"] != each["errors"]["distgemm"] < 3e-3
    found = {}
    for name in CUTLASS_SCHEDULES:
        (measured,) = json.loads((tmp_path / name).read_text())["results"]
        found[name] = measured["schedule"], measured["case"]["columns"], measured["local"]
    assert found == {
        "AllGather1D_TilingCD_RotatingA": ("rotate", False, [33, 11, 40]),
        "AllGather1D_TilingCD_RotatingB": ("rotate", True, [17, 21, 40]),
        "ReduceScatter1D_TilingA_RotatingC": ("ring", False, [33, 21, 20]),
        "ReduceScatter1D_TilingB_RotatingC": ("ring", True, [33, 21, 20]),
    }


@pytest.mark.parametrize(
    "flags",
    [
        "--layout tn --dtype fp32",
        "--l 3 --alpha 2 --beta -1 --dtype fp16",
        "--bias --activation relu",
        "--bias --activation gelu --beta 1 --layout nn",
        "--bias --activation swiglu --layout tt",
        "--bias --activation relu2 --invariant",
    ],
)
def test_a_local_gemm_with_an_epilogue(flags):
    shapes = "--shape 17x24x40 --shape 1x2x3"
    output = output_of(f"bench --op gemm --backend cpu {shapes} {flags} {QUICK}")
    assert [line.split()[-1] for line in output.splitlines() if "x24x" in line] == ["ok"]
    assert "geometric mean" in output


@pytest.mark.parametrize("name", GATES)
def test_the_reference_and_the_baselines_use_the_gate_of_the_case(name):
    data = Data(Case("gemm", 32, 64, 64, dtype="float32", activation=name), torch.device("cpu"), 0)
    gate, up = (data.a @ data.b).chunk(2, -1)
    for other, function in GATES.items():
        assert (data.count_wrong(function(gate) * up) == 0) == (other == name)
    for contender in local.contenders(data).values():
        assert data.count_wrong(contender(0)) == 0


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_several_activations_in_one_table(on_gpu):
    line = f"bench --op gemm --shape 64x128x64 --activation geglu --activation relu2 {QUICK}"
    if on_gpu:
        result = run_python(["-m", "distgemm", *line.split()], gpus=True)
        assert result.returncode == 0, result.stderr
    output = result.stdout if on_gpu else output_of(f"{line} --backend cpu")
    rows = [line.split() for line in output.splitlines() if "x128x" in line]
    assert [(row[1], row[-1]) for row in rows] == [("geglu", "ok"), ("relu2", "ok")]
    assert ("\n  compiled: " in output) == on_gpu, output


CORRUPT_RANK_1 = """
from distgemm.tools import cli
from distgemm import functional
correct = functional.gemm_reduce_scatter

def corrupted(a, b, group, **keywords):
    result = correct(a, b, group, **keywords)
    result[-1, -1] += group.rank
    return result

functional.gemm_reduce_scatter = corrupted
cli.main()
"""


def test_one_wrong_element_on_another_rank_fails_the_job():
    flags = f"bench --op gemm_reduce_scatter --shape 32x32x32 {QUICK}".split()
    result = run_ranks(2, ["-c", CORRUPT_RANK_1, *flags])
    assert result.returncode != 0
    assert "1 WRONG" in result.stdout, result.stderr


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("op", ["gemm", *COLLECTIVES])
def test_the_check_counts_each_wrong_element(op, dtype):
    case = Case(op, 32, 24, 256, ranks=1 if op == "gemm" else 2, dtype=dtype)
    data = Data(case, torch.device("cpu"), 0)
    ranks = range(2 if case.collective in ("scatter", "all-reduce") else 1)
    total = sum(a.double() @ b.double() for a, b in map(data.operands_of, ranks))
    result = total[: 16 if case.collective == "scatter" else None].to(data.dtype)
    assert data.count_wrong(result) == 0
    result[3, 5] += 0.125
    assert data.count_wrong(result) == 1
    result[-1, -1] = torch.nan
    assert data.count_wrong(result) == 2
    assert data.count_wrong(result[1:]) == result.numel()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--op transpose", "--op"),
        ("--shape 8x8", "MxNxK"),
        ("--shape 8x8x8 --m 8", "only one of"),
        ("--m 0", "positive"),
        ("--invariant --dtype fp8", "--invariant"),
        ("--invariant --op gemm --groups 4", "--invariant"),
        ("--l -1", "positive"),
        ("--suite bert", "--suite"),
        ("--suite square --op gemm_all_reduce", "has no shape"),
        ("--dtype int8", "--dtype"),
        ("--layout row", "--layout"),
        ("--op gemm --activation tanh", "--activation"),
        ("--op gemm --activation swiglu --shape 8x7x8", "even N"),
        ("--op all_gather_gemm --bias", "--op gemm only"),
        ("--schedule spiral", "--schedule"),
        ("--schedule ring --op all_gather_gemm", "--schedule"),
        ("--schedule AllGather1D_TilingCD_RotatingA --op gemm_all_reduce", "belongs to"),
        ("--backend tpu", "--backend"),
        ("-n 4096", "--ranks (-n) must be from 1 to 128"),
        ("--rig cloud", "--rig"),
        ("--rig paced", "needs a CUDA GPU"),
        ("--op gemm_all_reduce --ranks 1", "--ranks 2 or more"),
        ("--json /no/such/folder/results.json", "cannot write"),
    ],
)
def test_a_bad_flag_gives_one_line(monkeypatch, flags, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_refused(f"bench {flags}", cause)


@pytest.mark.parametrize("flags", ["--ranks 0", "--m many", "--iterations 0", "--colour"])
def test_the_parser_names_the_flag_that_it_refuses(flags):
    result = run_command(f"bench {flags}")
    assert result.returncode == 2
    assert flags.split()[0].lstrip("-") in result.stderr


@pytest.mark.parametrize("command", ["bench", "explain", "compile"])
def test_help_shows_no_value_for_a_flag_that_takes_none(command):
    assert re.search(r"--sparse +With a 2:4", output_of(f"{command} --help"))


def test_a_count_that_conflicts_with_the_launcher():
    result = run_ranks(2, ["-m", "distgemm", "bench", "--ranks", "3"], launcher="mpi")
    assert result.returncode != 0
    assert "--ranks is 3, but the launcher started 2" in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rig", "schedule"), [("paced", "rotate"), ("scaled", "direct"), ("loopback", "two-shot")]
)
def test_a_rig(rig, schedule):
    flags = f"--rig {rig} --schedule {schedule} --ranks 4 --shape 1024x1024x1024 {QUICK}".split()
    result = run_python(["-m", "distgemm", "bench", *flags], gpus=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Rig: {rig}" in result.stdout
    assert result.stdout.split()[-1] == "ok"


@pytest.mark.gpu
def test_real_ranks_beside_torchs_symmetric_memory(tmp_path):
    """With an even number of rounds, the contenders' last turns come in reverse."""
    flags = ["--ranks", 2, "--shape", "4096x2048x2048", "--rounds", 2, "--iterations", 2]
    flags += ["--json", path := tmp_path / "results.json"]
    result = run_python(["-m", "distgemm", "bench", *flags], gpus=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads(path.read_text())["results"]
    assert [each["wrong_elements"] for each in results] == [0, 0, 0]
    timed = {name for each in results for name in each["seconds"]}
    assert timed >= {"sequential", "chunked", "torch async-TP", "torch two-shot"}


WITHHOLD_A_FLAG = """
import pytest
import distgemm as dg
from distgemm.runtime import fused
from distgemm.tools.bench import rigs
from distgemm.tools.bench.case import Case
from distgemm.tools.bench.data import Data
from distgemm.schedules.program import Chunking
from tests.exact import forcing

rigs._TIMEOUT = 1
signal, pushes = rigs.RigRound.signal, rigs._paced_pushes

def signal_all_but_one(self, chunks, stream):
    if others := [chunk for chunk in chunks if chunk.step != 1]:
        signal(self, others, stream)

def push_all_but_one(round, ctas, first_counter):
    second = first_counter + 1
    return [push for push in pushes(round, ctas, first_counter) if push.counter != second]

for pushed in (False, True):
    rigs.RigRound.signal = signal
    with rigs.open_rig("paced", 4, None) as group, forcing(group, Chunking(pushed=pushed)):
        data = Data(Case("all_gather_gemm", 1024, 1024, 512, ranks=4), group.device, 0)
        group.runtime.transport.peers = data
        result = dg.all_gather_gemm(group.shard(data.a), data.b, group, schedule="rotate")
        group.synchronize()
        print("wrong with every flag:", data.count_wrong(result))

        group.runtime.forget()  # or a graph that holds the flags could be replayed
        rigs.RigRound.signal, fused.describe_pushes = signal_all_but_one, push_all_but_one
        result = dg.all_gather_gemm(group.shard(data.a), data.b, group, schedule="rotate")
        with pytest.raises(dg.PeerTimeout, match="waited 1 s"):
            group.synchronize()
        print("all NaN without one:", bool(result.isnan().all()))
"""


@pytest.mark.gpu
def test_the_paced_rig_really_waits_for_its_flags():
    result = run_python(["-c", WITHHOLD_A_FLAG], gpus=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (
        result.stdout.splitlines()
        == [
            "wrong with every flag: 0",
            "all NaN without one: True",
        ]
        * 2
    )
