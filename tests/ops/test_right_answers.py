"""Calls that are easy to get wrong in silence, and training at a real model's sizes."""

import pytest
import torch

import distgemm as dg
from tests.exact import Numbers, assert_exact
from tests.jobs import Job
from tests.programs import right_answers

MODELS = ["llama", "sequence_parallel"]


@pytest.mark.parametrize(
    "case",
    [
        case
        for job in (Job(2), Job(3), Job(2, gpus=True), Job(3, gpus=True))
        for case in job.cases("right_answers", right_answers.SECTIONS)
    ],
)
def test_on_ranks(case):
    case.run()


@pytest.mark.parametrize(
    "case", [case for n in (2, 4) for case in Job(n, gpus=True).cases("real_sizes", MODELS)]
)
def test_a_real_model_trains(case):
    print(case.run()[0])


@pytest.mark.parametrize(
    "case", [case for n in (2, 4) for case in Job(n, gpus=True).cases("real_sizes", MODELS)]
)
def test_a_real_model_trains_with_a_cold_cache(case, tmp_path):
    print(case.run(DISTGEMM_CACHE_DIR=tmp_path)[0])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def numbers(request):
    return Numbers(torch.device(request.param))


@pytest.mark.parametrize(
    "shapes",
    [
        [(10,), (5, 10, 5)],
        [(10,), (2, 3, 10, 4)],
        [(10,), (10,)],
        [(6, 10), (10,)],
        [(2, 6, 10), (10,)],
        [(0,), (0,)],
    ],
    ids=str,
)
def test_vectors_behave_as_in_matmul(numbers, shapes):
    a, b = (numbers(*shape).requires_grad_() for shape in shapes)
    expected, c = a @ b, numbers(*(a @ b).shape)
    result = dg.gemm(a, b, c=c, alpha=2)
    assert_exact(result, 2 * expected + c)
    grads = (torch.autograd.grad(y.sum(), (a, b)) for y in (result, 2 * expected))
    torch.testing.assert_close(*grads)
    with torch.no_grad():
        assert dg.gemm(a, b, out=c) is c
        assert_exact(c, expected)
        assert_exact(dg.gemm(a, [b, -b])[1], -expected)


def test_a_vector_b_takes_no_bias(numbers):
    with pytest.raises(ValueError, match="pass it as c"):
        dg.gemm(numbers(4, 4), numbers(4), bias=numbers(4))


def test_outs_that_share_memory_are_refused(numbers):
    a, b, out = numbers(4, 8), numbers(8, 8), numbers(6, 16)
    for outs in ([out[:4, :8]] * 2, [out.view(-1, 8)[:4], out.view(-1, 8)[2:6]]):
        with pytest.raises(ValueError, match=r"out\[0\] and out\[1\] share memory"):
            dg.gemm(a, [b, b], out=outs)
    dg.gemm(a, [b, -b], out=list(out[:4].chunk(2, 1)))
    assert_exact(out[:4], a @ torch.cat([b, -b], 1))
