"""Checks `MixtureOfExperts(shard="experts")`, and the biases, gates and FP8 of either sharding."""

import contextlib
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.comm.transport import DATA_OFFSET
from distgemm.ops import exchange, routing
from distgemm.ops.routing import Routes
from tests.exact import assert_exact, lopsided
from tests.programs import experts
from tests.programs.experts import Case, assert_near, unsharded
from tests.programs.operations import main

WHOLE = {"shard": "experts"}


def routed(beyond=0):
    """Even few tokens then go only where they chose."""
    return mock.patch.object(exchange, "FEW_BYTES", beyond)


def ways(group):
    has_inbox = group.runtime.transport.inbox_bytes and group.size > 1
    for way in [routed, *[contextlib.nullcontext] * bool(has_inbox)]:
        with way():
            yield


def any_division(group, numbers):
    alone = [0] * (group.size - 1) + [3]
    for _ in ways(group):
        for sizes in group.split(61), lopsided(83, group.size), alone, group.split(0):
            case = Case(group, numbers, sizes, **WHOLE)
            result = case.step()
            case.check(result)
            gradients = case.gradients()
            assert_exact(case.step(lambda *inputs, case=case: case.layer(*inputs[:3])), result)
            for grad, first in zip(case.gradients(), gradients, strict=True):
                assert_exact(grad, first)


def tokens_stay_unsorted(group, numbers):
    """The GEMMs pick their rows and weigh them, so the sum after them has no weights."""
    for shard, bias in ("experts", False), ("experts", True), ("features", False):
        case = Case(group, numbers, lopsided(50, group.size), shard=shard, bias=bias)
        with (
            mock.patch.object(Routes, "spread", side_effect=AssertionError("a sorted copy")),
            mock.patch.object(routing, "collect", wraps=routing.collect) as collect,
        ):
            case.check(case.step())
        assert all(call.args[2] is None for call in collect.call_args_list)
        assert collect.called or not case.layer.down_proj.to_local().numel()


@routed()
def odd_shapes(group, numbers):
    """In fp32, which notices one wrong route. With one expert, most ranks have none."""
    sizes = lopsided(50, group.size)
    for shape in [
        {"count": 1, "top_k": 1},
        {"count": 13, "top_k": 11, "features": 8},
        {"hidden": 7, "features": 3},
        {"hidden": 1064, "features": 132},
    ]:
        case = Case(group, numbers, sizes, dtype=torch.float32, **shape, **WHOLE)
        case.check(case.step())


@routed()
def biases_and_gates(group, numbers):
    sizes = lopsided(50, group.size)
    for shard in "experts", "features":
        for options in [
            {"bias": True},
            {"bias": True, "activation": "geglu", "dtype": torch.float32, "features": 1},
            {"activation": "geglu_tanh", "dtype": torch.float32},
        ]:
            case = Case(group, numbers, sizes, shard=shard, **options)
            case.check(case.step())


@routed()
def as_the_sliced_layer_runs(group, numbers):
    experts.experts_ways_to_run(group, numbers, WHOLE)
    experts.experts_out_of_range(group, numbers, WHOLE)
    experts.experts_compiled(group, numbers, WHOLE)
    experts.experts_compiled(group, numbers, WHOLE | {"bias": True})


def captured(group, numbers):
    for _ in ways(group):
        experts.experts_captured(group, numbers, WHOLE)


@routed()
def second_derivatives(group, numbers):
    case = Case(group, numbers, lopsided(9, group.size), dtype=torch.float32, bias=True, **WHOLE)
    x, indices, weights, _ = case.tokens
    wholes = [tensor.clone().requires_grad_() for tensor in (x, weights, *case.experts)]
    expected = unsharded(wholes[0], indices, *wholes[1:])
    for result, leaf in (
        (expected, wholes[0]),
        (case.layer(case.x, case.indices, case.weights), case.x),
    ):
        (slope,) = torch.autograd.grad(result.square().sum(), leaf, create_graph=True)
        slope.square().sum().backward()
    wanted = [case.own(whole.grad) for whole in wholes[:2]]
    wanted += [group.shard(whole.grad) for whole in wholes[2:]]
    for grad, right in zip(case.gradients(), wanted, strict=True):
        assert_near(grad, right)


@routed()
def ranks_that_need_no_gradient(group, numbers):
    """A rank without tokens may pass plain empty tensors, and one may freeze its experts."""
    case = Case(group, numbers, [0] * (group.size - 1) + [9], **WHOLE)
    if group.rank == group.size - 1:
        case.check(case.step())
        return
    case.layer.requires_grad_(False)
    case.layer(case.x.detach(), case.indices, case.weights.detach(), case.sizes).sum().backward()


def partial_sums_have_range(group, numbers):
    """In fp16 the first expert's rank gets 2 * 60000, and the last one's takes most away."""
    like = {"device": group.device, "dtype": torch.float16}
    ones, down = torch.ones(2, 1, 1, **like), torch.tensor([256, -256], **like).view(2, 1, 1)
    layer = dg.nn.MixtureOfExperts.from_weights(16 * ones, ones, down, group=group, **WHOLE)
    indices = torch.tensor([[0, 0, 1]], device=group.device)
    weights = torch.tensor([[15.0, 15, 29]], device=group.device)
    assert layer(ones[0], indices, weights).item() == 4096


class Exact:
    """Experts whose results are small integers: each gate is 32, at which silu changes nothing."""

    def __init__(self, group, numbers, tokens, hidden=256, features=128, count=16, top_k=3):
        def sparse(*shape):
            """Two elements of each row are drawn."""
            places = torch.rand(*shape, generator=numbers.generator, device=group.device)
            return numbers(*shape) * (places.argsort(-1) < 2)

        gate, up = numbers(count, features, hidden).zero_(), sparse(count, features, hidden)
        gate[..., 0], up[..., 0] = 32, 0
        down = sparse(count, hidden, features)
        self.layer = dg.nn.MixtureOfExperts.from_weights(gate, up / 32, down, group=group, **WHOLE)
        self.group, self.count = group, count
        self.first = numbers(group.size, 2048, hidden)[group.rank, :tokens]
        self.by_expert = (self.first.float() @ up.float().mT @ down.float().mT).transpose(0, 1)
        self.x = self.first.clone()
        self.indices = self.x.new_zeros((tokens, top_k), dtype=torch.long)
        self.weights = self.x.new_zeros((tokens, top_k), dtype=torch.float32)

    def draw(self, only=None):
        """New inputs, in place. Returns their result."""
        signs = torch.randint_like(self.x[:, :1], 2) * 2 - 1
        torch.mul(self.first, signs, out=self.x)[:, 0] = 1
        self.indices.random_(*(only or (0, self.count)))
        self.weights.random_(1, 4)
        terms = self.by_expert.take_along_dim(self.indices[..., None], 1)
        return (terms * self.weights[..., None]).sum(1) * signs

    @torch.no_grad()
    def __call__(self):
        return self.layer(self.x, self.indices, self.weights)

    def graph(self):
        self()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = self()
        return graph, result


def executors_of(case):
    """Those of the routing, the tokens and the results, where each is a plain collective."""
    runtime, found = case.group.runtime, []

    def run(*arguments, run=runtime.run):
        results = run(*arguments)
        found.append(runtime.last_plan.executor)
        return results

    with mock.patch.object(runtime, "run", run):
        case()
    return found


@routed(1 << 19)
def exact_under_any_skew(group, numbers):
    torch.manual_seed(group.rank)
    for tokens in 1500, 6:
        case = Exact(group, numbers, lopsided(tokens, group.size)[group.rank])
        for only in None, (0, 1), (15, 16), (5, 7):
            expected = case.draw(only)
            assert_exact(case(), expected, f"{tokens} tokens to experts {only}")
        if group.size > 1 and group.runtime.transport.inbox_bytes:
            assert (executors_of(case) == ["low-latency"] * 3) == (tokens == 6), executors_of(case)


@routed(1 << 19)
def replays_with_new_routing(group, numbers):
    """Where no graph can be captured, a few calls stand in."""
    torch.manual_seed(group.rank)
    for tokens in 1500, 6:
        case = Exact(group, numbers, lopsided(tokens, group.size)[group.rank])
        graph, result = case.graph() if group.runtime.backend == "hopper" else (None, None)
        wrong = 0
        for turn in range(1000 if graph else 3):
            expected = case.draw((turn % 16, turn % 16 + 1) if turn % 7 == 1 else None)
            graph.replay() if graph else (result := case())
            wrong = wrong + (result != expected).sum()
        assert wrong == 0


@routed()
def tokens_go_only_where_they_chose(group, numbers):
    """Looks at what has arrived in the group's memory."""
    transport, sizes = group.runtime.transport, [40] * group.size
    if group.size == 1 or "nccl" in transport.name:
        return
    chosen = numbers(group.size, sum(sizes)) > 0
    x = numbers(40, 64).abs() + 1
    exchange.dispatch(x, chosen, group, sizes)  # which makes room
    arrived = transport.memory[DATA_OFFSET:][: 2 * sum(sizes) * 64].view(sum(sizes), -1)
    is_own = torch.arange(sum(sizes), device=group.device) // 40 == group.rank

    def clear():
        arrived.zero_()
        group.synchronize()
        group.runtime.from_every_rank("a test", None)

    clear()
    exchange.dispatch(x, chosen, group, sizes)
    assert_exact(arrived.any(1), chosen[group.rank] | is_own)
    clear()
    exchange.combine(x.repeat(group.size, 1), chosen, group, sizes)
    assert_exact(arrived.any(1), chosen[:, is_own].flatten() | is_own)


@routed()
def fp8_weights(group, numbers):
    """FP8 holds these weights and tokens, so only the features are rounded."""
    for shard, scaling in ("experts", "128x128"), ("features", "row"):
        shape = {"hidden": 256, "features": 128 * group.size, "bias": shard == "features"}
        case = Case(group, numbers, lopsided(70, group.size), shard=shard, **shape)
        layer = dg.nn.quantize_weights(case.layer, scaling)
        assert layer.down_proj.b.dtype == torch.float8_e4m3fn
        with pytest.raises(ValueError, match="no backward pass"):
            case.step()
        state = dg.nn.full_state_dict(layer)
        layer.down_proj.values.zero_()
        layer.load_state_dict(state)
        with torch.no_grad():
            result = layer(case.x, case.indices, case.weights, case.sizes)
        x, indices, weights, _ = case.tokens
        expected = case.own(
            unsharded(x.float(), indices, weights, *map(torch.Tensor.float, case.experts))
        )
        assert result.dtype == x.dtype
        assert ((result - expected).norm(dim=1) <= 0.06 * expected.norm(dim=1)).all()


def whole_as_a_module(group, numbers):
    def drawn(shard):
        torch.manual_seed(0)
        options = {"shard": shard, "bias": True, "device": group.device}
        return dg.nn.MixtureOfExperts(8, 6, 5, group=group, **options)

    layer, sliced = drawn("experts"), drawn("features")
    assert layer.down_proj.to_local().shape == (group.split(5)[group.rank], 8, 6)
    torch.manual_seed(0)
    linears = [torch.nn.Linear(*n, device=group.device) for n in [(8, 6), (8, 6), (6, 8)] * 5]
    for state in map(dg.nn.full_state_dict, (layer, sliced)):
        for index, name in enumerate(experts.NAMES):
            for key, kind in (name, "weight"), (f"{name}_bias", "bias"):
                expected = torch.stack([getattr(linear, kind) for linear in linears[index::3]])
                assert_exact(state[key], expected.cpu())


def whole_mismatches(group, numbers):
    case = Case(group, numbers, [4] * group.size, **WHOLE)
    layer, x, indices, weights = case.layer, case.x, case.indices, case.weights
    last = group.rank == group.size - 1
    with pytest.raises(ValueError, match="x has shape"):
        layer(x[:, last:], indices, weights)
    with pytest.raises(dg.MismatchError, match="the ranks hold"):
        layer(x, indices, weights, [5] * group.size)
    if group.size > 1:
        with pytest.raises(dg.MismatchError, match="top_k is 2 on rank 0, but 1"):
            layer(x, indices[:, last:], weights[:, last:])
        for name, change in ("num_experts", 6), ("activation", "geglu"):
            with (
                mock.patch.object(layer, name, change if last else getattr(layer, name)),
                pytest.raises(dg.MismatchError, match=f"{name} is .* but {change}"),
            ):
                layer(x, indices, weights)
    case.check(case.step())


@routed()
def a_rank_drops_out(group, numbers):
    """On a GPU it skips a replay, and on a CPU it raises while its tokens leave."""
    if group.size == 1 or "nccl" in group.runtime.transport.name:
        return
    doomed, is_last = dg.init(timeout=5), group.rank == group.size - 1
    case = Exact(doomed, numbers, 2048)
    case.draw()
    if group.runtime.backend == "hopper":
        graph, result = case.graph()
        if not is_last:
            graph.replay()
            with pytest.raises(dg.PeerTimeout, match=f"for rank {group.size - 1}"):
                doomed.synchronize()
            assert result.isnan().all()
    elif group.device.type == "cpu":
        fault = mock.patch("distgemm.comm.host.HostRound.send_chosen", side_effect=MemoryError)
        with (
            fault if is_last else contextlib.nullcontext(),
            pytest.raises(MemoryError if is_last else dg.DistGemmError),
        ):
            case()
    group.runtime.from_every_rank("a test", None)
    with contextlib.suppress(dg.DistGemmError):
        doomed.close()


CASES = [
    any_division,
    exact_under_any_skew,
    tokens_go_only_where_they_chose,
    tokens_stay_unsorted,
    odd_shapes,
    biases_and_gates,
    second_derivatives,
    ranks_that_need_no_gradient,
    partial_sums_have_range,
    captured,
    replays_with_new_routing,
    fp8_weights,
    as_the_sliced_layer_runs,
    whole_as_a_module,
    whole_mismatches,
    a_rank_drops_out,
]

if __name__ == "__main__":
    main(CASES)
