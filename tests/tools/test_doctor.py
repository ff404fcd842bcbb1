"""`distgemm doctor`, and the soak that it runs."""

import functools
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from distgemm.comm.topology import Site, Topology, own_site
from distgemm.cuda import jit, round_kernels
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.runtime import planner
from distgemm.runtime.task import Setting, Task
from distgemm.schedules import build_programs
from distgemm.schedules.cost import NVLINK, Link
from distgemm.schedules.program import Problem
from distgemm.tools import machine
from distgemm.tools.doctor import software
from distgemm.tools.doctor.layout import compare_versions, judge_topology
from distgemm.tools.doctor.overlap import check_overlap, gathers_for
from distgemm.tools.doctor.pairs import Pair, judge_speeds
from tests.commands import assert_refused, run_command
from tests.jobs import Job
from tests.programs.diagnoses import KERNEL_LINES, remove_from_kernels
from tests.ranks import run_python, run_ranks


def statuses(path):
    report = json.loads(path.read_text())
    assert (report["version"], report["unfinished"]) == (1, None)
    return {finding["check"]: finding["status"] for finding in report["findings"]}


def test_it_starts_its_own_ranks_and_saves_a_report(tmp_path):
    path, secrets = tmp_path / "report.json", {"NCCL_SECRET": "hunter2", "MPI4PY_RC": "hunter2"}
    command = ["-m", "distgemm", "doctor", "--report", path, "--operations", 100]
    job = run_python(command, environment=secrets)
    assert job.returncode == 0, job.stdout + job.stderr
    checks = ("versions", "launcher", "ranks", "topology", "links", "races")
    assert statuses(path) == dict.fromkeys(checks, "ok") | {"GPUs": "warning"}
    assert "2 of 2 patterns" in job.stdout
    assert job.stdout.count("100 operations of 42 kinds were exact") == 1
    assert "hunter2" not in path.read_text()


def test_a_failed_check_fails_a_launched_job(tmp_path):
    path = tmp_path / "report.json"
    flags = ["--report", path, "--operations", 1, "--machine", tmp_path / "machine.json"]
    job = run_ranks(2, ["-m", "distgemm", "doctor", *flags], launcher="torch")
    assert job.returncode == 1
    assert job.stdout.count("--machine needs a GPU") == 1
    assert (statuses(path)["races"], statuses(path)["machine"]) == ("ok", "FAILED")


def test_ranks_that_die_leave_a_report(tmp_path):
    path = tmp_path / "report.json"

    def dying(count, arguments):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"unfinished": "links"}))
        return 137

    with mock.patch("distgemm.tools.cli.doctor.start_ranks", dying):
        result = run_command(f"doctor --report {path}")
    assert result.returncode == 1
    assert "the ranks ended with status 137" in result.stdout
    assert (statuses(path)["versions"], statuses(path)["links"]) == ("ok", "FAILED")


FAULTS = ["lost_writes_at_init", "one_wrong_element", "error_on_another_rank", "leak"]
MUTATIONS = ["without_flag_waits", "without_the_release"]


@pytest.mark.parametrize("case", Job(3).cases("diagnoses", [*FAULTS, "counters_wrap", *MUTATIONS]))
def test_faults_are_found(case):
    case.run()


def test_bad_flags(tmp_path):
    assert_refused("doctor --timeout 0", "--timeout must be positive")
    assert_refused(f"doctor --report {tmp_path}/no/report.json", "--report: cannot write")


def test_a_gpu_that_torch_cannot_use(monkeypatch):
    monkeypatch.setattr(software, "visible_gpus", lambda: ["GPU-a"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (finding,) = software.check_cuda()
    assert finding.status == "FAILED"
    assert "CUDA 13" not in finding.advice
    assert "build" in finding.advice


def test_a_cache_that_others_can_write(monkeypatch, tmp_path):
    monkeypatch.setattr(software, "visible_gpus", lambda: ["GPU-a"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("DISTGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "compile_recipe", functools.cache(jit.compile_recipe))
    assert [finding.status for finding in software.check_cuda()] == ["ok", "ok"]
    (tmp_path / "kernels").chmod(0o777)
    with pytest.warns(UserWarning, match="not caching"):
        assert [finding.status for finding in software.check_cuda()] == ["ok", "warning"]


def test_versions_that_differ():
    same = {"distgemm": "1", "torch": "2"}
    assert not list(compare_versions([same, same]))
    first, second = compare_versions([same, {"distgemm": "1"}, same | {"distgemm": "3"}])
    assert (first.status, first.summary) == ("FAILED", "distgemm is 1 on rank 0, but 3 on rank 2")
    assert (second.status, second.summary) == (
        "warning",
        "torch is 2 on rank 0, but missing on rank 1",
    )


def site_that_sees(uuids, index):
    gpus = [SimpleNamespace(uuid=u, major=9, minor=0, multi_processor_count=132) for u in uuids]
    with mock.patch.multiple(
        torch.cuda,
        device_count=lambda: len(gpus),
        get_device_properties=gpus.__getitem__,
        can_device_access_peer=lambda *pair: True,
    ):
        return Site(*json.loads(json.dumps(own_site(torch.device("cuda", index), None))))


@pytest.mark.parametrize("ranks", range(2, 17))
def test_ranks_on_one_gpu_leave_room_for_copies_and_a_late_cluster(ranks):
    share = Topology([site_that_sees("a", 0)] * ranks).sms_for_each_rank()
    assert 132 - ranks * share >= 4
    assert -(-(132 - (ranks - 1) * share) // 8) >= 4  # in the emptiest of eight GPCs


def test_ranks_that_each_see_their_gpu_as_device_0():
    topology = Topology([site_that_sees([uuid], 0) for uuid in "ab"])
    assert (topology.shares_gpus, topology.sms_for_each_rank()) == (False, 132)
    (finding,) = judge_topology(topology)
    assert "NCCL" in finding.summary
    assert "rank 0 cannot see" in finding.summary


def test_gpus_go_by_uuid_whatever_their_numbers():
    assert not list(judge_topology(Topology([site_that_sees(order, 0) for order in ("ab", "ba")])))
    (finding,) = judge_topology(Topology([site_that_sees("ab", 0), site_that_sees("ba", 1)]))
    assert "share a GPU" in finding.summary


def test_peer_memory_that_failed_is_reported():
    topology = Topology([site_that_sees("ab", index) for index in (0, 1)])
    (finding,) = judge_topology(topology, "NCCL is used because peer memory failed")
    assert (finding.status, "NCCL_P2P_DISABLE=1" in finding.advice) == ("warning", True)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("link", [NVLINK, Link.nominal(25e9, 1e-5)], ids=["NVLink", "PCIe"])
def test_the_overlap_check_has_copies_beside_a_gemm_on_every_sm(ranks, link):
    sizes = []
    for shard, dim, columns in gathers_for(132):
        problem = Problem("gather", (shard[dim],) * ranks, shard[1 - dim], dim)
        task = Task(problem, (columns,), Variant())
        plan = planner.plan(task, Setting("hopper", "peer memory", link, 132), "rotate")
        assert (plan.executor, plan.chunking.pushed) == ("fused", False)
        assert -(-problem.whole.rows // plan.kernel.tile_m) * columns / plan.kernel.tile_n >= 132
        copies = build_programs(problem, "rotate", plan.chunking)[0].copies
        sizes += [2 * chunk.box.area for chunk in copies]
    assert min(sizes) == 2
    assert max(sizes) >= 32 << 20


@pytest.mark.parametrize(
    ("within", "odd_one", "expected"),
    [(370, 300, []), (370, 100, ["usual 370 GB/s: 0 to 1"]), (40, 40, ["too slow for NVLink"])],
)
def test_slow_links(within, odd_one, expected):
    hosts = "aaabbb"
    speeds = {
        (i, j): within if hosts[i] == hosts[j] else 45 for i in range(6) for j in range(6) if i != j
    }
    pairs = [Pair(*pair, 0, 1e9 * speed) for pair, speed in (speeds | {(0, 1): odd_one}).items()]
    for finding, text in zip(judge_speeds(pairs, hosts), expected, strict=True):
        assert text in finding.summary


@pytest.mark.parametrize("name", KERNEL_LINES)
def test_the_kernel_lines_to_remove_are_there(name):
    recipe = {
        "inbox.cuh": round_kernels.Exchange("bfloat16", "one-shot").recipe(),
        "loader.cuh": configs_for(Variant(role="gather"))[0].recipe(),
        "round.cu": round_kernels.recipe("bfloat16"),
    }[KERNEL_LINES[name][0]]
    whole, _ = jit.compile_recipe(recipe)
    with mock.patch.dict(jit._files()):
        remove_from_kernels(*KERNEL_LINES[name])
        assert len(jit.compile_recipe(recipe)[0]) < len(whole)


@pytest.mark.parametrize("beside", [True, False])
def test_the_overlap_check_gives_the_ampere_kernel_every_size(beside):
    transport = SimpleNamespace(name="peer memory", sms=108, copies_run_beside_kernels=beside)
    runtime = mock.Mock(backend="portable", ampere_rows={"gather": 2048}, transport=transport)
    runtime.from_every_rank = lambda _, value: [value]

    def is_exact(*_):
        return runtime.ampere_rows == {"gather": 1}

    with mock.patch("distgemm.tools.doctor.overlap._is_exact", is_exact):
        (finding,) = check_overlap(mock.Mock(size=2, runtime=runtime))
    assert (finding.status, "beside" in finding.summary) == ("ok", beside)
    assert runtime.ampere_rows == {"gather": 2048}


@pytest.mark.gpu
def test_the_soak_on_eight_ranks(tmp_path):
    path = tmp_path / "report.json"
    flags = ["--ranks", 8, "--operations", 100_000, "--timeout", 30, "--report", path]
    job = run_python(["-m", "distgemm", "doctor", *flags], gpus=True, timeout=400)
    print(job.stdout)
    assert job.returncode == 0, job.stderr
    assert "100,000 operations of 63 kinds, eager and replayed, were exact" in job.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("hosts", "overlap"), [(1, "ok"), (2, None)])
def test_it_checks_gpus_on_one_host_and_on_two(tmp_path, hosts, overlap):
    path = tmp_path / "report.json"
    program = "import runpy, tests.exact as t; t.pose_as_hosts()\n"
    program += "runpy.run_module('distgemm', run_name='__main__')"
    (script := tmp_path / "posing.py").write_text(program)
    flags = ["doctor", "--operations", 50, "--timeout", 30, "--report", path]
    job = run_ranks(2 * hosts, [script, *flags], gpus=True, environment={"TEST_HOSTS": hosts})
    assert job.returncode == 0, job.stdout + job.stderr
    assert (statuses(path).get("overlap"), statuses(path)["races"]) == (overlap, "ok")


@pytest.mark.parametrize(
    "case", [case for name in KERNEL_LINES for case in Job(4, gpus=True).cases("diagnoses", [name])]
)
def test_the_soak_fails_without_a_line_of_the_kernels(case):
    case.run()


@pytest.mark.gpu
def test_it_measures_a_machine(tmp_path):
    flags = ["--machine", tmp_path / "machine.json", "--report", tmp_path / "report.json"]
    job = run_python(["-m", "distgemm", "doctor", "--operations", 1, *flags], gpus=True)
    assert job.returncode == 0, job.stdout + job.stderr
    described = machine.load(tmp_path / "machine.json")
    assert described.sms == torch.cuda.get_device_properties(0).multi_processor_count
