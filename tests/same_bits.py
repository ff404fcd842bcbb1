"""What tests/programs/invariance.py compares with, and how it keeps its kernels few."""

import contextlib
import functools
import itertools
import random
import time
from unittest import mock

import torch

import distgemm as dg
from distgemm.gemms.families import FAMILIES
from distgemm.gemms.hopper import choice, tuning
from distgemm.gemms.hopper.config import Tiling, Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.runtime import planner, runtime
from distgemm.spec.leaves import LEAVES, depths_of_ranks

OPERATIONS = "gemm", "all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce"
FEW_TILINGS = Tiling(128, 64), Tiling(64, 64, splits=2)
ALL = slice(None)


def normal(group, *shape, seed=0, dtype=torch.bfloat16):
    generator = torch.Generator(group.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=group.device).to(dtype)


class Tally:
    """Collects all differences, so that the ranks stay in step and one run shows them all."""

    def __init__(self, group):
        self.group, self.differences = group, []

    def compare(self, result, expected, note):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), note
        integers = getattr(torch, f"int{8 * result.itemsize}")
        wrong = (result.detach().view(integers) != expected.detach().view(integers)).nonzero()
        if len(wrong):
            gap = (result.double() - expected.double()).abs().max()
            self.differences.append(
                f"{note}: {len(wrong)} of {result.numel()} differ, by up to {gap:.3g}, from "
                f"{wrong[0].tolist()} to {wrong[-1].tolist()}; last plan: {self.group.last_plan}"
            )


class Product:
    """A matrix of rows, a weight, and their unsharded product, alike on every rank."""

    def __init__(self, group, rows, width, depth, dtype=torch.bfloat16, **options):
        self.group, self.options, self.dice = group, {"invariant": True} | options, random.Random(0)
        self.a = normal(group, rows, depth, seed=10, dtype=dtype)
        self.b = (normal(group, width, depth, seed=11, dtype=dtype) * depth**-0.5).T
        self.expected = dg.gemm(self.a, self.b, **self.options)

    def pick(self, count):
        """Any of the rows, in any order."""
        return torch.tensor(self.dice.sample(range(len(self.a)), count))

    def variant(self, role):
        return _variant(role, self.group.size if role == "scatter" else 1)

    def _own(self, sizes):
        return slice(sum(sizes[: self.group.rank]), sum(sizes[: self.group.rank + 1]))

    def _own_depth(self):
        return self._own(depths_of_ranks(len(self.b), self.group.size))

    def along_k(self, a):
        return a[:, self._own_depth()], self.b[self._own_depth()]

    def held(self, name, count):
        """The part of the rows that this rank gives that operation."""
        if name == "all_gather_gemm":
            return self._own(self.group.split(count))
        return ALL if name == "gemm" else (ALL, self._own_depth())

    def results(self, a, names=OPERATIONS, rows=None, sizes=None, **extra):
        """For each operation, this rank's result and its place in the unsharded one."""
        group = self.group
        own, columns = (
            self._own(sizes or group.split(len(a))),
            self._own(group.split(len(self.b.T))),
        )
        calls = {
            "gemm": ((a, self.b), (ALL, ALL)),
            "all_gather_gemm": ((a[own], self.b[:, columns], group), (ALL, columns)),
            "gemm_reduce_scatter": ((*self.along_k(a), group), (own, ALL)),
            "gemm_all_reduce": ((*self.along_k(a), group), (ALL, ALL)),
        }
        results = {}
        for name in names:
            (operands, where), options = calls[name], self.options | extra
            if "c" in options:
                options |= {"c": options["c"][rows][where]}
            if "bias" in options:
                options |= {"bias": options["bias"][where[1]]}
            if name == "gemm_reduce_scatter":
                options |= {"sizes": sizes}
            results[name] = getattr(dg, name)(*operands, **options), where
        return results

    def compare(self, tally, rows, names=OPERATIONS, **extra):
        terms = [name for name, value in self.options.items() if value is not None]
        for name in names:
            result, where = self.results(self.a[rows], [name], rows, **extra)[name]
            note = f"{name} of {len(rows)} rows, K {len(self.b)}, {self.a.dtype}, {terms}, {extra}"
            tally.compare(result, self.expected[rows][where], note)


def _variant(role, sharers=1):
    output = "bfloat16" if sharers in (1, LEAVES) else "float32"
    return Variant(output=output, role=role, leaves=LEAVES // sharers, rounds_leaves=True)


@contextlib.contextmanager
def few_tilings(group):
    """Each variant of the kernel gets only two tilings, which add K in different ways."""
    every = choice.ranked

    def ranked(*arguments, **options):
        return [config for config in every(*arguments, **options) if config.tiling in FEW_TILINGS]

    def forget():
        planner._search.cache_clear()
        group.runtime.forget()
        runtime.forget_calls()

    forget()
    with mock.patch.object(choice, "ranked", ranked), mock.patch.object(tuning, "ranked", ranked):
        yield
    forget()


@functools.cache
def _compile_ahead(group):
    """The ranks share the work. A call would compile on each of them, one kernel at a time."""
    from distgemm.cuda import round_kernels
    from distgemm.gemms.hopper.precompile import compile_in_parallel

    ranks, whole, partial = group.size, [_variant("local")], []
    if ranks > 1:
        whole.append(_variant("gather"))
        partial = [_variant(role, ranks) for role in ("local", "scatter")]
    recipes = [config.recipe() for variant in whole + partial for config in configs_for(variant)]
    wide = {"output": "float32", "rounds_leaves": False}
    changes = [{"b_k_major": False}, wide, {"leaves": 0, "rounds_leaves": False}]
    others = [each._replace(**change) for each in whole + partial for change in changes]
    others += [each._replace(dtype="float16", **wide) for each in partial]
    others += [each._replace(output="bfloat16", **changes[-1]) for each in partial]
    others += [
        each._replace(**change)
        for each in whole
        for change in (
            {"dtype": "float16", "output": "float16", "rounds_leaves": False},
            {"has_bias": True, "c_type": "bfloat16"},
            {"activation": "swiglu"},
            {"activation": "swiglu", "keeps_preactivations": True},
        )
    ]
    others += [whole[0]._replace(has_bias=True), whole[0]._replace(grouping="rows")]
    configs = itertools.chain.from_iterable(map(configs_for, others))
    recipes += [config.recipe() for config in configs if config.tiling in FEW_TILINGS]
    for sent in ("bfloat16", "float16", "float32") if ranks > 1 else ():
        recipes += [round_kernels.recipe(sent), round_kernels.Exchange(sent, "gather").recipe()]
        for mode in ("one-shot", "two-shot", "scatter") if sent != "float16" else ():
            build = round_kernels.Exchange.of(sent, mode, ranks, norms=False, plain=False)
            recipes.append(build.recipe())
    list(compile_in_parallel([*dict.fromkeys(recipes)][group.rank :: ranks]))


def case(function):
    """Gives the function a tally, and fails if that has a difference in the end."""

    @functools.wraps(function)
    def run(group, numbers):
        start, backend, tally = time.monotonic(), group.runtime.backend, Tally(group)
        if backend == "hopper" and LEAVES % group.size == 0:
            _compile_ahead(group)
        # The promise holds within one backend, so local calls get the group's.
        alike = mock.patch.object(runtime, "local_family", return_value=FAMILIES[backend])
        with alike if backend == "portable" else contextlib.nullcontext():
            function(group, tally)
        print(f"{time.monotonic() - start:.1f} s")
        assert not tally.differences, "\n".join(tally.differences[:40])

    return run
