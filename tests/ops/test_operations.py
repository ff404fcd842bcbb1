"""The distributed operations on real ranks. The cases are in tests/programs/."""

import pytest

from tests.programs import encoded_operations, experts, gpu_operations, operations
from tests.ranks import PROGRAMS, assert_sections_pass, run_python, run_sections

EVERYWHERE = [section.__name__ for section in operations.SECTIONS]
ON_GPUS = [section.__name__ for section in gpu_operations.SECTIONS]
ENCODED = [section.__name__ for section in encoded_operations.SECTIONS]
FAILURES = ["skipped_call", "closed_early", "withheld_chunk", "late_call"]
GRAPH_FAILURES = ["skipped_replay", "replays_out_of_order"]
TWO_HOSTS = {"TEST_HOSTS": 2}


# A launcher only introduces the ranks to each other, so one is enough for each count.
@pytest.mark.parametrize(("ranks", "launcher"), [(2, "torch"), (3, "mpi"), (4, "mpi")])
def test_cpu_ranks(ranks, launcher):
    # Most sections check arguments and epilogues, which one more rank does not change.
    sections = EVERYWHERE if ranks < 4 else ["schedules", "slabs", "shapes", "subgroups"]
    run_sections(ranks, "operations.py", sections, ending=" on cpu", launcher=launcher)


@pytest.mark.parametrize("ranks", [1, 3])
def test_fp8_and_sparse_on_cpu_ranks(ranks):
    sections = [name for name in ENCODED if ranks > 1 or name != "encoded_mistakes"]
    run_sections(ranks, "encoded_operations.py", sections)


def test_plain_python():
    assert_sections_pass(run_python([PROGRAMS / "operations.py"]), 1, EVERYWHERE)


def test_failures_on_cpu_ranks():
    run_sections(3, "failures.py", FAILURES)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_gpu_ranks(ranks):
    job = run_sections(ranks, "gpu_operations.py", ON_GPUS, gpus=True)
    assert "thousand_calls passed on hopper over peer memory" in job.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_fp8_sparse_and_experts_on_gpu_ranks(ranks):
    sections = [*ENCODED, "encoded_tilings", "experts_in_slabs", "experts_captured"]
    if ranks == 3:
        sections = [*sections[:-2], *(section.__name__ for section in experts.SECTIONS)]
    run_sections(ranks, "gpu_operations.py", sections, gpus=True)


@pytest.mark.gpu
def test_portable_backend():
    sections = [
        "schedules",
        "slabs",
        "shapes",
        "layouts",
        "epilogues",
        "lists",
        "same_bits",
        "graphs",
        "encoded_gathers",
        "encoded_reductions",
        "experts_in_slabs",
    ]
    flags = {"ending": " on portable", "launcher": "torch", "gpus": True}
    run_sections(3, "gpu_operations.py", sections, "--backend=portable", **flags)


@pytest.mark.gpu
def test_two_hosts_over_nccl():
    sections = [
        "schedules",
        "slabs",
        "regather",
        "shapes",
        "epilogues",
        "same_bits",
        "subgroups",
        "graphs",
        "encoded_lists",
        "experts_in_slabs",
    ]
    flags = {"ending": " on hopper over nccl", "environment": TWO_HOSTS, "gpus": True}
    run_sections(4, "gpu_operations.py", sections, **flags)


@pytest.mark.gpu
def test_failures_on_gpu_ranks():
    others = ["late_replay", "late_device", "growth_in_capture", "lost_writes"]
    run_sections(3, "failures.py", [*FAILURES, *GRAPH_FAILURES, *others], gpus=True)


@pytest.mark.gpu
def test_failures_over_nccl():
    run_sections(2, "failures.py", GRAPH_FAILURES[::-1], environment=TWO_HOSTS, gpus=True)
