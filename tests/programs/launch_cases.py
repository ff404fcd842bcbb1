"""Cases for four ranks. Usage: launch_cases.py --mpi|--torch [CASE...]."""

import gc
import os
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from distgemm.launch import LaunchError, RanksAbsent, connect, launched_rank, launched_size
from distgemm.launch.descriptors import share_descriptor
from distgemm.launch.hosts import host_id
from tests.jobs import FOLDER_VARIABLE, chosen, reported

TIMEOUT = 60
SHORT_TIMEOUT = 1
CASES = []


def case(function):
    CASES.append(function)
    return function


def open_descriptors():
    gc.collect()
    return len(list(Path("/proc/self/fd").iterdir()))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def barrier(world):
    world.exchange(b"", TIMEOUT)


def connect_by_parity(world):
    """Ranks 0 and 2 form one world, 1 and 3 another. Under MPI each is in reverse order."""
    if world.launcher == "mpi":
        from mpi4py import MPI

        comm = MPI.COMM_WORLD.Split(world.rank % 2, -world.rank)
        return connect(comm=comm, timeout=TIMEOUT), [world.rank % 2 + 2, world.rank % 2]
    import torch.distributed as dist

    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    half = connect(process_group=groups[world.rank % 2], timeout=TIMEOUT)
    return half, [world.rank % 2, world.rank % 2 + 2]


@case
def identity_matches_the_launcher(world):
    assert f"--{world.launcher}" == sys.argv[1]
    assert world.size == launched_size() == 4
    assert world.rank == world.job_rank == world.local_rank == launched_rank()
    assert len(set(world.exchange(host_id().encode(), TIMEOUT))) == 1


@case
def payloads_of_any_length_arrive_in_rank_order(world):
    for scale in (0, 1, 100, 100_000):
        payloads = [bytes([rank]) * (rank * scale) for rank in range(4)]
        assert world.exchange(payloads[world.rank], TIMEOUT) == payloads


@case
def rounds_stay_apart_and_leak_nothing(world):
    def run(rounds):
        for index in range(rounds):
            payload = b"%d" % index * 100
            assert world.exchange(payload, TIMEOUT) == [payload] * 4

    run(200)
    memory, descriptors = resident_bytes(), open_descriptors()
    keys = world.store.num_keys() if world.launcher == "torch" else None
    run(20_000 if world.launcher == "mpi" else 1000)
    assert resident_bytes() - memory < (2**19 if world.launcher == "mpi" else 2**20)
    assert open_descriptors() == descriptors
    if keys is not None:
        assert world.store.num_keys() - keys <= 2


@case
def any_thread_may_exchange(world):
    results = []
    thread = threading.Thread(target=lambda: results.extend(world.exchange(b"x", TIMEOUT)))
    thread.start()
    thread.join()
    assert results == [b"x"] * 4


@case
def a_long_wait_yields_the_processor(world):
    if world.rank == 0:
        time.sleep(1)
    start = time.thread_time()
    barrier(world)
    assert time.thread_time() - start < 0.3


@case
def absent_ranks_are_named(world):
    with closing(connect(timeout=TIMEOUT)) as other:
        if world.rank in (0, 3):
            for _ in range(2):
                with pytest.raises(RanksAbsent, match="ranks 1, 2 did not arrive") as raised:
                    other.exchange(b"stale", SHORT_TIMEOUT)
                assert raised.value.ranks == (1, 2)


@case
def worlds_open_and_close_repeatedly(world):
    descriptors = open_descriptors()
    for index in range(30):
        with closing(connect(timeout=TIMEOUT)) as other:
            assert other.exchange(b"%d" % index, TIMEOUT) == [b"%d" % index] * 4
    other.close()
    with pytest.raises(LaunchError, match="closed"):
        other.exchange(b"", TIMEOUT)
    assert open_descriptors() == descriptors


@case
def descriptors_reach_every_rank(world):
    before = open_descriptors()
    mine = None if world.rank == 2 else os.memfd_create("shared")
    if mine is not None:
        os.write(mine, b"rank %d" % world.rank)
    shared = share_descriptor(world, mine, TIMEOUT)
    assert shared[2] is None
    for rank in (0, 1, 3):
        assert shared[rank] != mine
        assert not os.get_inheritable(shared[rank])
        assert os.pread(shared[rank], 16, 0) == b"rank %d" % rank
        os.close(shared[rank])
    if mine is not None:
        os.close(mine)
    assert open_descriptors() == before


@case
def sharing_descriptors_has_a_deadline(world):
    before = open_descriptors()
    with closing(connect(timeout=TIMEOUT)) as other:
        if world.rank != 1:
            with pytest.raises(RanksAbsent) as raised:
                share_descriptor(other, 2, SHORT_TIMEOUT)
            assert raised.value.ranks == (1,)
    assert open_descriptors() == before


@case
def only_the_launchers_library_is_loaded(world):
    assert ("mpi4py" in sys.modules) == (world.launcher == "mpi")
    assert ("torch" in sys.modules) == (world.launcher == "torch")


def check_mesh(world, mesh):
    import torch
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.tensor import DTensor, Shard

    assert (mesh.ndim, mesh.size(), mesh.get_local_rank()) == (1, world.size, world.rank)
    saved = DTensor.from_local(torch.tensor([float(world.rank)]), mesh, [Shard(0)])
    assert saved.full_tensor().tolist() == list(range(world.size))

    folder = Path(os.environ[FOLDER_VARIABLE], "-".join(map(str, mesh.mesh.tolist())))
    loaded = torch.zeros_like(saved) - 1
    checkpoint.save({"x": saved}, checkpoint_id=folder, process_group=mesh.get_group())
    checkpoint.load({"x": loaded}, checkpoint_id=folder, process_group=mesh.get_group())
    assert loaded.to_local().item() == world.rank


@case
def the_mesh_carries_checkpoints(world):
    from distgemm.launch.mesh import device_mesh

    mesh = device_mesh(world, "cpu", TIMEOUT)
    check_mesh(world, mesh)
    with closing(connect(timeout=TIMEOUT)) as other:
        assert other.launcher == world.launcher
        assert device_mesh(other, "cpu", TIMEOUT).get_group() is mesh.get_group()


@case
def subgroups_work_side_by_side(world):
    from distgemm.launch.mesh import device_mesh

    device_mesh(world, "cpu", TIMEOUT)
    half, members = connect_by_parity(world)
    with closing(half):
        assert (half.size, half.rank) == (2, members.index(world.rank))
        assert half.job_rank == half.local_rank == world.rank
        for _ in range(1 + world.rank % 2):
            assert half.exchange(bytes([world.rank]), TIMEOUT) == [bytes([m]) for m in members]
        mesh = device_mesh(half, "cpu", TIMEOUT)
        assert mesh.mesh.tolist() == members
        assert device_mesh(half, "cpu", TIMEOUT).get_group() is mesh.get_group()
        check_mesh(half, mesh)


@case
def the_programs_own_process_group_is_used(world):
    import torch.distributed as dist

    from distgemm.launch.mesh import device_mesh

    rendezvous = Path(os.environ[FOLDER_VARIABLE], "rendezvous").as_uri()
    dist.init_process_group("gloo", init_method=rendezvous, rank=3 - world.rank, world_size=4)
    with closing(connect(timeout=TIMEOUT)) as other:
        assert (other.launcher, other.rank) == ("torch", 3 - world.rank)
        assert other.local_rank == world.rank
        assert other.exchange(bytes([world.rank]), TIMEOUT) == [b"\3", b"\2", b"\1", b"\0"]
        assert device_mesh(other, "cpu", TIMEOUT).get_group() is dist.group.WORLD


@case
def a_subgroup_may_make_the_first_mesh(world):
    import torch.distributed as dist

    from distgemm.launch.mesh import device_mesh

    if world.launcher == "torch":
        # torch has no sub-groups without a default group, which the launcher's store can serve.
        store = dist.PrefixStore("again", world.store)
        dist.init_process_group("gloo", store=store, rank=world.rank, world_size=4)
    half, _ = connect_by_parity(world)
    with closing(half):
        mesh = device_mesh(half, "cpu", TIMEOUT)
        assert (mesh.size(), mesh.get_local_rank()) == (2, half.rank)
    if world.launcher == "mpi":
        with pytest.raises(LaunchError, match="whole job's mesh before"):
            device_mesh(world, "cpu", TIMEOUT)


@case
def connect_names_a_rank_that_never_comes(world):
    """Under MPI its roll call stays unread, so this case comes last."""
    if world.rank != 2:
        with pytest.raises(RanksAbsent, match="rank 2 did not arrive within 1 s"):
            connect(timeout=SHORT_TIMEOUT)


def main():
    world = connect(timeout=TIMEOUT)
    for function in chosen(CASES):
        with reported(function.__name__):
            function(world)
            barrier(world)
            if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
                dist.destroy_process_group()
    world.close()


if __name__ == "__main__":
    main()
