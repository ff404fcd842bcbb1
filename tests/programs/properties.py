"""Seeded random calls on groups of every size up to the job's, each checked exactly.

It is used like operations.py. All ranks of a group throw the same dice; TEST_SEED changes them.
"""

import itertools
import os
import random
import time

import pytest
import torch
from mpi4py import MPI

import distgemm as dg
from distgemm.schedules import SCHEDULES
from tests.exact import Numbers, assert_exact, part, product
from tests.programs import operations

SEED = int(os.environ.get("TEST_SEED", 0))
CALLS = {"cpu": 120, "cuda": 12}  # for each group size; on a GPU most compile a kernel
EXTENTS = (0, 1, 2, 3, 7, 8, 16, 31, 64, 65, 127)


def laid_out(tensor, dice):
    """The same values, with other strides or a start that is not aligned."""
    order = dice.sample(range(tensor.dim()), tensor.dim())
    step, offset = dice.choice([(1, 0), (1, 0), (1, 1), (2, 0), (3, 5)])
    *outer, inner = (tensor.shape[dim] for dim in order)
    room = tensor.new_full((*outer, inner * step + offset), torch.nan)
    view = room[..., offset::step].permute([order.index(dim) for dim in range(tensor.dim())])
    return view.copy_(tensor)


def random_sizes(total, ranks, dice):
    cuts = sorted(dice.randint(0, total) for _ in range(ranks - 1))
    return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]


def random_call(group, numbers, dice):
    """Returns an operation, its arguments on this rank, and the exact product."""
    dtype = dice.choice([torch.bfloat16, torch.float16, torch.float32])
    leading = [dice.choice(EXTENTS[: 11 if i == 0 else 4]) for i in range(dice.randint(1, 3))]
    dice.shuffle(leading)
    n, k = dice.choice(EXTENTS), dice.choice(EXTENTS)
    a, b = numbers(*leading, k, dtype=dtype), numbers(k, n, dtype=dtype)
    collective, dim = dice.choice(list(SCHEDULES)), dice.randrange(-a.dim(), a.dim())
    arguments = {"schedule": dice.choice(["auto", *SCHEDULES[collective]])}

    def cut(tensor, dim, sizes=None):
        sizes = sizes or random_sizes(tensor.shape[dim], group.size, dice)
        return part(tensor, sizes, group.rank, dim)

    if collective == "gather" and dice.random() < 0.25:
        a = cut(a, 0)
        return (
            dg.all_gather_gemm,
            arguments | {"a": a, "b": cut(b, 1), "gather": "b"},
            product(a, b),
        )
    if collective == "gather":
        b = cut(b, 1)
        return dg.all_gather_gemm, arguments | {"a": cut(a, dim), "b": b, "dim": dim}, product(a, b)
    depths, total = random_sizes(k, group.size, dice), product(a, b)
    arguments |= {"a": cut(a, -1, depths), "b": cut(b, 0, depths)}
    arguments["reduce_dtype"] = dice.choice([None, torch.float32])
    if collective == "all-reduce":
        return dg.gemm_all_reduce, arguments, total
    sizes = random_sizes(total.shape[dim], group.size, dice)
    return dg.gemm_reduce_scatter, arguments | {"dim": dim, "sizes": sizes}, cut(total, dim, sizes)


def check_call(group, numbers, dice, own_dice):
    operation, arguments, expected = random_call(group, numbers, dice)
    # Each rank has its own layouts and terms, except for terms of a sum that the ranks share.
    is_all_reduce = operation is dg.gemm_all_reduce
    scatters_rows = "sizes" in arguments and (arguments["dim"] + 1) % expected.dim() != 0
    shared = {"bias": is_all_reduce or scatters_rows, "c": is_all_reduce}
    own, dtype = Numbers(group.device, own_dice.getrandbits(32)), arguments["a"].dtype
    arguments["alpha"] = alpha = dice.choice([1, 1, -1, 2])
    expected = alpha * expected
    for name, shape in [("bias", expected.shape[-1:]), ("c", expected.shape)]:
        if (dice if shared[name] else own_dice).random() < 0.3:
            arguments[name] = own(*shape, dtype=dtype)
            expected = expected + arguments[name]
    if dice.random() < 0.3:
        arguments["activation"], expected = "relu", expected.relu()
    if own_dice.random() < 0.3:
        arguments["out"] = own(*expected.shape, dtype=dtype)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            arguments[name] = laid_out(value, own_dice)
    described = {
        name: (value.shape, value.stride(), dtype) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
    note = f"seed {SEED}, rank {group.rank} of {group.size}: {operation.__name__} {described}"

    if dice.random() < 0.1:
        mistake = {"schedule": "?"} if dice.randrange(group.size) == group.rank else {}
        with pytest.raises(ValueError, match="schedule must be"):
            operation(**arguments | mistake, group=group)
    for _ in range(dice.choice([1, 1, 3])):
        time.sleep(own_dice.uniform(0, 2e-3) if own_dice.random() < 0.1 else 0)
        assert_exact(operation(**arguments, group=group), expected, note)


def random_calls(group, numbers):
    for size in range(1, group.size + 1):
        # The other ranks form a second group beside it, on other dice.
        color = int(group.rank >= size)
        with dg.init(comm=MPI.COMM_WORLD.Split(color), timeout=60) as inner:
            seed = f"{SEED} {size} {color}"
            dice, own_dice = random.Random(seed), random.Random(f"{seed} {inner.rank}")
            for _ in range(CALLS[group.device.type] // (1 + 3 * color)):
                check_call(inner, Numbers(group.device, dice.getrandbits(32)), dice, own_dice)
        group.runtime.agreement.confirm(None)


if __name__ == "__main__":
    operations.main([random_calls])
