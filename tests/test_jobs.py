"""A case of a shared launch passes or fails by itself, and costs no launch of its own."""

import pytest

PROGRAM = """
import os, signal, time
from distgemm.launch import connect
from tests.jobs import chosen, reported

def first(): print("said by", world.rank)
def wrong(): assert world.rank == 0, "only rank 1 is wrong"
def killed(): world.rank == 1 and signal.raise_signal(signal.SIGKILL)
def stuck(): time.sleep(600)
def last(): pass
def spoils_the_exit(): os.environ["STATUS"] = "3"

world = connect(timeout=60)
if world.rank == 0:
    with open("launches", "a") as file:
        file.write("x")
assert "BROKEN" not in os.environ, "cannot set up"
for case in chosen([first, wrong, killed, stuck, last, spoils_the_exit]):
    with reported(case.__name__):
        case()
    world.exchange(b"", 60)
raise SystemExit(int(os.environ.get("STATUS", 0)))
"""
TEST = """
import pytest
from tests.jobs import Job

@pytest.mark.parametrize("case", {job}.cases({program!r}, {names!r}))
def test(case):
    outputs = case.run()
    assert case.name != "first" or outputs == ["said by 0\\n", "said by 1\\n"]
"""


@pytest.fixture
def run(pytester):
    """Returns each selected case's failure text, which is empty if it passed, and the launches."""

    def run(names, *arguments, job="Job(2, launcher='mpi')"):
        program = str(pytester.makepyfile(program=PROGRAM).with_suffix(""))
        pytester.makepyfile(TEST.format(job=job, program=program, names=names.split()))
        pytester.makeconftest("from tests.conftest import pytest_collection_finish")
        reports = pytester.inline_run(*arguments).getreports("pytest_runtest_logreport")
        texts = {
            report.nodeid.rpartition(".")[2].rstrip("]"): report.longreprtext
            for report in reports
            if report.when == "call"
        }
        return texts, len((pytester.path / "launches").read_text())

    return run


def test_selected_cases_share_one_launch_and_the_others_do_not_run(run):
    assert run("first wrong last", "-k", "not wrong") == ({"first": "", "last": ""}, 1)


def test_a_failure_or_a_crash_belongs_to_its_case_alone(run):
    texts, launches = run("first wrong killed last")
    assert (texts["first"], texts["last"], launches) == ("", "", 3)
    assert "rank 0 passed\n--- rank 1 failed\nTraceback" in texts["wrong"]
    assert "only rank 1 is wrong" in texts["wrong"]
    assert "rank 1 did not finish" in texts["killed"]
    assert "only rank 1 is wrong" not in texts["killed"]


def test_a_hang_belongs_to_its_case(run):
    texts, _ = run("stuck", job="Job(None, timeout=10)")
    assert "rank 0 did not finish this case\nThe job was still running" in texts["stuck"]


def test_a_bad_ending_fails_the_last_case(run):
    texts, _ = run("first spoils_the_exit")
    assert not texts["first"]
    assert "ended with status 3" in texts["spoils_the_exit"]


def test_a_failure_in_setting_up_is_launched_once(run):
    texts, launches = run("first last", job="Job(None, environment={'BROKEN': 1})")
    assert launches == 1
    assert all("cannot set up" in texts[name] for name in ("first", "last"))
