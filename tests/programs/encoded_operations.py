"""FP8 and sparse operands through the distributed operations. It is used like operations.py."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.schedules.program import Chunking
from tests.encoded import FORMS, encode, scales
from tests.exact import Numbers, assert_exact, forcing, lopsided, part
from tests.programs import operations
from tests.programs.operations import ALL_REDUCES, GATHERS, SCATTERS

EXACT = {"out_dtype": torch.float32}


def gathered_shards(numbers, form, sizes, depth, **options):
    """Each has scales of its own."""
    return [encode(numbers, form, size, depth, **options) for size in sizes]


def check_gather(group, numbers, form, sizes, depth, width, **options):
    shards = gathered_shards(numbers, form, sizes, depth)
    a, b = shards[group.rank], encode(numbers, form, width, depth, is_weight=True)
    result = dg.all_gather_gemm(a.values, b.values, group, **scales(a, b), **EXACT, **options)
    expected = torch.cat([shard.dense for shard in shards]) @ b.dense
    assert_exact(result, expected, f"{form}, {sizes} x {width} x {depth}: {group.last_plan}")


def check_gather_b(group, numbers, form, sizes, depth, rows, **options):
    shards = gathered_shards(numbers, form, sizes, depth, is_weight=True)
    a, b = encode(numbers, form, rows, depth), shards[group.rank]
    keywords = scales(a, b) | EXACT | options
    result = dg.all_gather_gemm(a.values, b.values, group, gather="b", **keywords)
    expected = a.dense @ torch.cat([shard.dense for shard in shards], 1)
    assert_exact(result, expected, f"{form}, {rows} x {sizes} x {depth}: {group.last_plan}")


def check_reduction(group, numbers, form, rows, width, depths, dim=None, **options):
    """With no `dim`, an all-reduce."""
    pairs = [
        (encode(numbers, form, rows, depth), encode(numbers, form, width, depth, is_weight=True))
        for depth in depths
    ]
    (a, b), total = pairs[group.rank], sum(a.dense @ b.dense for a, b in pairs)
    amax = torch.full((), 1e9, device=group.device)
    keywords = scales(a, b) | EXACT | {"reduce_dtype": torch.float32, "amax": amax} | options
    if dim is None:
        result = dg.gemm_all_reduce(a.values, b.values, group, **keywords)
    else:
        result = dg.gemm_reduce_scatter(a.values, b.values, group, dim, **keywords)
        total = part(total, group.split(total.shape[dim]), group.rank, dim)
    assert_exact(result, total, f"{form}, {rows} x {width} x {depths}: {group.last_plan}")
    assert amax.item() == (total.abs().max().item() if total.numel() else 0)


def encoded_gathers(group, numbers):
    whole_blocks = [128 * (rank % 3) for rank in range(group.size - 1)] + [70]
    for form, schedule in itertools.product(FORMS, GATHERS):
        for depth in (128, 300):
            for _ in range(2):  # the second call takes the short cut
                sizes = lopsided(150, group.size)
                check_gather(group, numbers, form, sizes, depth, 200, schedule=schedule)
                check_gather_b(group, numbers, form, whole_blocks, depth, 40, schedule=schedule)
    for form in FORMS:
        check_gather(group, numbers, form, [0] * group.size, 256, 64)
        check_gather(group, numbers, form, [3] * group.size, 0, 64)
        apart = Numbers(group.device)  # the ranks draw different amounts
        check_gather(group, apart, form, [3] * group.size, 256, 64 * (group.rank > 0))
        with forcing(group, Chunking(4)):
            check_gather(group, numbers, form, [40] * group.size, 2100, 130, schedule="rotate")


def encoded_reductions(group, numbers):
    depths = [(300, 128, 0, 64)[rank % 4] for rank in range(group.size)]
    for form in FORMS:
        for schedule, dim in itertools.product(SCATTERS, (0, -1)):
            check_reduction(group, numbers, form, 100, 330, depths, dim, schedule=schedule)
        for schedule in [*ALL_REDUCES, "two-shot"]:
            check_reduction(group, numbers, form, 100, 330, depths, schedule=schedule)


def encoded_lists(group, numbers):
    for form in FORMS:
        shards = gathered_shards(numbers, form, [24] * group.size, 272)
        a, whole = shards[group.rank], torch.cat([shard.dense for shard in shards])
        bs = [encode(numbers, form, n, 272, is_weight=True) for n in (136, 136, 0, 8, 200)]
        keywords = scales(a, *bs) | EXACT
        gathered, results = dg.all_gather_gemm(
            a.values, [b.values for b in bs], group, return_gathered=True, **keywords
        )
        for b, result in zip(bs, results, strict=True):
            assert_exact(result, whole @ b.dense, form)
        if form != "sparse":
            values, scale = gathered
            spread = scale.repeat_interleave(128, 1)[:, :272] if form == "block" else scale
            gathered = values.float() * spread
        assert_exact(gathered, whole, form)
        gate, up = bs[:2]
        keywords = scales(a, gate, up) | EXACT | {"activation": "swiglu"}
        result = dg.all_gather_gemm(a.values, [gate.values, up.values], group, **keywords)
        torch.testing.assert_close(result, F.silu(whole @ gate.dense) * (whole @ up.dense))


def encoded_mistakes(group, numbers):
    """Every rank gets the error, and the group goes on."""
    a, b = encode(numbers, "block", 8, 256), encode(numbers, "block", 100, 256, is_weight=True)
    keywords, first = scales(a, b), group.rank == 0
    with pytest.raises(ValueError, match="need a_scale and b_scale"):
        dg.all_gather_gemm(a.values, b.values, group, **({} if first else keywords))
    with pytest.raises(ValueError, match="cannot be gathered along K"):
        dg.all_gather_gemm(a.values, b.values, group, -1, **keywords)
    with pytest.raises(ValueError, match="multiple of 128 columns"):
        dg.all_gather_gemm(a.values, b.values, group, gather="b", **keywords)
    one = dict.fromkeys(keywords, torch.ones((), device=group.device))
    with pytest.raises(dg.MismatchError, match="scaling in blocks is False on rank 0"):
        dg.all_gather_gemm(a.values, b.values, group, **(one if first else keywords))
    weight = numbers(16, 16)
    either = dg.sparsify(weight, prune=True) if first else weight
    with pytest.raises(dg.MismatchError, match="b being sparse is True on rank 0"):
        dg.gemm_all_reduce(weight, either, group)


def encoded_tilings(group, numbers):
    """On GPU ranks: a third of the configurations, which differs with the number of ranks."""
    sizes, depths = lopsided(700, group.size), [400] * group.size
    for form, kind in [("row", "scaled"), ("block", "block-scaled"), ("sparse", "sparse")]:
        variant = Variant("bfloat16" if form == "sparse" else "float8_e4m3fn", "float32", form=kind)
        share = slice({2: 0, 3: 1}.get(group.size, 2), None, 3)
        for config in configs_for(variant._replace(role="gather"))[share]:
            for chunking in (Chunking(2, range(1, 2)), Chunking(4, pushed=True)):
                with forcing(group, chunking, config.tiling):
                    check_gather(group, numbers, form, sizes, 2096, 500, schedule="rotate")
        for config in configs_for(variant._replace(role="scatter"))[share]:
            with forcing(group, Chunking(2), config.tiling):
                check_reduction(group, numbers, form, 700, 600, depths, 0, schedule="direct")


SECTIONS = [encoded_gathers, encoded_reductions, encoded_lists, encoded_mistakes]

if __name__ == "__main__":
    operations.main(SECTIONS)
