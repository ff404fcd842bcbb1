"""`dg.gemm` on the CPU and, where there is one, on the GPU."""

import itertools
import random
import threading

import pytest
import torch

import distgemm as dg
from tests.exact import ACTIVATIONS, GATES, Numbers, assert_exact, product


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def numbers(request):
    return Numbers(torch.device(request.param))


def transposed(matrix):
    return matrix.mT.contiguous().mT


def assert_rounded(result, expected):
    tolerance = max(torch.finfo(result.dtype).eps / 2, 1e-5) * 1.01
    torch.testing.assert_close(result.float(), expected, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_layout(numbers, dtype):
    a, b = numbers(200, 328, dtype=dtype), numbers(328, 264, dtype=dtype)
    for left, right in itertools.product((a, transposed(a)), (b, transposed(b))):
        assert_exact(dg.gemm(left, right), product(a, b))


def test_strides_and_offsets_that_tma_cannot_address(numbers):
    a, b = numbers(60, 130), numbers(130, 90)
    operands = [
        (a[:, 1:65], b[:64]),
        (a[::2, ::2], b[::2, 1:]),
        (a[:1].expand(9, -1), b[:, :1].expand(-1, 7)),
        (a.flatten()[1:4097].view(64, 64), b[:64, :64]),
    ]
    for left, right in operands * 2:
        assert_exact(dg.gemm(left, right), product(left, right))
    frame = torch.full((62, 200), 9.0, dtype=torch.bfloat16, device=a.device)
    expected = frame.clone()
    for columns in (slice(1, 91), slice(8, 98), slice(0, 180, 2)):
        expected[1:61, columns] = product(a, b)
        dg.gemm(a, b, out=frame[1:61, columns])
        assert_exact(frame, expected)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((64,), (64, 8)),
        ((2, 3, 5, 64), (64, 24)),
        ((3, 70, 64), (3, 64, 24)),
        ((70, 64), (3, 64, 24)),
        ((2, 1, 9, 16), (3, 16, 8)),
        ((0, 16), (16, 8)),
        ((8, 0), (0, 8)),
        ((8, 16), (16, 0)),
        ((2, 8, 0), (2, 0, 8)),
        ((0, 8, 8), (0, 8, 8)),
        ((1, 1), (1, 1)),
    ],
)
def test_shapes_match_matmul(numbers, left, right):
    for _ in range(2):  # the second call takes the short cut for repeated layouts
        a, b = numbers(*left), numbers(*right)
        assert_exact(dg.gemm(a, b), product(a, b))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogue(numbers, activation):
    a, b, bias, c = numbers(150, 64), numbers(200, 64).T, numbers(200), numbers(150, 200)
    result = dg.gemm(a, b, alpha=0.25, beta=-0.5, c=c, bias=bias, activation=activation)
    assert_rounded(result, ACTIVATIONS[activation](0.25 * product(a, b) - 0.5 * c + bias))


def test_accumulates_into_an_fp32_gradient(numbers):
    gradient = numbers(136, 200, dtype=torch.float32) + 2**-12
    g, x = numbers(72, 136), numbers(72, 200)
    expected = gradient + product(g.T, x)
    assert dg.gemm(g.T, x, c=gradient, out=gradient) is gradient
    assert_exact(gradient, expected)


def test_beta_zero_does_not_read_c(numbers):
    a, b = numbers(8, 8), numbers(8, 8)
    assert_exact(dg.gemm(a, b, c=torch.full_like(a, torch.nan), beta=0), product(a, b))


@pytest.mark.parametrize("activation", GATES)
def test_gates(numbers, activation):
    a, pair = numbers(150, 64), [numbers(200, 64).T for _ in range(2)]
    biases = [numbers(200), None]
    gate, up = product(a, pair[0]) + biases[0], product(a, pair[1])
    results = dg.gemm(a, pair, bias=biases, activation=activation, return_preactivations=True)
    for result, expected in zip(results, (GATES[activation](gate) * up, gate, up), strict=True):
        assert_rounded(result, expected)
    assert torch.equal(dg.gemm(a, pair, bias=biases, activation=activation), results[0])


@pytest.mark.parametrize("activation", GATES)
def test_the_gradients_of_a_gate(numbers, activation):
    """With identities for weights, the gradient of `a` is that of the gate and of `up`."""
    a = torch.cat([torch.linspace(-12, 12, 96 * 64).view(96, 64), torch.randn(96, 64)], 1)
    a = a.to(numbers.device, torch.float16).requires_grad_()
    pair = torch.eye(128, dtype=a.dtype, device=a.device).chunk(2, 1)
    seed, wide = numbers(96, 64, dtype=a.dtype), a.detach().double().requires_grad_()
    dg.gemm(a, pair, activation=activation).backward(seed)
    (GATES[activation](wide[:, :64]) * wide[:, 64:]).backward(seed.double())
    torch.testing.assert_close(a.grad.double(), wide.grad, rtol=2e-3, atol=1e-4)


def test_list_of_b(numbers):
    a, bs = numbers(70, 64), [numbers(width, 64).T for width in (300, 8, 0, 24, 129)]
    for result, b in zip(dg.gemm(a, bs), bs, strict=True):
        assert_exact(result, product(a, b))


def test_list_of_b_that_broadcast_differently(numbers):
    a, shared, own = numbers(4, 16, 64), numbers(64, 32).expand(4, -1, -1), numbers(4, 64, 48)
    for bs in ([shared, own], [own, shared]):
        for result, b in zip(dg.gemm(a, bs), bs, strict=True):
            assert_exact(result, product(a, b))


def test_out_may_overlap_an_operand(numbers):
    a, b = numbers(512, 512), numbers(512, 512)
    expected = product(a, b)
    assert_exact(dg.gemm(a, b, out=a), expected)


def test_repeated_calls_use_their_own_tensors(numbers):
    for _ in range(3):
        test_epilogue(numbers, "relu")
        test_accumulates_into_an_fp32_gradient(numbers)
        test_gates(numbers, "swiglu")
        a, b = numbers(512, 512), numbers(512, 512)
        assert_exact(dg.gemm(a, b, out=torch.empty_like(a)), product(a, b))
        test_out_may_overlap_an_operand(numbers)


def test_first_use_on_a_new_thread(numbers):
    a, b, results = numbers(24, 40), numbers(40, 56), []
    thread = threading.Thread(target=lambda: results.append(dg.gemm(a, b)))
    thread.start()
    thread.join()
    assert_exact(results[0], product(a, b))


def test_sm_limit(numbers):
    a, b = numbers(700, 512), numbers(900, 512).T
    for count in (1, 7):
        with dg.limit_sms(count):
            assert_exact(dg.gemm(a, b), product(a, b))
    with pytest.raises(ValueError, match="count must be a positive integer"):
        dg.limit_sms(0)


@pytest.mark.parametrize(
    ("kind", "text", "mistake"),
    [
        (TypeError, "a has dtype torch.float64", lambda a: {"a": a.double()}),
        (TypeError, "b has dtype torch.float16, but a has", lambda a: {"b": a.half()}),
        (TypeError, "a must be dense", lambda a: {"a": a.to_sparse()}),
        (ValueError, "b is on meta", lambda a: {"b": a.to("meta")}),
        (ValueError, "pass weight.T", lambda a: {"b": a[:4]}),
        (ValueError, "b must be a matrix", lambda a: {"b": a[0, 0]}),
        (
            ValueError,
            "do not broadcast",
            lambda a: {"a": a.expand(2, 8, 8), "b": a.expand(3, 8, 8)},
        ),
        (ValueError, r"needs b=\[gate, up\]", lambda a: {"activation": "swiglu"}),
        (ValueError, "bias must be a list of 2", lambda a: {"b": [a, a], "bias": a[0]}),
        (ValueError, "no c for it to scale", lambda a: {"beta": 2}),
        (TypeError, "alpha must be a real number", lambda a: {"alpha": "2"}),
        (ValueError, "out is an expanded tensor", lambda a: {"out": a[:1].expand(8, 8)}),
        (TypeError, "out has dtype", lambda a: {"out": a.float(), "out_dtype": a.dtype}),
    ],
)
def test_bad_arguments_are_named(kind, text, mistake):
    a = torch.ones(8, 8, dtype=torch.bfloat16)
    with pytest.raises(kind, match=text):
        dg.gemm(**{"a": a, "b": a, **mistake(a)})


def random_extent(dice):
    primes = (1, 2, 3, 7, 31, 127, 257, 509, 1021, 2053, 4099)
    return dice.choice(primes) if dice.random() < 0.5 else int(2 ** dice.uniform(0, 12))


@pytest.mark.gpu
def test_error_against_float64():
    """Each element is within half a unit in the last place, plus fp32's accumulation error.
    The largest and the root-mean-square error are within 1.5 times cuBLAS's.
    """
    dice, generator = random.Random(0), torch.Generator("cuda").manual_seed(0)
    worst = 0
    for _ in range(150):
        m, n, k = (random_extent(dice) for _ in range(3))
        a, b = (
            torch.randn(rows, k, generator=generator, device="cuda").bfloat16() for rows in (m, n)
        )
        exact, scale = a.double() @ b.double().T, a.double().abs() @ b.double().abs().T
        ours, theirs = ((result - exact).abs() for result in (dg.gemm(a, b.T), a @ b.T))
        assert (ours <= 2**-8 * exact.abs() + 2**-21 * scale).all(), (m, n, k)
        for measure in (torch.max, torch.norm):
            assert measure(ours) <= 1.5 * measure(theirs), (m, n, k)
            worst = max(worst, (measure(ours) / measure(theirs)).nan_to_num(1).item())
    print(f"the worst error is {worst:.3f} times cuBLAS's")


@pytest.mark.gpu
def test_output_of_more_than_2_to_the_31_elements():
    numbers = Numbers(torch.device("cuda"))
    a, b = numbers(50_001, 64), numbers(44_008, 64).T
    result = dg.gemm(a, b)
    assert result.numel() > 2**31
    for rows, part in zip(a.split(4096), result.split(4096), strict=True):
        assert torch.equal(part.float(), product(rows, b))
