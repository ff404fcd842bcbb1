"""Schedules for ranks on several hosts."""

import dataclasses

import pytest

from distgemm.gemms.hopper.config import Variant
from distgemm.runtime import planner
from distgemm.runtime.task import Setting, Task
from distgemm.schedules import SCHEDULES, build_programs, checker
from distgemm.schedules.checker import BrokenProgram, check, check_crossings
from distgemm.schedules.cost import NVLINK, Link
from distgemm.schedules.program import Chunking, Problem, Sum, number_hosts, split
from distgemm.schedules.rounds import check_rounds
from tests.schedules.test_schedules import builds, shapes, uneven

NETWORK = Link.nominal(50e9, 15e-6)
CLUSTER = Setting("hopper", "peer memory and nccl", NVLINK, 124, network=NETWORK)
LAYOUTS = ["aab", "abb", "aabb", "abab", "aaabb", "abbbbc", "aabbcc", "abcabca", "aaaabbbbcccc"]
KINDS = [("gather", 0), ("gather", 1), ("scatter", 0), ("scatter", 1), ("all-reduce", 0)]
KINDS = [(*kind, False) for kind in KINDS] + [("scatter", 0, True)]
every_kind = pytest.mark.parametrize(("collective", "axis", "regathers"), KINDS)


def hosts_of_eight(count):
    return number_hosts([rank // 8 for rank in range(8 * count)])


def test_hosts_count_only_where_links_differ():
    assert [number_hosts(names) for names in ("aaa", "abc", "bab")] == [(), (), (0, 1, 0)]


@every_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_programs_are_correct_and_cross_once(collective, axis, regathers, layout):
    for sizes, full_extent in shapes(len(layout)):
        problem = Problem(collective, sizes, full_extent, axis, regathers, number_hosts(layout))
        for programs in builds(problem, "hierarchical"):
            check(programs)
            check_crossings(programs)


@pytest.mark.parametrize("layout", ["aabb", "abaab"])
def test_rounds_of_all_schedules_share_memory_safely(layout):
    rounds = [
        builds(Problem(kind, uneven(len(layout)), 600, *more, number_hosts(layout)), name)[-1]
        for kind, *more in KINDS
        for name in SCHEDULES[kind]
    ]
    check_rounds(rounds)


def plan_of(problem, schedule="auto", setting=CLUSTER):
    return planner.plan(Task(problem, (3584,), Variant()), setting, schedule)


@every_kind
@pytest.mark.parametrize("hosts", [2, 4])
def test_auto_sends_the_fewest_bytes_between_hosts(collective, axis, regathers, hosts):
    for sizes in (split(8192, 8 * hosts), uneven(8 * hosts)):
        problem = Problem(collective, sizes, 8192, axis, regathers, hosts_of_eight(hosts))
        plan = plan_of(problem)
        assert plan.schedule == "hierarchical" or (plan.schedule, collective) == ("nccl", "gather")
        check_crossings(build_programs(problem, "hierarchical", plan.chunking))


def test_a_flat_schedule_crosses_once_for_each_rank():
    problem = Problem("gather", (1,) * 16, 1, hosts=hosts_of_eight(2))
    with pytest.raises(BrokenProgram, match="128 elements cross between hosts, where 16 would do"):
        check_crossings(build_programs(problem, "rotate", Chunking()))


@pytest.mark.parametrize("collective", ["scatter", "all-reduce"])
@pytest.mark.parametrize("layout", ["aabb", "abaab", "abbcc"])
def test_every_element_is_added_in_one_order_whatever_the_chunking(collective, layout):
    problem = Problem(collective, uneven(len(layout)), 1100, hosts=number_hosts(layout))
    orders = set()
    for programs in builds(problem, "hierarchical"):
        contents = {}
        for task in checker.checked_order(programs):
            if isinstance(task.action, Sum):
                total = checker._add_layers(task, contents)
                contents |= dict.fromkeys(task.action.writes, total)
                orders |= set() if task.action.writes else {order for _, order in total}
            else:
                contents |= {chunk: [(chunk.box, task.rank)] for chunk in task.action.writes}
    by_host = [tuple(ranks) if len(ranks) > 1 else ranks[0] for ranks in problem.ranks_by_host]
    total = tuple(by_host)
    assert orders == {total if collective == "scatter" else (total,)}  # all read it once rounded


def test_the_checker_refuses_a_relay_that_would_wait_for_a_flag():
    problem = Problem("gather", (4,) * 4, 8, hosts=(0, 0, 1, 1))
    swapped = dataclasses.replace(problem, hosts=(0, 1, 0, 1))
    programs = build_programs(problem, "hierarchical", Chunking())
    with pytest.raises(BrokenProgram, match="may only relay from another host to its own"):
        check([dataclasses.replace(program, problem=swapped) for program in programs])


@pytest.mark.parametrize("collective", SCHEDULES)
def test_predictions_follow_both_links(collective):
    problem = Problem(collective, split(8192, 16), 8192, hosts=hosts_of_eight(2))

    def predicted(schedule="hierarchical", **links):
        return plan_of(problem, schedule, CLUSTER._replace(**links)).predicted_seconds

    slow = Link.nominal(5e9, 15e-6)
    assert predicted() < predicted(network=slow) < predicted(link=slow)
    assert predicted(network=slow) > problem.block(0).area * 2 / slow.bandwidth
    assert predicted() < predicted("sequential") / 2
    if collective == "scatter":  # the one hop between the hosts sets the whole ring's pace
        assert predicted("ring") > 15 * problem.block(0).area * 2 / NETWORK.bandwidth
    assert predicted("nccl") < predicted("nccl", network=slow)


@pytest.mark.parametrize("rows", [16, 512, 8192])
def test_auto_weighs_nccl_only_where_it_adds_nothing(rows):
    for collective in SCHEDULES:
        problem = Problem(collective, split(rows, 16), 8192, hosts=hosts_of_eight(2))
        options = planner.options(Task(problem, (1024,), Variant()), CLUSTER)
        assert ("nccl" in {option.schedule for option in options}) == (collective == "gather")
        by_nccl = planner.options(Task(problem, (1024,), Variant()), CLUSTER, "nccl")
        assert options[0].seconds < 1.05 * by_nccl[0].seconds


@pytest.mark.parametrize("collective", SCHEDULES)
def test_only_invariant_sums_give_up_crossing_once(collective):
    problem = Problem(collective, split(4096, 8), 4096, hosts=number_hosts("aaaabbbb"))
    task = Task(problem, (1024,), Variant(leaves=8 if collective == "gather" else 1))
    offered = {option.schedule for option in planner.options(task, CLUSTER)}
    if collective == "gather":
        assert offered == {"hierarchical", "nccl"}
    else:
        assert "sequential" in offered
        assert not offered & {"hierarchical", "nccl", "ring"}
