import itertools
import random

import pytest

from distgemm.schedules import SCHEDULES, build_programs
from distgemm.schedules.checker import check
from distgemm.schedules.program import Box, Chunking, Problem, Product, split
from distgemm.schedules.rounds import check_rounds
from distgemm.schedules.tiles import lay_tiles

VARIANTS = [
    (collective, name, axis)
    for collective, schedules in SCHEDULES.items()
    for name in schedules
    for axis in ((0,) if collective == "all-reduce" else (0, 1))
]
every_variant = pytest.mark.parametrize(("collective", "name", "axis"), VARIANTS)
# What consecutive rounds are drawn from. The last field says whether the problem regathers.
ROUNDS = [(*variant, False) for variant in VARIANTS]
ROUNDS += [("scatter", name, 0, True) for name in SCHEDULES["scatter"]]


def builds(problem, name):
    schedule = SCHEDULES[problem.collective][name]
    built = [schedule.build(problem, chunking) for chunking in schedule.chunkings(problem)]
    assert built
    return built


def uneven(ranks):
    return tuple(1 + 37 * (rank + 1) % 101 for rank in range(ranks))


def shapes(ranks):
    return [
        ((64,) * ranks, 512),
        (uneven(ranks), 777),
        (tuple(5 * (rank % 3) for rank in range(ranks)), 777),
        (split(ranks // 2 + 1, ranks), 1),
        ((9,) + (0,) * (ranks - 1), 4100),
        ((0,) * ranks, 512),
        (uneven(ranks), 0),
    ]


@every_variant
@pytest.mark.parametrize("ranks", range(1, 17))
def test_schedule_is_correct(collective, name, axis, ranks):
    for sizes, full_extent in shapes(ranks):
        for programs in builds(Problem(collective, sizes, full_extent, axis), name):
            check(programs)


@pytest.mark.parametrize("name", SCHEDULES["scatter"])
@pytest.mark.parametrize("ranks", range(1, 17))
def test_regathering_scatter_is_correct(name, ranks):
    for sizes, full_extent in shapes(ranks):
        for programs in builds(Problem("scatter", sizes, full_extent, regathers=True), name):
            check(programs)


@pytest.mark.parametrize("ranks", [2, 3, 5, 8])
def test_flags_may_rise_in_batches_of_any_size(ranks):
    problem = Problem("gather", tuple(5 * ((rank + 1) % 3) for rank in range(ranks)), 512)
    for slabs, batch in itertools.product((1, 2), range(2, 2 * ranks)):
        programs = build_programs(problem, "rotate", Chunking(slabs, batch=batch))
        check_rounds([programs, programs])


@every_variant
@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8, 16])
def test_finest_chunkings_are_correct(collective, name, axis, ranks):
    for programs in builds(Problem(collective, uneven(ranks), 4100, axis), name):
        check(programs)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8, 16])
def test_mixed_rounds_share_memory_safely(ranks):
    generator = random.Random(ranks)
    rounds = []
    for collective, name, axis, regathers in generator.sample(ROUNDS * 2, 2 * len(ROUNDS)):
        sizes = tuple(generator.choice([0, 3, 8, 50]) for _ in range(ranks))
        full_extent = generator.choice([0, 40, 40, 600, 600])
        problem = Problem(collective, sizes, full_extent, axis, regathers)
        rounds.append(generator.choice(builds(problem, name)))
    check_rounds(rounds)


def test_any_schedule_may_follow_any_other():
    rounds = [
        builds(Problem(collective, (5, 0, 9), 600, axis, regathers), name)[-1]
        for collective, name, axis, regathers in ROUNDS
    ]
    for first, second in itertools.product(rounds, repeat=2):
        check_rounds([first, second, first])


def test_programs_are_built_once():
    arguments = Problem("scatter", (4, 4), 8), "ring", Chunking()
    assert build_programs(*arguments) is build_programs(*arguments)


@pytest.mark.parametrize(
    ("extent", "ranks", "sizes"),
    [
        (5, 4, (2, 2, 1, 0)),
        (8, 4, (2, 2, 2, 2)),
        (9, 4, (3, 3, 3, 0)),
        (1, 3, (1, 0, 0)),
        (0, 2, (0, 0)),
        (7, 1, (7,)),
    ],
)
def test_split_follows_dtensor(extent, ranks, sizes):
    assert split(extent, ranks) == sizes


def test_split_deals_out_equal_shares_until_nothing_is_left():
    for extent, ranks in itertools.product(range(70), range(1, 17)):
        sizes = split(extent, ranks)
        assert (len(sizes), sum(sizes)) == (ranks, extent)
        assert (sizes[0] - 1) * ranks < extent
        assert list(sizes) == sorted(sizes, reverse=True)
        assert sum(0 < size < sizes[0] for size in sizes) <= 1


@every_variant
@pytest.mark.parametrize("sizes", [(128, 128), (100, 0, 3, 170), (0, 0), (200,)])
@pytest.mark.parametrize(("height", "width"), [(64, 128), (128, 96)])
def test_each_tile_is_laid_once_with_its_chunks(collective, name, axis, sizes, height, width):
    problem = Problem(collective, sizes, 600, axis)
    tiles = {
        (top // height, left // width): Box(top, top + height, left, left + width)
        for top in range(0, problem.whole.bottom, height)
        for left in range(0, problem.whole.right, width)
    }
    for program in itertools.chain(*builds(problem, name)):
        products = [action for action in program.actions if isinstance(action, Product)]
        chunks = [chunk for product in products for chunk in product.reads + product.writes]
        listed, groups = lay_tiles(program, height, width)
        assert listed == chunks
        assert len(groups) == len(products)
        assert sorted(itertools.chain(*groups)) == sorted(tiles)
        for index, group in enumerate(groups):
            for place, laid in group.items():
                tile = tiles[place]
                areas = enumerate((chunk.box & tile).area for chunk in chunks)
                assert laid == [part for part in areas if part[1]]
                overlapped = [i for i, p in enumerate(products) if (p.box & tile).area]
                assert index == overlapped[-1 if collective == "gather" else 0]


@pytest.mark.parametrize(
    ("collective", "name", "axis"), [variant for variant in VARIANTS if "one-shot" not in variant]
)
@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 16])
def test_shared_memory_stays_within_twice_the_matrix(collective, name, axis, ranks):
    problem = Problem(collective, (1000,) * ranks, 1032, axis)
    for program in itertools.chain(*builds(problem, name)):
        padding = 512 * len({chunk.buffer for chunk in program.arrivals})
        assert program.elements <= 2 * problem.whole.area + padding
