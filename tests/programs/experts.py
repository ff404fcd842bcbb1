"""Checks `MixtureOfExperts` against a loop over unsharded experts, on whatever ranks it is given.

Usage: experts.py [--backend=NAME] [SECTION...]. Prints a line for each section that passes.
Most layers have one shape, so that a GPU compiles few kernels.
"""

import pytest
import torch
import torch.nn.functional as F

import distgemm as dg
from tests.exact import assert_exact, lopsided, part
from tests.programs.operations import main

HIDDEN, FEATURES, EXPERTS, TOP_K = 40, 192, 5, 2
NAMES = ("gate_proj", "up_proj", "down_proj")
SLABS = {"slabs": 3}
GATES = {"swiglu": F.silu, "geglu": F.gelu, "geglu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def unsharded(x, indices, weights, gate, up, down, *biases, activation="swiglu"):
    result = torch.zeros_like(x)
    for expert in range(len(gate)):
        of_gate, of_up, of_down = [bias[expert] for bias in biases] or [None] * 3
        features = GATES[activation](F.linear(x, gate[expert], of_gate))
        features = features * F.linear(x, up[expert], of_up)
        share = (weights * (indices == expert)).sum(1, keepdim=True)
        result = result + share * F.linear(features, down[expert], of_down)
    return result


def assert_near(result, expected):
    """Within a few roundings of the largest element."""
    rounding = max(torch.finfo(result.dtype).eps, 1e-5)
    largest = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=4 * rounding * largest)


class Case:
    """Whole tensors, the same on every rank, with this rank's layer and its inputs."""

    def __init__(
        self,
        group,
        numbers,
        sizes,
        *,
        dtype=torch.bfloat16,
        features=FEATURES,
        hidden=HIDDEN,
        count=EXPERTS,
        top_k=TOP_K,
        bias=False,
        **options,
    ):
        self.group, self.numbers, self.sizes, self.dtype = group, numbers, sizes, dtype
        self.top_k = top_k
        gate, up = (numbers(count, features, hidden, dtype=dtype) / 4 for _ in range(2))
        self.experts = [gate, up, numbers(count, hidden, features, dtype=dtype)]
        biases = [numbers(*w.shape[:2], dtype=dtype) for w in self.experts] if bias else None
        self.layer = dg.nn.MixtureOfExperts.from_weights(
            *self.experts, group=group, biases=biases, **options
        )
        self.experts += biases or []
        self.layer.requires_grad_()
        self.draw_tokens()
        self.x, self.indices, self.weights, self.seed = (self.own(t).clone() for t in self.tokens)
        self.x.requires_grad_()
        self.weights.requires_grad_()

    def draw_tokens(self):
        """One expert gets no token, and some tokens go to an expert twice."""
        count, numbers = sum(self.sizes), self.numbers
        like = {"generator": numbers.generator, "device": numbers.device}
        indices = torch.randint(self.layer.num_experts, (count, self.top_k), **like)
        indices = indices.where(indices != 1, min(3, self.layer.num_experts - 1))
        x, seed = (numbers(count, self.layer.hidden_size, dtype=self.dtype) for _ in range(2))
        self.tokens = x, indices, torch.rand(count, self.top_k, **like), seed

    def own(self, whole):
        return part(whole, self.sizes, self.group.rank, 0)

    def step(self, run=None):
        self.layer.zero_grad()
        self.x.grad = self.weights.grad = None
        result = (run or self.layer)(self.x, self.indices, self.weights, self.sizes)
        result.backward(self.seed.to(result.dtype))
        return result.detach()

    def gradients(self):
        of_experts = [
            p.grad if p.grad is None else p.grad.to_local() for p in self.layer.parameters()
        ]
        return [self.x.grad, self.weights.grad, *of_experts]

    def check(self, result):
        x, indices, weights, seed = self.tokens
        leaves = [t.detach().float().requires_grad_() for t in (x, weights, *self.experts)]
        expected = unsharded(leaves[0], indices, *leaves[1:], activation=self.layer.activation)
        assert_near(result, self.own(expected))
        of_x, of_weights, *of_experts = torch.autograd.grad(expected, leaves, seed.float())
        wanted = [self.own(of_x), self.own(of_weights)]
        dims = (1, 1, 2, 1, 1, 1) if self.layer.shard == "features" else (0,) * 6
        wanted += map(self.group.shard, of_experts, dims)
        needed = [True, True, *(weight.requires_grad for weight in self.layer.parameters())]
        for grad, right, is_needed in zip(self.gradients(), wanted, needed, strict=True):
            if is_needed:
                assert_near(grad.to(result.dtype), right)


def experts_in_slabs(group, numbers):
    alone = [0] * (group.size - 1) + [3]
    divisions = [group.split(61), lopsided(83, group.size), alone, group.split(0)]
    for sizes, slabs in [(divisions[0], None), *((sizes, 4) for sizes in divisions)]:
        case = Case(group, numbers, sizes, slabs=slabs)
        result = case.step()
        case.check(result)
        expected = max(1, min(slabs or 1, max(sizes))) if group.size > 1 else 1
        assert group.last_plan.chunking.slabs == expected
        gradients = case.gradients()
        for _ in range(2):  # from the second call on, a graph replays the copies
            assert_exact(case.step(), result)
            for grad, first in zip(case.gradients(), gradients, strict=True):
                assert_exact(grad, first)


def experts_in_fp32(group, numbers):
    """Tight enough to notice one wrong route. With a single feature, most ranks have none."""
    for features in (7, 1):
        sizes = lopsided(50, group.size)
        case = Case(group, numbers, sizes, dtype=torch.float32, features=features, slabs=3)
        case.check(case.step())
    case = Case(group, numbers, group.split(2600), dtype=torch.float32, features=7)
    case.layer.requires_grad_(False)
    case.check(case.step())
    assert group.last_plan.chunking.slabs == min(2, group.size)


def experts_of_unaligned_features(group, numbers):
    case = Case(group, numbers, group.split(61), features=25, slabs=2)
    case.check(case.step())


def experts_ways_to_run(group, numbers, options=SLABS):
    case = Case(group, numbers, [20] * group.size, **options)
    result = case.step()
    with torch.inference_mode():
        assert_near(case.layer(case.x, case.indices.int(), case.weights), result.float())
    case = Case(group, numbers, [20] * group.size, dtype=torch.float32, **options)

    def autocast(*arguments):
        with torch.autocast(group.device.type, torch.bfloat16):
            return case.layer(*arguments)

    result = case.step(autocast)
    assert result.dtype == torch.bfloat16
    case.check(result)


def experts_compiled(group, numbers, options=SLABS):
    case = Case(group, numbers, [20] * group.size, **options)
    compiled = torch.compile(case.layer, fullgraph=True, backend="aot_eager")
    case.check(case.step(lambda *arguments: compiled(*arguments[:3])))


def experts_out_of_range(group, numbers, options=SLABS):
    case = Case(group, numbers, [6] * group.size, **options)
    right = case.step()
    for token, index in enumerate((-1, EXPERTS, 1 << 32)):
        case.indices[2 * token, token % TOP_K] = index
    result = case.step()
    assert result[::2].isnan().all()
    assert_near(result[1::2], right[1::2].float())
    assert case.x.grad[::2].isnan().all()
    assert case.x.grad[1::2].isfinite().all()
    assert_exact(case.weights.grad.isnan(), (case.indices < 0) | (case.indices >= EXPERTS))


def experts_mismatches(group, numbers):
    case = Case(group, numbers, [4] * group.size)
    layer, x, indices, weights = case.layer, case.x, case.indices, case.weights
    last = group.rank == group.size - 1
    for error, text, arguments in [
        (TypeError, "int32 or int64", (x, weights, weights)),
        (TypeError, "expert_weights must be a tensor", (x, indices, None)),
        (TypeError, "x has dtype", (x.half(), indices, weights)),
        (ValueError, "x has shape", (x[None], indices, weights)),
        (ValueError, "top_k", (x, indices[:3], weights[:3])),
        (ValueError, "sizes must be", (x, indices, weights, [4] * (group.size + 1))),
    ]:
        with pytest.raises(error, match=text):
            layer(*(arguments if last else (x, indices, weights)))
    with pytest.raises(dg.MismatchError, match="the ranks hold"):
        layer(x, indices, weights, [5] * group.size)
    if group.size > 1:
        with pytest.raises(dg.MismatchError, match="top_k is 2 on rank 0, but 1"):
            layer(x, indices[:, last:], weights[:, last:])
        with pytest.raises(dg.MismatchError, match="pass sizes="):
            layer(*(tensor[: 4 if last else 1] for tensor in (x, indices, weights)))
        layer.requires_grad_(last)
        with pytest.raises(dg.MismatchError, match=r"frozen experts.*trained experts"):
            case.step()
        layer.requires_grad_()
    case.check(case.step())


def experts_as_a_module(group, numbers):
    like = {"device": group.device, "dtype": torch.bfloat16}
    torch.manual_seed(0)
    layer = dg.nn.MixtureOfExperts(HIDDEN, FEATURES, EXPERTS, group=group, **like)
    torch.manual_seed(0)
    shapes = [(HIDDEN, FEATURES), (HIDDEN, FEATURES), (FEATURES, HIDDEN)] * EXPERTS
    drawn = [torch.nn.Linear(*shape, bias=False, **like).weight.cpu() for shape in shapes]
    whole = dg.nn.full_state_dict(layer)
    for index, name in enumerate(NAMES):
        assert_exact(whole[name], torch.stack(drawn[index::3]))

    twin = dg.nn.MixtureOfExperts(HIDDEN, FEATURES, EXPERTS, group=group, **like)
    state = layer.state_dict()
    assert [state[name].shape for name in NAMES] == [whole[name].shape for name in NAMES]
    twin.load_state_dict(state)
    for loaded, parameter in zip(twin.parameters(), layer.parameters(), strict=True):
        assert_exact(loaded.to_local(), parameter.to_local())

    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    norm = dg.nn.clip_grad_norm_(layer.parameters(), 1.0, group=group)
    assert float(norm) == pytest.approx((3 * EXPERTS * FEATURES * HIDDEN) ** 0.5)


def experts_captured(group, numbers, options=SLABS):
    """Where a graph cannot be captured, this repeats the step itself on new routing."""
    case = Case(group, numbers, lopsided(83, group.size), **options)
    results = [case.step()]

    def replay():
        results[:] = [case.step()]

    if group.last_plan.backend == "hopper":
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            replay()
        with torch.cuda.graph(graph, stream=stream):
            replay()
        replay = graph.replay
    for _ in range(3):
        case.draw_tokens()
        inputs = case.x, case.indices, case.weights, case.seed
        for tensor, whole in zip(inputs, case.tokens, strict=True):
            tensor.data.copy_(case.own(whole))
        replay()
        case.check(results[0])


SECTIONS = [
    experts_in_slabs,
    experts_in_fp32,
    experts_of_unaligned_features,
    experts_ways_to_run,
    experts_compiled,
    experts_out_of_range,
    experts_mismatches,
    experts_as_a_module,
    experts_captured,
]

if __name__ == "__main__":
    main(SECTIONS)
