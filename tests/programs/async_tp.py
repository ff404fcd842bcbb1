"""Compares `replace_async_tp` with torch's own fallbacks. It is used like operations.py.

The fallbacks run on CPU copies, because ranks that share a GPU have only gloo.
"""

import contextlib
import gc
import itertools
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed import _symmetric_memory as symmetric
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

import distgemm as dg
from tests.exact import Numbers
from tests.programs.operations import main

FUSED, FP8 = torch.ops.symm_mem, torch.float8_e4m3fn
K, N = 32, 48


@contextlib.contextmanager
def replaced(group):
    """Gives the handle, the process group's name, and numbers that differ from rank to rank."""
    name = group.mesh.get_group().group_name
    with dg.replace_async_tp(timeout=60) as handle:
        yield handle, name, Numbers(group.device, group.rank)
        (inner,) = handle.groups.values()
        assert inner.device == group.device
        inner.synchronize()


class Fp8OnCpus(TorchDispatchMode):
    """Makes up for FP8 in gloo, and for scales per row on the CPU, which torch 2.11 lacks."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops._c10d_functional.all_gather_into_tensor.default:
            x, *others = arguments
            return collectives.wait_tensor(function(x.view(torch.uint8), *others)).view(x.dtype)
        if function is torch.ops.aten._scaled_mm.default:
            # The scales are powers of two, so the operands hold them exactly.
            a, b, a_scale, b_scale, *others = arguments
            a, b = (a.float() * a_scale).to(a.dtype), (b.float() * b_scale).to(b.dtype)
            arguments = a, b, torch.ones(()), torch.ones(()), *others
        return function(*arguments, **keywords or {})


def by_torch(function, *arguments, **keywords):
    with Fp8OnCpus():
        return function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments), **keywords)


def assert_same(results, expected, note, *, rtol=0):
    def layout(x):
        return (
            x.dtype,
            x.shape,
            [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1],
        )

    (results, structure), (expected, wanted) = tree_flatten(results), tree_flatten(expected)
    assert structure == wanted, note
    for result, value in zip(results, expected, strict=True):
        assert (result is None) == (value is None), note
        if value is not None:
            assert layout(result) == layout(value), (layout(result), layout(value), note)
            assert torch.allclose(result.cpu().float(), value.float(), rtol, rtol / 1000), note


def check(operation, *arguments, **keywords):
    expected = by_torch(getattr(symmetric, f"_{operation}_fallback"), *arguments, **keywords)
    note = tree_map_only(torch.Tensor, lambda x: f"{x.shape} by {x.stride()}", arguments), keywords
    # distgemm multiplies by the reciprocal of the number of ranks, where torch divides.
    rtol = 2**-7 * any(argument == "avg" for argument in arguments if isinstance(argument, str))
    assert_same(getattr(FUSED, operation)(*arguments, **keywords), expected, note, rtol=rtol)


def in_every_order(x):
    """The same values with their dimensions in each order in memory, and with gaps."""
    for order in itertools.permutations(range(x.dim())):
        yield symmetric.make_contiguous_for_perm(x, list(order))
    yield torch.cat([x, x], -1)[..., : x.shape[-1]]


def row_shapes(ranks):
    return [(4 * ranks,), (ranks, 2 * ranks), (2 * ranks, ranks, 3 * ranks)]


def gathers(group, _):
    with replaced(group) as (_, name, numbers):
        for rows in [(5,), (2, 3), (1, 4), (3, 1, 2)]:
            for dim in [*range(len(rows) + 1), -1]:
                depth = K * group.size if dim in (len(rows), -1) else K
                bs = [numbers(N, depth).T, numbers(16, depth).T]
                for a in in_every_order(numbers(*rows, K)):
                    check("fused_all_gather_matmul", a, bs, dim, name)
                check("fused_all_gather_matmul", a, [numbers(depth, N)], dim, name, return_A=False)


def scatters(group, _):
    with replaced(group) as (_, name, numbers):
        for rows in row_shapes(group.size):
            for dim, reduction in itertools.product(range(len(rows) + 1), ("sum", "avg")):
                for a in in_every_order(numbers(*rows, K)):
                    check("fused_matmul_reduce_scatter", a, numbers(N, K).T, reduction, dim, name)
                check("fused_matmul_reduce_scatter", a, numbers(K, N), reduction, dim, name)


def scale(numbers, *shape):
    return 2 ** numbers(*shape, dtype=torch.float32)


def scaled_gathers(group, shared):
    with replaced(group) as (_, name, numbers):
        bs = [numbers(N, K).to(FP8).T for _ in range(2)]

        def gather(a, a_scale, dim, biases=(None,) * 2, dtypes=(torch.bfloat16,) * 2, post=None):
            b_scales = [scale(numbers, *[1, N] * (a_scale.dim() > 0)) for _ in bs]
            options = list(biases), [post, None], list(dtypes), [False, True]
            check("fused_all_gather_scaled_matmul", a, bs, a_scale, b_scales, dim, name, *options)

        for rows in [(5,), (2, 3), (3, 1, 2)]:
            for dim in range(len(rows)):
                whole = [n * group.size if i == dim else n for i, n in enumerate(rows)]
                for a_scale in scale(shared), scale(numbers, *rows, 1), scale(shared, *whole, 1):
                    for a in in_every_order(numbers(*rows, K)):
                        gather(a.to(FP8), a_scale, dim)
        a, a_scale = numbers(2, 3, K).to(FP8), scale(numbers, 2, 3, 1)
        gather(a, a_scale, 1, biases=[numbers(N), None], post=scale(shared))
        for dtypes in (torch.float16,) * 2, (torch.float32, torch.bfloat16), (None, None):
            gather(a, a_scale, 1, dtypes=dtypes)


def scaled_scatters(group, _):
    with replaced(group) as (_, name, numbers):
        b = numbers(N, K).to(FP8).T

        def scatter(a, per_row, how, dim, rows, bias=None, dtype=torch.bfloat16):
            shapes = [(*a.shape[:-1], 1), (1, N)] if per_row else [(), ()]
            scales = [scale(numbers, *shape) for shape in shapes]
            options = how, dim, dim * (a.dim() > 2), name, [*rows, N], bias, None, dtype
            check("fused_scaled_matmul_reduce_scatter", a.to(FP8), b, *scales, *options)

        for rows in row_shapes(group.size):
            for dim, per_row in itertools.product(range(len(rows) + 1), (False, True)):
                x = numbers(*rows, K)
                for a in [*in_every_order(x), x.view(-1, K)]:
                    scatter(a, per_row, "sum", dim, rows)
                for how in "sum", "avg":
                    scatter(x, per_row, how, dim, rows, numbers(N))
        for dtype in torch.float16, torch.float32:
            scatter(x, True, "sum", 1, rows, dtype=dtype)


def check_compiled(group, function, arguments, operations):
    from torch._inductor import config
    from torch._inductor.utils import run_and_get_code

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        symmetric.enable_symm_mem_for_group(group.mesh.get_group().group_name)
    with (
        # The pass uses no NCCL, but leaves the graph alone in a build without it.
        mock.patch.object(dist, "is_nccl_available", return_value=True),
        config.patch(_micro_pipeline_tp=True, force_disable_caches=True, compile_threads=1),
    ):
        results, codes = run_and_get_code(torch.compile(function, fullgraph=True), *arguments)
    code = "".join(codes)
    assert all(f"symm_mem.{operation}.default(" in code for operation in operations), code
    assert "_c10d_functional" not in code.partition("def call(")[2].partition("def get_args")[0], (
        code
    )
    assert_same(results, by_torch(function, *arguments), "compiled")


def all_gather(x, dim, ranks, name):
    """What DTensor emits. torch 2.11 cannot compile its own `all_gather_tensor`."""
    whole = collectives.wait_tensor(
        torch.ops._c10d_functional.all_gather_into_tensor(x, ranks, name)
    )
    return torch.cat(whole.chunk(ranks), dim) if dim else whole


def through_inductor(group, _):
    with replaced(group) as (_, name, numbers):

        def layers(x, up, down):
            results = []
            for dim in (0, 1):
                whole = all_gather(x, dim, group.size, name)
                partial = (whole @ up.T).relu() @ down.T
                results += [collectives.reduce_scatter_tensor(partial, "sum", dim, name), whole + 1]
            return results

        arguments = numbers(2, 8, K), numbers(N, K), numbers(K, N)
        operations = "fused_all_gather_matmul", "fused_matmul_reduce_scatter"
        check_compiled(group, layers, arguments, operations)


def scaled_through_inductor(group, shared):
    with replaced(group) as (_, name, numbers):

        def layers(x, y, weight, factor, row_scale, column_scale):
            whole = all_gather(x, 0, group.size, name)
            gathered = torch._scaled_mm(whole, weight.T, factor, factor, out_dtype=torch.bfloat16)
            rows = y.reshape(-1, K), weight.T, row_scale, column_scale
            partial = torch._scaled_mm(*rows, out_dtype=torch.bfloat16).reshape(*y.shape[:-1], N)
            return gathered, collectives.reduce_scatter_tensor(partial, "sum", 1, name)

        values = [numbers(*shape, K).to(FP8) for shape in [(16,), (2, 8 * group.size), (N,)]]
        scales = scale(shared), scale(numbers, 16 * group.size, 1), scale(numbers, 1, N)
        operations = "fused_all_gather_scaled_matmul", "fused_scaled_matmul_reduce_scatter"
        check_compiled(group, layers, [*values, *scales], operations)


def mistakes(group, _):
    with replaced(group) as (_, name, numbers):
        a, b, one = numbers(4 * group.size, K), numbers(N, K).T, scale(numbers)
        a8, b8, bf16 = a.to(FP8), b.to(FP8), torch.bfloat16

        def gather(dim=0):
            FUSED.fused_all_gather_matmul(a, [b], dim, name)

        def scatter(how="sum", dim=0):
            FUSED.fused_matmul_reduce_scatter(a, b, how, dim, name)

        def scaled_gather(a_scale=one, dim=0, dtypes=(bf16,)):
            options = [None], [one], list(dtypes), [False]
            FUSED.fused_all_gather_scaled_matmul(a8, [b8], a_scale, [one], dim, name, *options)

        def scaled_scatter(a_scale=one, shape=None):
            options = "sum", 0, 0, name, shape, None, None, bf16
            FUSED.fused_scaled_matmul_reduce_scatter(a8, b8, a_scale, one, *options)

        for call, mistake, text in [
            (gather, {"dim": 2}, "gather_dim is 2"),
            (scatter, {"how": "max"}, "reduce_op must be"),
            (scatter, {"dim": 2}, "dim must index"),
            (scaled_gather, {"dim": 1}, "cannot be the last dimension"),
            (scaled_gather, {"a_scale": scale(numbers, 5, 1)}, "Invalid scale shape"),
            (scaled_gather, {"dtypes": [bf16] * 2}, "equally long"),
            (scaled_gather, {"dtypes": [None]}, "cannot have a result_scale"),
            (scaled_scatter, {"shape": [3, 7, N]}, "output_shape is"),
            (scaled_scatter, {"a_scale": scale(numbers, 5, 1)}, "A_scale has shape"),
        ]:
            with pytest.raises(ValueError, match=text):
                call(**mistake if group.rank == 1 else {})
        check("fused_matmul_reduce_scatter", a, b, "sum", 0, name)


def modes_of_the_caller(group, _):
    with replaced(group) as (_, name, numbers):
        a, b = numbers(2 * group.size, K, dtype=torch.float32), numbers(K, N, dtype=torch.float32)
        expected = by_torch(symmetric._fused_matmul_reduce_scatter_fallback, a, b, "sum", 0, name)
        for mode in torch.inference_mode(), torch.autocast(group.device.type), torch.enable_grad():
            with mode:
                result = FUSED.fused_matmul_reduce_scatter(a, b.requires_grad_(), "sum", 0, name)
            assert_same(result, expected, mode)


def undoing(group, numbers):
    def kernels():
        return torch._C._dispatch_dump("symm_mem::fused_matmul_reduce_scatter")

    before, name = kernels(), group.mesh.get_group().group_name
    arguments = numbers(2 * group.size, K), numbers(N, K).T, "sum", 0, name
    with warnings.catch_warnings(action="error"):
        handle = dg.replace_async_tp(timeout=60)
    remove, groups = weakref.WeakMethod(handle.remove), handle.groups
    del handle
    gc.collect()
    check("fused_matmul_reduce_scatter", *arguments)
    (inner,) = groups.values()
    assert kernels() != before
    remove()()
    assert kernels() == before
    with pytest.raises(dg.DistGemmError, match="closed"):
        inner.synchronize()


SECTIONS = [
    gathers,
    scatters,
    scaled_gathers,
    scaled_scatters,
    through_inductor,
    scaled_through_inductor,
    mistakes,
    modes_of_the_caller,
    undoing,
]

if __name__ == "__main__":
    main(SECTIONS)
