"""Worlds, descriptors and meshes, on real ranks."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from distgemm.launch import LaunchError, SingleWorld, connect, launched_rank, launched_size
from distgemm.launch.descriptors import share_descriptor
from distgemm.launch.environment import DERIVED_VARIABLE, placement
from distgemm.launch.hosts import host_id, pose_as_a_host
from tests.jobs import Job
from tests.programs.launch_cases import CASES
from tests.ranks import LAUNCHERS, PROGRAMS, run_python, start_python


@pytest.mark.parametrize(
    "case",
    [
        case
        for launcher in LAUNCHERS
        for case in Job(4, f"--{launcher}", launcher=launcher).cases("launch_cases", CASES)
    ],
)
def test_on_four_ranks(case):
    case.run()


def test_plain_python_starts_neither_library_until_a_mesh_is_needed():
    program = """
import sys
from distgemm.launch import connect
world = connect(timeout=60)
assert (world.launcher, world.rank, world.size) == ("single", 0, 1)
assert world.exchange(b"x", 1) == [b"x"]
assert not {"torch", "mpi4py"} & sys.modules.keys()
from distgemm.launch.mesh import device_mesh
assert device_mesh(world, "cpu", 60).size() == 1
assert connect(timeout=60).launcher == "single" and "mpi4py" not in sys.modules
"""
    result = run_python(["-c", program])
    assert result.returncode == 0, result.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_ranks_meet_again_after_torchrun_restarts_them_on_two_hosts(tmp_path):
    options = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    options.append(f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    command = ["-m", "torch.distributed.run", *options, PROGRAMS / "restarted.py", tmp_path]
    with ThreadPoolExecutor() as pool:
        agents = list(pool.map(run_python, [command] * 2))
    outputs = sorted(agent.stdout for agent in agents)
    assert outputs == ["recovered after 0\n", "recovered after 1\n"], agents


def test_torch_variables_alone_connect_ranks_and_leave_initialisation_to_the_program():
    program = """
import torch.distributed as dist
from distgemm.launch import connect
world = connect(timeout=60)
dist.init_process_group("gloo")
print(world.launcher, world.local_rank, world.exchange(b"%d" % dist.get_rank(), 60))
"""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [start_python(["-c", program], environment=shared | {"RANK": r}) for r in range(2)]
    outputs = [process.communicate(timeout=120) for process in ranks]
    for rank, (stdout, stderr) in enumerate(outputs):
        assert f"torch {rank} [b'0', b'1']" in stdout, stderr


def test_a_launcher_that_mpi_does_not_recognise_is_an_error():
    slurm = {"SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4}
    program = f"""
import os
from mpi4py import MPI
from distgemm.launch import connect
os.environ.update({{name: str(value) for name, value in {slurm}.items()}})
connect(timeout=60)
"""
    result = run_python(["-c", program])
    assert result.returncode == 1
    assert "started 4 ranks (SLURM_STEP_NUM_TASKS=4), but MPI reports 1" in result.stderr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (None, None)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4", (1, 4)),
        ("PMI_RANK=2 PMI_SIZE=3", (2, 3)),
        ("SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8", (5, 8)),
        ("SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", (None, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (None, None)),
        ("PMI_RANK=0 PMI_SIZE=2 TORCHELASTIC_RUN_ID=x RANK=9 WORLD_SIZE=16", (9, 16)),
    ],
)
def test_rank_and_size_come_from_the_innermost_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert (launched_rank(), launched_size()) == expected


def test_variables_that_only_repeat_sruns_leave_the_job_to_mpi(monkeypatch):
    variables = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    variables |= {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    monkeypatch.setattr(os, "environ", variables)
    assert placement().launcher == "torch"
    variables[DERIVED_VARIABLE] = "1"
    assert placement().launcher == "mpi"


@pytest.mark.parametrize(("rank", "message"), [("two", "not an integer"), ("3", "not a rank of")])
def test_bad_launcher_variables_are_named(monkeypatch, rank, message):
    monkeypatch.setattr(os, "environ", {"PMI_RANK": rank, "PMI_SIZE": "3"})
    with pytest.raises(LaunchError, match=f"PMI_RANK=.* {message}"):
        launched_size()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"comm": object(), "process_group": object(), "timeout": 1}, "not both"),
        ({"process_group": "world", "timeout": 1}, "process_group must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_connect_names_a_bad_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        connect(**arguments)


@pytest.mark.parametrize("given", ["", "elsewhere"])
def test_posing_as_a_host_misleads_only_nccl(monkeypatch, given):
    monkeypatch.setenv("NCCL_HOSTID", given)
    before, names = host_id(), set()
    for process in 7, 8:
        monkeypatch.setattr("os.getpid", lambda process=process: process)
        pose_as_a_host()
        names.add(os.environ["NCCL_HOSTID"])
    assert len(names) == 2
    assert host_id() == before


def test_nccl_hostid_overrides_the_host(monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "elsewhere")
    assert host_id() == "elsewhere"
    monkeypatch.delenv("NCCL_HOSTID")
    assert socket.gethostname() in host_id()


def test_a_lone_rank_gets_a_duplicate_of_its_descriptor(tmp_path):
    with (tmp_path / "file").open("w") as file:
        (duplicate,) = share_descriptor(SingleWorld(), file.fileno(), 1)
        assert duplicate != file.fileno()
        assert os.path.sameopenfile(duplicate, file.fileno())
        os.close(duplicate)
    assert share_descriptor(SingleWorld(), None, 1) == [None]
