"""`dg.sparsify`, and its result as the `b` of `dg.gemm`.

Most cases share one shape, because a GPU compiles a kernel for each variant.
"""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.spec import sparse
from tests.exact import Numbers, assert_exact, product
from tests.ops.test_gemm import assert_rounded, transposed
from tests.ops.test_gemm import numbers as numbers

M, N, K = 150, 200, 304


def two_of_four(numbers, width=N, depth=K, dtype=torch.bfloat16):
    """A weight with every pattern, including those of fewer than two non-zeros."""
    shape = (width, -(-depth // 4), 4)
    order = torch.rand(shape, generator=numbers.generator, device=numbers.device).argsort(-1)
    return numbers(width, depth, dtype=dtype) * (order < 2).flatten(1)[:, :depth]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64, 64), (N, K), (65, 130), (1, 1), (3, 7), (0, 8), (8, 0)])
def test_round_trip(numbers, shape, dtype):
    weight = two_of_four(numbers, *shape, dtype)
    weight *= torch.rand(shape, generator=numbers.generator, device=numbers.device)
    for layout in (weight, transposed(weight), torch.nn.Parameter(weight)):
        b = dg.sparsify(layout)
        assert (b.shape, b.dtype, b.device) == (shape[::-1], dtype, weight.device)
        assert_exact(b.to_dense(), weight.T)
    assert_exact(b.to("cpu").to_dense(), weight.T.cpu())


def test_pruning_keeps_the_two_largest_of_each_four(numbers):
    def row(*values):
        return torch.tensor([values], dtype=torch.bfloat16, device=numbers.device)

    nan, inf = torch.nan, torch.inf
    weight = row(1, -4, 2, 3, 5, 5, -5, 5, 9, nan, 1, -inf, 1, 2, 3)
    pruned = row(0, -4, 0, 3, 5, 5, 0, 0, 0, nan, 0, -inf, 0, 2, 3)
    result = dg.sparsify(weight, prune=True).to_dense().T
    torch.testing.assert_close(result, pruned, rtol=0, atol=0, equal_nan=True)


def test_refusal_names_the_first_bad_position(numbers):
    weight = two_of_four(numbers, N, 303)
    with mock.patch.object(sparse, "_ELEMENTS_AT_ONCE", 1):  # it then works in parts of 64 rows
        assert_exact(dg.sparsify(weight).to_dense(), weight.T)
        for row, start, stop in [(199, 300, 303), (70, 44, 48), (70, 8, 12), (0, 296, 300)]:
            weight[row, start:stop] = 1
            text = rf"weight\[{row}, {start}:{stop}\] has {stop - start} non-zeros; prune=True"
            with pytest.raises(ValueError, match=text):
                dg.sparsify(weight)


@pytest.mark.parametrize(
    ("left", "width", "dtype"),
    [
        ((M, K), N, torch.bfloat16),
        ((M, K), N, torch.float16),
        ((3, 50, K), N, torch.bfloat16),
        ((M, 128), N, torch.bfloat16),
        ((M, 1101), 201, torch.bfloat16),
        ((K,), N, torch.bfloat16),
        ((0, K), N, torch.bfloat16),
        ((M, 0), N, torch.bfloat16),
        ((M, K), 0, torch.bfloat16),
    ],
)
def test_shapes_match_matmul(numbers, left, width, dtype):
    for _ in range(3):  # later calls take the short cut, and must use their own blocks
        a, weight = numbers(*left, dtype=dtype), two_of_four(numbers, width, left[-1], dtype)
        result = dg.gemm(a, dg.sparsify(weight))
        assert result.dtype == dtype
        assert_exact(result, product(a, weight.T))


def test_an_a_that_must_be_copied(numbers):
    for _ in range(2):
        weight = two_of_four(numbers)
        for a in (numbers(K, M).T, numbers(M, K + 1)[:, 1:], numbers(M, 2 * K)[:, ::2]):
            assert_exact(dg.gemm(a, dg.sparsify(weight)), product(a, weight.T))


def test_epilogue_and_amax(numbers):
    for _ in range(2):
        a, weight, bias = numbers(M, K), two_of_four(numbers), numbers(N)
        c, amax = numbers(M, N, dtype=torch.float32), torch.full((1,), 1e9, device=a.device)
        expected = F.relu(0.25 * product(a, weight.T) - 0.5 * c + bias)
        keywords = {"alpha": 0.25, "beta": -0.5, "bias": bias, "activation": "relu"}
        dg.gemm(a, dg.sparsify(weight), c=c, out=c, amax=amax, **keywords)
        assert_exact(c, expected)
        assert amax == expected.max()


def test_lists_and_swiglu(numbers):
    for _ in range(2):
        a, weights = numbers(M, K), [two_of_four(numbers, n) for n in (N, N, 0, 8, 136)]
        bs, expected = list(map(dg.sparsify, weights)), [product(a, w.T) for w in weights]
        for pair in zip(dg.gemm(a, bs), expected, strict=True):
            assert_exact(*pair)
        results = dg.gemm(a, bs[:2], activation="swiglu", return_preactivations=True)
        gate, up = expected[:2]
        for pair in zip(results, (F.silu(gate) * up, gate, up), strict=True):
            assert_rounded(*pair)


@pytest.mark.parametrize(
    ("kind", "text", "mistake"),
    [
        (TypeError, "must be a tensor, not SparseWeight", lambda a, b: dg.sparsify(b)),
        (TypeError, "use bfloat16 or float16", lambda a, b: dg.sparsify(a.float())),
        (ValueError, "weight must be a matrix", lambda a, b: dg.sparsify(a[None])),
        (ValueError, "has contiguous blocks", lambda a, b: dg.SparseWeight(b.blocks, (8, 65))),
        (TypeError, "a must be a tensor, not SparseWeight", lambda a, b: dg.gemm(b, a)),
        (TypeError, "b has dtype torch.bfloat16, but a has", lambda a, b: dg.gemm(a.half(), b)),
        (TypeError, "both be sparse or dense", lambda a, b: dg.gemm(a, [b, a])),
        (TypeError, "both be sparse or dense", lambda a, b: dg.gemm(a, [a, b])),
        (ValueError, r"b has shape \(8, 8\), which cannot", lambda a, b: dg.gemm(a[:, :4], b)),
        (ValueError, "b is on meta", lambda a, b: dg.gemm(a, b.to("meta"))),
        (TypeError, "are for FP8 operands", lambda a, b: dg.gemm(a, b, b_scale=torch.ones(1))),
    ],
)
def test_bad_arguments_are_named(kind, text, mistake):
    a = torch.eye(8, dtype=torch.bfloat16)
    with pytest.raises(kind, match=text):
        mistake(a, dg.sparsify(a))


def test_a_follows_b_under_autocast():
    numbers = Numbers(torch.device("cpu"))
    a, weight = numbers(M, K, dtype=torch.float32), two_of_four(numbers, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        results = dg.gemm(a, dg.sparsify(weight)), *dg.gemm(a, [dg.sparsify(weight)])
    for result in results:
        torch.testing.assert_close(result, product(a, weight.T).half(), rtol=0, atol=0)


def test_gradients_are_those_of_the_dense_weight():
    def run(a, bs, bias, c):
        gated = dg.gemm(a, bs[:2], bias=[None, bias], activation="swiglu")
        first, second = dg.gemm(a, bs[1:], bias=[bias, None], activation="relu")
        return torch.cat([gated, first, second, dg.gemm(a, bs[0], c=c, beta=2)], -1)

    numbers = Numbers(torch.device("cpu"))
    weights = [two_of_four(numbers, width, 70) for width in (9, 9, 66)]
    inputs = a, bias, c = [numbers(*s).requires_grad_() for s in [(2, 5, 70), (9,), (2, 5, 9)]]
    expected = run(a, [weight.T for weight in weights], bias, c)
    seed = numbers(*expected.shape)
    gradients = torch.autograd.grad(expected, inputs, seed)
    for way in (run, torch.compile(run, fullgraph=True, backend="aot_eager")):
        result = way(a, list(map(dg.sparsify, weights)), bias, c)
        assert_exact(result, expected)
        torch.testing.assert_close(torch.autograd.grad(result, inputs, seed), gradients)


def test_blocks_restored_from_a_flat_buffer(numbers):
    a, saved = numbers(40, 128), dg.sparsify(numbers(72, 128), prune=True)
    flat = torch.cat([saved.blocks.flatten()[:1], saved.blocks.flatten()])
    restored = dg.SparseWeight(flat[1:].view_as(saved.blocks), saved.shape)
    for _ in range(2):
        assert_exact(dg.gemm(a, restored), product(a, saved.to_dense()))
    with pytest.raises(TypeError, match="have been cast"):
        dg.SparseWeight(saved.blocks.float(), saved.shape)
