"""The choice of a schedule, which needs no GPU."""

import itertools
from unittest import mock

import pytest

from distgemm.gemms.hopper.config import Tiling, Variant
from distgemm.gemms.hopper.tilings import config_for
from distgemm.runtime import planner
from distgemm.runtime.executors import Fused
from distgemm.runtime.task import Setting, Task
from distgemm.schedules import SCHEDULES
from distgemm.schedules.cost import NVLINK, Link
from distgemm.schedules.program import Chunking, Problem, split
from tests.ranks import run_python

HOPPER = Setting("hopper", "peer memory", NVLINK, 132)
NAMED = [(collective, name) for collective, names in SCHEDULES.items() for name in names]


def task(collective, rows=2048, extent=1024, sent_type="bfloat16", sizes=None):
    problem = Problem(collective, sizes or split(rows, 4), 2048)
    return Task(problem, (extent,), Variant(output=sent_type))


def plans():
    return [
        planner.plan(task(collective, rows), HOPPER, "auto")
        for collective in SCHEDULES
        for rows in (4, 2048)
    ]


def test_every_process_finds_the_same_plan():
    program = "from tests.runtime.test_planner import plans; print(plans())"
    for seed in (1, 2):  # ranks hash strings differently
        result = run_python(["-c", program], environment={"PYTHONHASHSEED": seed})
        assert result.stdout.strip() == str(plans()), result.stderr


@pytest.mark.parametrize("collective", SCHEDULES)
def test_it_does_not_matter_which_rank_has_which_shard(collective):
    orders = itertools.permutations((700, 512, 3, 0))
    assert len({planner.plan(task(collective, sizes=s), HOPPER, "auto") for s in orders}) == 1


@pytest.mark.parametrize("rows", [4, 512, 8192])
@pytest.mark.parametrize("sent_type", ["bfloat16", "float32"])
def test_auto_never_considers_ring(rows, sent_type):
    options = planner.options(task("scatter", rows, sent_type=sent_type), HOPPER)
    assert {option.schedule for option in options} == {"direct", "sequential"}


@pytest.mark.parametrize(("rows", "considered"), [(4, True), (16384, False)])
def test_auto_considers_one_shot_only_for_small_results(rows, considered):
    options = planner.options(task("all-reduce", rows), HOPPER)
    assert ("one-shot" in {option.schedule for option in options}) == considered


@pytest.mark.parametrize(("collective", "name"), NAMED)
def test_a_named_schedule_is_taken_and_fused_where_it_can_be(collective, name):
    plan = planner.plan(task(collective), HOPPER, name)
    assert (plan.schedule, plan.kernel is None) == (
        name,
        name == "sequential" and collective != "gather",
    )


@pytest.mark.parametrize("change", [{"transport": "nccl"}, {"backend": "portable"}], ids=str)
def test_nothing_is_fused_beside_nccl_or_on_cublas(change):
    for collective, name in [*NAMED, *((collective, "auto") for collective in SCHEDULES)]:
        options = planner.options(task(collective), HOPPER._replace(**change), name)
        assert {option.kernel for option in options} == {None}


@pytest.mark.parametrize("collective", SCHEDULES)
def test_predictions_follow_the_work_and_the_machine(collective):
    def predicted(setting=HOPPER, schedule="auto", **sizes):
        return planner.plan(task(collective, **sizes), setting, schedule).predicted_seconds

    slow_link = HOPPER._replace(link=Link.nominal(NVLINK.bandwidth / 10, NVLINK.latency))
    assert 0 < predicted(rows=64) < predicted() < predicted(rows=8192)
    assert predicted() < predicted(extent=8192)
    assert predicted() < predicted(slow_link)
    assert predicted() < predicted(HOPPER._replace(sms=16))
    assert predicted() <= predicted(schedule="sequential")
    # Each rank must move at least the other three ranks' share.
    assert predicted(slow_link) > 0.75 * 2048 * 2048 * 2 / slow_link.link.bandwidth


@pytest.mark.parametrize("collective", SCHEDULES)
def test_few_tokens_take_the_low_latency_kernel(collective):
    executors = [planner.plan(task(collective, m), HOPPER, "auto").executor for m in (1, 64, 4096)]
    assert executors == ["low-latency", "low-latency", "fused"]
    for other in (HOPPER._replace(transport="nccl"), HOPPER._replace(has_inbox=False)):
        assert planner.plan(task(collective, 1), other, "auto").executor != "low-latency"


@pytest.mark.parametrize("collective", ["gather", "scatter"])
def test_thin_tiles_pay_for_reading_a_large_weight_again(collective):
    """They take four shards of 128 rows one by one, and L2 cannot keep the weight in between."""
    columns, depth, thin = 132 * 128, 4096, Tiling(128, 128)
    extents = (depth, columns) if collective == "gather" else (columns, depth)
    call = Task(Problem(collective, (128,) * 4, extents[0]), extents[1:], Variant())
    setting = HOPPER._replace(link=Link.nominal(1e15, 0))
    with mock.patch.object(Fused, "configs", return_value=[config_for(thin, call.fused_variant)]):
        options = planner.options(call, setting, "rotate" if collective == "gather" else "direct")
    (whole_blocks,) = (option for option in options if option.chunking == Chunking())
    assert whole_blocks.seconds > 4 * (2 * columns * depth) / 3.35e12  # an H100's peak


def test_a_second_trip_is_taken_where_the_copies_cost_too_much():
    def schedule(rows, link=NVLINK):
        call = Task(Problem("all-reduce", split(rows, 8), 8192), (1024,), Variant())
        return planner.plan(call, HOPPER._replace(link=link), "auto").schedule

    assert [schedule(1), schedule(32)] == ["one-shot", "two-shot"]
    assert schedule(1, Link.nominal(25e9, 5e-6)) == "two-shot"


@pytest.mark.parametrize("collective", SCHEDULES)
def test_ranks_that_share_a_gpu_take_large_tiles_in_one_launch(collective):
    """They share its memory and power too, which a few SMs alone would never exhaust."""
    large = Task(Problem(collective, split(6144, 4), 10240), (4096,), Variant())
    shared = HOPPER._replace(sms=32, shares_gpus=True)
    plan, alone = (planner.plan(large, s, "auto") for s in (shared, HOPPER._replace(sms=32)))
    assert plan.executor == "fused"
    assert plan.kernel.tile_m * plan.kernel.tile_n >= 128 * 224
    assert plan.predicted_seconds > 1.05 * alone.predicted_seconds


def test_on_a_shared_gpu_only_copies_beside_the_gemm_are_slow():
    def seconds(schedule, shares_gpus):
        setting = HOPPER._replace(sms=32, link=Link.nominal(1e12, 0), shares_gpus=shares_gpus)
        options = planner.options(task("gather", 65536, 64), setting, schedule)
        return min(option.seconds for option in options if not option.chunking.pushed)

    assert seconds("rotate", shares_gpus=False) < seconds("sequential", shares_gpus=False)
    assert seconds("rotate", shares_gpus=True) > 2 * seconds("sequential", shares_gpus=True)
