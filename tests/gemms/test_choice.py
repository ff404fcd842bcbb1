"""The analytic choice of a tiling."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from distgemm.gemms.hopper import choice, tilings
from distgemm.gemms.hopper.choice import Shape
from distgemm.gemms.hopper.config import Variant
from distgemm.spec.activations import ACTIVATIONS

VARIANTS = [
    Variant("bfloat16", output, role, a_k_major, b_k_major, activation, c_type=c_type)
    for output, role, a_k_major, b_k_major, activation, c_type in itertools.product(
        ("bfloat16", "float32"),
        ("local", "gather", "scatter"),
        (True, False),
        (True, False),
        ACTIVATIONS,
        (None, "float32"),
    )
    if not (role == "scatter" and (activation or c_type))
]
EXTENTS = st.integers(1, 300) | st.integers(1, 1 << 20)
SHAPES = st.builds(
    Shape, EXTENTS, st.lists(EXTENTS, min_size=1, max_size=3).map(tuple), EXTENTS, st.integers(1, 9)
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(VARIANTS), SHAPES, st.integers(1, 144))
def test_any_shape_and_limit_has_a_tiling_that_fits(variant, shape, sms):
    configs = choice.ranked(variant, shape, sms)
    seconds = [choice.estimate(config, shape, sms) for config in configs]
    assert configs
    assert all(config.tiling.cluster_size <= sms for config in configs)
    assert seconds == sorted(seconds)
    assert all(0 < each < math.inf for each in seconds)


def test_every_variant_runs_on_one_sm():
    assert [v for v in VARIANTS if not choice.ranked(v, Shape(1, (1,), 1), 1)] == []


def test_what_the_kernel_keeps_in_shared_memory_fits():
    """Adds up `Shared` of kernels/pipeline.cuh, since the host clamps its own sum to the limit."""
    for config in itertools.chain.from_iterable(map(tilings.configs_for, VARIANTS)):
        macros, (tile_m, tile_n, *_) = dict(config.recipe().macros), config.tiling
        warps, splits = 4 * macros["CONSUMERS"], macros["SPLITS"]
        stages = macros["STAGES"] * 2 * 64 * (tile_m + tile_n)
        boxes = warps * macros["SLOTS"] * 16 * macros["BOX_ROW_BYTES"]
        partials = math.ceil(warps / splits) * (splits - 1) * 4 * tile_m * tile_n // warps
        assert macros["SLOTS"] >= 1, config
        assert stages + boxes + partials < min(macros["SHARED_BYTES"], 227 * 1024), config


def test_tiles_follow_the_shape():
    def best(*size):
        return choice.ranked(Variant(), Shape(*size), 132)[0].tiling

    large, decoding = best(8192, (8192,), 8192), best(16, (1280,), 8192)
    assert large.tile_m * large.tile_n >= 128 * 192
    assert large.splits == 1
    assert decoding.splits > 1  # its few tiles would leave most SMs idle


def test_a_tall_and_narrow_result_gets_a_close_fit():
    config = choice.ranked(Variant(), Shape(6144, (576,), 4096), 132)[0]
    grid = config.grid(1)
    assert (6144 % grid.height, 576 % grid.width) == (0, 0)
    assert 132 * grid.tile_m * grid.tile_n >= 6144 * 576  # one wave
