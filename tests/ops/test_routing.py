"""The kernels that sort, spread and sum routes, against torch's own operations."""

import pytest
import torch

from distgemm.ops.routing import Routes, copy_chosen, sort_by_torch
from distgemm.spec.activations import GATED
from distgemm.spec.epilogue import activate
from tests.exact import Numbers, assert_exact

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def indices_of(numbers, tokens, top_k, experts):
    """Some are other ranks', on either side."""
    like = {"generator": numbers.generator, "device": numbers.device}
    return torch.randint(-2, experts + 2, (tokens, top_k), **like)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(1, 1, 1), (128, 8, 31), (1025, 3, 32), (900, 9, 1024)]
)
def test_routes_are_sorted_by_expert_and_then_by_token(device, tokens, top_k, experts):
    indices = indices_of(Numbers(device), tokens, top_k, experts)
    keys = [index if 0 <= index < experts else experts for index in indices.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    for given in indices, indices.int(), indices.T.contiguous().T:
        routes = Routes(given, experts)
        assert routes.experts.tolist() == sorted(keys)
        assert routes.sort(torch.arange(len(keys), device=device)[None]).tolist() == order
        assert routes.tokens.tolist() == [route // top_k for route in order]
        for found, expected in zip(
            (routes.ends, routes.places), sort_by_torch(indices, experts)[2:4], strict=True
        ):
            assert_exact(found, expected)


@torch.no_grad()
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 1064), (torch.float16, 8), (torch.float32, 132)]
)
def test_spreading_and_summing(device, dtype, width):
    numbers = Numbers(device)
    indices, weights = indices_of(numbers, 37, 11, 5), numbers(37, 11, dtype=torch.float32)
    x, is_own = numbers(37, width + 8, dtype=dtype)[:, 8:], (indices >= 0) & (indices < 5)
    routes = Routes(indices, 5)
    rows = routes.spread(x)
    rows[routes.ends[-1] :] = torch.nan
    assert_exact(rows[routes.places[is_own]], x[is_own.nonzero()[:, 0]])
    assert_exact(routes.collect(rows), x * is_own.sum(1, keepdim=True))
    assert_exact(routes.collect(rows, weights), x * (weights * is_own).sum(1, keepdim=True))
    chosen = is_own[:, 0].contiguous()
    assert_exact(copy_chosen(x, chosen), x * chosen[:, None])


@pytest.mark.parametrize("activation", GATED)
def test_the_gradients_of_weighted_features(device, activation):
    numbers = Numbers(device)
    routes = Routes(indices_of(numbers, 13, 3, 4), 4)
    drawn = (
        torch.randn(shape, generator=numbers.generator, device=device)
        for shape in [(39, 140)] * 3 + [(13, 3)]
    )
    grad, gate, up, weights = (tensor.requires_grad_() for tensor in drawn)
    own = slice(routes.ends[-1])
    features = (activate(activation, gate) * up * routes.sort(weights[..., None]))[own]
    *halves, of_weights = torch.autograd.grad(features, [gate, up, weights], grad[own])
    with torch.no_grad():
        found = routes.through_gate(activation, grad, [gate, up], weights)
    torch.testing.assert_close(
        (found[0][own], found[1][own], found[2]),
        (features, torch.cat(halves, 1)[own], of_weights),
        rtol=1e-4,
        atol=1e-4,
    )
