"""Several hosts and broken links, on GPUs and a fake driver. The cases are in tests/programs/."""

import pytest

from tests.jobs import Job
from tests.programs.transports import FAULTS

NAMED = {"TEST_SCHEDULES": "hierarchical nccl"}
OPERATIONS = ["schedules", "spans", "regather", "plain_collectives", "experts_in_slabs"]
MORE = ["shapes", "dtypes", "layouts", "epilogues", "lists", "equal_rows", "encoded_gathers"]
CHOICES = ["invariant", "routed_tokens", "by_nccl_alone", "peer_memory_or_nothing"]
ON_GPUS = ["slabs", "same_bits", "subgroups", "encoded_lists", "encoded_reductions"]
CAPTURED = ["graphs", "captured_with_uneven_shards", "experts_captured"]
TWO_HOSTS = {"TEST_HOSTS": 2}


def faked(layout, cases):
    """Each letter of the layout is a rank's host."""
    job = Job(len(layout), "--fake", launcher="mpi", environment={"TEST_LAYOUT": layout, **NAMED})
    return job.cases("transports", cases)


def on_gpus(ranks, cases, **environment):
    return Job(ranks, gpus=True, environment=environment).cases("transports", cases)


@pytest.mark.parametrize(
    "case",
    faked("aabb", [*OPERATIONS, *MORE, *CHOICES, "bytes_between_hosts", "benchmarks"])
    + faked("abaca", ["schedules", "regather", "experts_in_slabs", "bytes_between_hosts"])
    + on_gpus(4, [*OPERATIONS, *MORE, *ON_GPUS, *CAPTURED, *CHOICES], **TWO_HOSTS, **NAMED),
)
def test_several_hosts(case):
    assert all("over peer memory and nccl." in output for output in case.run())


@pytest.mark.parametrize(
    "case",
    on_gpus(
        2,
        ["graphs", "captured_with_uneven_shards"],
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
        **TWO_HOSTS,
        **NAMED,
    ),
)
def test_a_host_for_each_rank(case):
    assert all("over nccl." in output for output in case.run())


@pytest.mark.parametrize(
    "case",
    faked("aaa", [*FAULTS, "nccl_p2p_disable", "remembered_link", "mistakes", "benchmarks"])
    + on_gpus(2, ["lost_stores", "refused_mapping", "refused_2d_copies"], TEST_HOSTS=1),
)
def test_one_host_whose_peer_memory_fails(case):
    assert all("over peer memory." in output for output in case.run())


@pytest.mark.parametrize(
    "case", Job(4, gpus=True, environment=TWO_HOSTS).cases("failures", ["failure_on_another_host"])
)
def test_a_failure_reaches_the_other_host(case):
    case.run()


@pytest.mark.parametrize(
    "case",
    Job(None, gpus=True).cases(
        "shared_queues", ["eight_streams", "many_streams", "many_urgent_streams"]
    ),
)
def test_copies_arrive_when_streams_share_queues(case):
    case.run()
