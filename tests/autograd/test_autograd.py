"""The operations under autograd, autocast and torch.compile. test_layers.py does so on ranks."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.autograd import dispatch
from distgemm.spec.spec import Spec


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(result, expected, inputs):
    torch.testing.assert_close(result, expected)
    seed = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, seed) for y in (result, expected)))


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 4), (4, 3)],
        [(4,), (4, 3)],
        [(2, 5, 4), (4, 3)],
        [(5, 4), (2, 4, 3)],
        [(3, 1, 5, 4), (2, 4, 3)],
        [(0, 4), (4, 3)],
        [(5, 0), (0, 3)],
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_gemm_differentiates_like_matmul(shapes, transposed):
    a, b = leaves(*shapes)
    if transposed:
        b = b.detach().mT.contiguous().mT.requires_grad_()
    bias, c = leaves(b.shape[-1], (a @ b).shape)
    result = dg.gemm(a, b, bias=bias, c=c, alpha=0.5, beta=-2, activation="gelu")
    assert_same_with_gradients(result, F.gelu(0.5 * a @ b - 2 * c + bias), (a, b, bias, c))


def test_batched_swiglu():
    inputs = a, gate, up = leaves((2, 5, 4), (2, 4, 3), (2, 4, 3))
    result = dg.gemm(a, [gate, up], activation="swiglu")
    assert_same_with_gradients(result, F.silu(a @ gate) * (a @ up), inputs)


def test_a_bias_alone_may_need_a_gradient():
    (bias,) = leaves(3)
    dg.gemm(torch.ones(5, 4), torch.ones(4, 3), bias=bias).sum().backward()
    assert bias.grad.tolist() == [5, 5, 5]


def test_gradients_have_their_operands_dtypes():
    a, b = (leaf.detach().round().bfloat16().requires_grad_() for leaf in leaves((5, 4), (4, 3)))
    dg.gemm(a, b, out_dtype=torch.float32).sum().backward()
    torch.testing.assert_close((a.grad, b.grad), torch.autograd.grad((a @ b).sum(), (a, b)))


def test_second_derivatives():
    inputs = leaves((5, 4), (4, 3))
    first = [
        torch.autograd.grad(multiply(*inputs).square().sum(), inputs[0], create_graph=True)[0]
        for multiply in (dg.gemm, torch.mm)
    ]
    assert_same_with_gradients(*first, inputs)


def test_a_frozen_weight_does_not_keep_the_input():
    a, b = leaves((5, 4), (4, 3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        dg.gemm(a, b.detach())
    assert saved == [b.shape]


def test_out_refuses_gradients_and_ignores_autocast():
    a, b = leaves((5, 4), (4, 3))
    out = torch.empty(5, 3)
    with pytest.raises(RuntimeError, match="out= does not support automatic differentiation"):
        dg.gemm(a, b, out=out)
    with torch.no_grad(), torch.autocast("cpu"):
        assert dg.gemm(a, b, out=out) is out
        assert dg.gemm(a, b).dtype == torch.bfloat16
    torch.testing.assert_close(out, a @ b)


def test_out_when_compiled():
    a, b, out = (leaf.detach() for leaf in leaves((5, 4), (4, 3), (5, 3)))
    expected = a @ b + out
    torch.compile(dg.gemm, fullgraph=True, backend="aot_eager")(a, b, c=out, out=out)
    torch.testing.assert_close(out, expected)


def test_plain_calls_bypass_autograd():
    a, b = leaves((5, 4), (4, 3))
    with mock.patch.object(dispatch, "_apply_functionally") as run:
        dg.gemm(a.detach(), [b.detach()], alpha=2)
        with torch.no_grad():
            dg.gemm(a, b)
        run.assert_not_called()
        dg.gemm(a, b)
        run.assert_called_once()


def test_torch_accepts_the_registration():
    a, b, bias = leaves((2, 5, 4), (4, 3), 3)
    arguments = [a, b, bias], None, *Spec("gemm", "a,b,bias", alpha=2.0)[1:]
    outcomes = torch.library.opcheck(torch.ops.distgemm.gemm, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}
