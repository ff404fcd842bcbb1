"""The tables that the fused kernel obeys, for generated shapes, rank counts and tilings."""

import itertools
import random

import pytest

from distgemm.gemms.ampere.config import TILINGS, AmpereConfig
from distgemm.gemms.hopper.choice import cluster_count
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.schedules import SCHEDULES, build_programs, table_checker, tables
from distgemm.schedules.checker import BrokenProgram, check
from distgemm.schedules.program import Chunking, Problem, split
from distgemm.schedules.resizing import resize, template_for

NAMED = [(collective, name) for collective, names in SCHEDULES.items() for name in names]
FORMS = [{}, {"activation": "swiglu"}, {"form": "sparse"}, {"form": "scaled"}]


def generated(collective, schedule, seed):
    """Resized programs for all ranks, a grid, and the source of further choices."""
    rng = random.Random(f"{collective} {schedule} {seed}")
    ranks, most = rng.choice([2, 3, 4, 5, 8]), rng.choice([3, 70, 400])
    sizes = [rng.choice([0, 1, *[rng.randint(1, most)] * 4]) for _ in range(ranks)]
    sizes[rng.randrange(ranks)] += 1
    if collective == "all-reduce" or rng.random() < 0.3:
        sizes = split(sum(sizes), ranks)
    axis = int(collective != "all-reduce" and rng.random() < 0.3)
    regathers = collective == "scatter" and not axis and rng.random() < 0.3
    problem = Problem(collective, tuple(sizes), rng.randint(72, 1300), axis, regathers)
    chunking = rng.choice(list(SCHEDULES[collective][schedule].chunkings(problem)))
    templates = build_programs(template_for(problem, 2), schedule, chunking)
    form = rng.choice(FORMS if collective == "gather" else FORMS[::2])
    variant = Variant(role=("scatter", "gather")[collective == "gather"], **form)
    config = rng.choice([*configs_for(variant), *(AmpereConfig(t, variant) for t in TILINGS)])
    grid = config.grid(cluster_count(config.tiling, rng.choice([12, 56, 132])))
    return [resize(template, problem) for template in templates], grid, rng


@pytest.mark.parametrize(("collective", "schedule"), NAMED)
def test_the_checker_proves_generated_tables(collective, schedule):
    for seed in range(40):
        programs, grid, rng = generated(collective, schedule, seed)
        check(programs)
        for program in rng.sample(programs, 2):
            if collective != "gather":
                size = rng.choice([2, 4])
                laid = tables.lay_reduction(program, grid, size)
                table_checker.check_reduction(program, grid, laid, size)
                continue
            gathers_b = not program.problem.axis and rng.random() < 0.3
            lead = 64 * (not program.problem.axis and rng.random() < 0.3)
            extents = [rng.randint(1, 500) for _ in range(1 if gathers_b else rng.randint(1, 3))]
            laid = tables.lay_gather(program, grid, extents, gathers_b=gathers_b, lead=lead)
            table_checker.check_gather(program, grid, laid, extents, gathers_b=gathers_b, lead=lead)


GRID = configs_for(Variant(role="scatter"))[0].grid(8)


def example(collective, schedule, chunking):
    problem = Problem(collective, (300, 300, 290), 1024)
    return resize(build_programs(template_for(problem, 2), schedule, chunking)[1], problem)


@pytest.mark.parametrize(
    ("table", "place", "change", "complaint"),
    [
        ("tiles", (0, 0), 256, "lie apart"),
        ("tiles", (slice(0, 2), 1), 256, "cover element"),
        ("tiles", (-1, 3), 1, "different orders"),
        ("tiles", (slice(None), 5), -1, "too early"),
        ("waits", (slice(None), 2), 1, "too early"),
        ("waits", (0, 1), 1, "too early"),
    ],
)
def test_it_finds_a_broken_gather(table, place, change, complaint):
    program, options = example("gather", "rotate", Chunking(2)), {"gathers_b": False, "lead": 0}
    laid = tables.lay_gather(program, GRID, [600], **options)
    getattr(laid, table)[place] += change
    with pytest.raises(BrokenProgram, match=complaint):
        table_checker.check_gather(program, GRID, laid, [600], **options)


def test_it_finds_any_wrong_number_in_a_reduction():
    program = example("all-reduce", "two-shot", Chunking(2))
    laid = tables.lay_reduction(program, GRID, 2)
    columns = [("destinations", name) for name in laid.destinations]
    columns += [("sums", name) for name in laid.sums]
    for table, name in columns:
        wrong = getattr(laid, table) | {name: getattr(laid, table)[name] - 1}
        with pytest.raises(BrokenProgram):
            table_checker.check_reduction(program, GRID, laid._replace(**{table: wrong}), 2)
    with pytest.raises(BrokenProgram, match="goes astray"):
        table_checker.check_reduction(program, GRID, laid._replace(routes=laid.routes[::-1]), 2)


def test_ten_thousand_token_counts_share_few_templates():
    problems = (Problem("scatter", split(m, 8), 8192) for m in range(1, 10_001))
    assert len({template_for(problem, 2) for problem in problems}) < 70


def test_a_template_pads_by_at_most_16_mib():
    for rows, full_extent in itertools.product((9, 1000, 70_001, 1 << 20), (8, 8192, 1 << 20)):
        problem = Problem("gather", split(rows, 8), full_extent)
        assert 0 <= 2 * (template_for(problem, 2).whole.area - problem.whole.area) <= 16 << 20
