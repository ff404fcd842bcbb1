"""The tilings that each variant of the kernel is built with. Each is one compilation."""

import functools

from .config import KernelConfig, Tiling, Variant

LARGEST_SENT_TILING = Tiling(128, 256, 2)

TILINGS = (
    LARGEST_SENT_TILING,
    Tiling(128, 256, 1, 2),
    Tiling(128, 256),
    Tiling(256, 192, 1, 2),
    Tiling(256, 160, 1, 2),
    Tiling(128, 224, 2),
    Tiling(128, 160, 1, 2),
    Tiling(128, 160, 2),
    Tiling(128, 192, 2, pingpong=True),
    Tiling(128, 128, 2, pingpong=True),
    Tiling(128, 128),
    Tiling(128, 112, 2),
    Tiling(128, 112, 1, 2),
    Tiling(128, 96, 1, 2),
    Tiling(128, 80, 2),
    Tiling(128, 64),
    Tiling(192, 112, 1, 2),
    Tiling(192, 96, 1, 2),
    Tiling(192, 64, 1, 2),
    Tiling(192, 64, splits=2),
    Tiling(128, 112, splits=2),
    Tiling(128, 96, splits=2),
    Tiling(128, 80, splits=2),
    Tiling(128, 64, splits=2),
    Tiling(128, 48, splits=2),
    Tiling(128, 64, splits=4),
    Tiling(64, 128),
    Tiling(64, 64),
    Tiling(64, 112, splits=2),
    Tiling(64, 64, splits=2),
    Tiling(64, 48, splits=2),
    Tiling(64, 64, splits=4),
    Tiling(64, 48, splits=4),
)

_WITHOUT_PINGPONG = Tiling(128, 192, 2), Tiling(128, 128, 2)  # for variants that cannot take turns

# FP8 pauses at every step, which needs both warpgroups at work and registers for partial sums.
_FP8_TILINGS = (
    *(tiling for tiling in TILINGS if not tiling.pingpong and tiling.tile_m < 192),
    *_WITHOUT_PINGPONG,
)
# With scales to wait for as well, two tiles measured faster in these forms.
_BLOCK_SCALED_TILINGS = (
    *(tiling for tiling in _FP8_TILINGS if tiling not in _WITHOUT_PINGPONG),
    Tiling(128, 192),
    Tiling(128, 128, 1, 2),
)
_SPARSE_TILINGS = (
    Tiling(192, 256, 2),
    Tiling(192, 256, 1, 2),
    Tiling(256, 128, 1, 2),
    Tiling(256, 128, 2),
    Tiling(128, 256, 2),
    Tiling(128, 256),
    Tiling(128, 128),
    Tiling(128, 64),
    Tiling(64, 128),
    Tiling(64, 64),
)
# With no more rows or columns than this there are few waves, so the tiles must fit the shape
# closely. These tilings gained most, out of 300 that were timed on 390 such shapes.
NARROW = 1536
CLOSE_FITS = (
    Tiling(64, 80, splits=2),
    Tiling(64, 96, splits=2),
    Tiling(64, 120, 4),
    Tiling(64, 128, 2),
    Tiling(128, 72),
    Tiling(128, 96, 2),
    Tiling(128, 128, splits=2),
    Tiling(128, 192),
    Tiling(128, 192, splits=4),  # for a `b` along N, which TMA loads slowly in narrower tiles
    Tiling(128, 240),
    Tiling(192, 96),
    Tiling(192, 112, 2),
    Tiling(192, 144),
    Tiling(256, 144),
    Tiling(64, 72, 1, 2, swapped=True),
    Tiling(64, 80, 2, 2, swapped=True),
    Tiling(64, 88, 1, 2, swapped=True),
    Tiling(64, 104, 4, swapped=True),
    Tiling(64, 120, 4, swapped=True),
    Tiling(128, 72, 1, 2, swapped=True),
    Tiling(128, 80, 1, 2, pingpong=True, swapped=True),
    Tiling(128, 88, 1, 2, swapped=True),
    Tiling(128, 88, 2, 2, swapped=True),
    Tiling(128, 96, 1, 2, swapped=True),
    Tiling(128, 104, swapped=True),
    Tiling(128, 104, 1, 2, swapped=True),
    Tiling(128, 104, 4, swapped=True),
    Tiling(128, 120, 1, 2, swapped=True),
    Tiling(128, 136, 1, 2, swapped=True),
    Tiling(128, 136, 2, swapped=True),
    Tiling(128, 144, 2, pingpong=True, swapped=True),
    Tiling(128, 152, 2, swapped=True),
    Tiling(128, 160, 2, pingpong=True, swapped=True),
    Tiling(128, 176, 2, pingpong=True, swapped=True),
    Tiling(128, 184, 2, swapped=True),
    Tiling(128, 200, 2, swapped=True),
    Tiling(128, 208, 2, swapped=True),
    Tiling(192, 88, 1, 2, swapped=True),
    Tiling(192, 120, 1, 2, swapped=True),
    Tiling(192, 136, 1, 2, swapped=True),
    Tiling(256, 96, 2, swapped=True),
)
# Sums of leaves leave no registers for the largest tiles, or for taking turns.
_INVARIANT_TILINGS = Tiling(128, 192, 2), Tiling(128, 128, 1, 2)
_TILINGS_BY_FORM = {
    "dense": TILINGS,
    "scaled": _FP8_TILINGS,
    "block-scaled": _BLOCK_SCALED_TILINGS,
    "sparse": _SPARSE_TILINGS,
}

# One object for each, because it remembers what follows from it.
config_for = functools.cache(KernelConfig)


@functools.cache
def configs_for(variant: Variant) -> tuple[KernelConfig, ...]:
    tilings = _TILINGS_BY_FORM[variant.form]
    if variant.leaves > 1:
        tilings += _INVARIANT_TILINGS
    elif (variant.form, variant.role) == ("dense", "scatter"):
        tilings += _WITHOUT_PINGPONG
    elif (variant.form, variant.role, variant.grouping) == ("dense", "local", None):
        tilings += CLOSE_FITS
    configs = (config_for(tiling, variant) for tiling in tilings)
    return tuple(config for config in configs if config.is_feasible)
