"""The grouped GEMM that picks its rows by index, and weighs them in its epilogue."""

import itertools
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.gemms.hopper import precompile, tuning
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.ops import routed_gemm
from distgemm.ops.routing import Routes
from distgemm.runtime.runtime import forget_calls
from tests.exact import Numbers, assert_exact, product

EXPERTS, TOP_K = 6, 3


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def group(request):
    with dg.init(device=request.param) as group:
        yield group


class Case:
    """The experts get none, few or many of the routes, and some routes are other ranks'."""

    def __init__(self, group, tokens, hidden):
        self.group, self.numbers = group, Numbers(group.device)
        shares = torch.tensor([0, 1, 400, 0, 60, 150, 30.0], device=group.device)
        indices = shares.multinomial(tokens * TOP_K, True, generator=self.numbers.generator)
        self.routes = Routes(indices.view(tokens, TOP_K), EXPERTS)
        self.weights = 2 ** self.numbers(tokens, TOP_K, dtype=torch.float32)
        wider = self.numbers(tokens, hidden + 16).fill_(torch.nan)  # which must not be read
        self.x = wider[:, 8:-8].copy_(self.numbers(tokens, hidden))
        ends = [0, *self.routes.ends.tolist()]
        self.parts = [*itertools.starmap(slice, itertools.pairwise(ends))]
        self.rows = self.x[self.routes.tokens]
        self.row_weights = self.routes.sort(self.weights)[: ends[-1], None]

    def multiply(self, a, bs, **options):
        return routed_gemm.multiply(a, bs, self.routes, self.group, **options)

    def by_experts(self, b):
        return torch.cat([product(self.rows[p], b[expert]) for expert, p in enumerate(self.parts)])

    def check_gated(self, features, note):
        bs = [self.numbers(EXPERTS, features, self.x.shape[1]).mT for _ in range(2)]
        options = {"activation": "swiglu", "keeps": True, "weights": self.weights}
        result, *kept = self.multiply(self.x, bs, tokens="a", **options)
        gate, up = map(self.by_experts, bs)
        for found, expected in zip(kept, (gate, up), strict=True):
            assert_exact(found[: len(gate)], expected, note)
        expected = torch.nn.functional.silu(gate) * up * self.row_weights
        torch.testing.assert_close(result[: len(gate)].float(), expected, rtol=0.01, atol=1e-4)

    def check_rows(self, features, note):
        b = self.numbers(EXPERTS, self.x.shape[1], features)
        (result,) = self.multiply(self.x, [b], tokens="a", weights=self.weights)
        assert_exact(result[: self.parts[-1].stop], self.by_experts(b) * self.row_weights, note)

    def check_depth(self, operand, features, note):
        other = self.numbers(len(self.rows), features)
        other[self.parts[-1].stop :] = torch.nan
        expected = torch.stack([product(self.rows[part].T, other[part]) for part in self.parts])
        a, b = (self.x, other) if operand == "a" else (other, self.x)
        (result,) = self.multiply(a.T, [b], tokens=operand)
        assert_exact(result if operand == "a" else result.mT, expected.bfloat16(), note)


DEPTH = Variant(a_k_major=False, b_k_major=False, grouping="depth")
ROWS = Variant(grouping="rows", indexed="a", weighs_rows=True)
CHECKS = {
    "gated": (ROWS._replace(activation="swiglu", keeps_preactivations=True), Case.check_gated),
    "rows": (ROWS._replace(b_k_major=False), Case.check_rows),
    "depth of a": (DEPTH._replace(indexed="a"), lambda case, *rest: case.check_depth("a", *rest)),
    "depth of b": (DEPTH._replace(indexed="b"), lambda case, *rest: case.check_depth("b", *rest)),
}


@pytest.mark.parametrize("name", CHECKS)
def test_every_tiling(group, name):
    """The first shape has many tiles for each SM. The last has rows that end within a vector."""
    variant, check = CHECKS[name]
    is_hopper = group.runtime.backend == "hopper"
    shapes = [(2500, 1096, 1032)] * is_hopper + [(1, 8, 8), (70, 131, 24)]
    configs = configs_for(variant) if is_hopper else [None]
    list(precompile.compile_in_parallel([config.recipe() for config in configs if config]))
    for config, (tokens, hidden, features) in itertools.product(configs, shapes):
        forget_calls()
        with mock.patch.object(tuning, "choose", return_value=config):
            check(Case(group, tokens, hidden), features, f"{config and config.tiling}, {tokens}")


@pytest.mark.parametrize(("of_tokens", "of_weights"), [("row", "row"), ("1x128", "128x128")])
def test_fp8_tokens_bring_their_scales(group, of_tokens, of_weights):
    case = Case(group, 300, 400)
    case.x = case.x * 2 ** case.numbers(300, 1)
    case.rows, b = case.x[case.routes.tokens], case.numbers(EXPERTS, 136, 400)
    a, bs = dg.quantize(case.x, of_tokens), [dg.quantize(b, of_weights).mT]
    (result,) = case.multiply(a, bs, tokens="a", weights=case.weights, out_dtype=torch.float32)
    expected = case.by_experts(b.mT) * case.row_weights
    torch.testing.assert_close(result[: len(expected)], expected, rtol=0, atol=0.1)
