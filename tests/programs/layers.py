"""Checks the parallel layers against unsharded ones, on whatever ranks it is started on.

Usage: layers.py [SECTION...]. Prints a line for each section that passes.
"""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distgemm as dg
from distgemm.functional import all_gather, all_reduce
from tests.exact import lopsided, part
from tests.programs.operations import main
from tests.programs.transformer import (
    PlainLinears,
    PlainMLP,
    assert_same_gradients,
    changing_batches,
    close,
    counting,
    loss_of,
    pair_of_models,
    train,
)


def seeded(build, group):
    torch.manual_seed(1)
    return build().to(group.device)


def compare(group, numbers, plain, run, layers, *, tokens=7, dim=None, sizes=None):
    """`run` maps the whole input, or this rank's tokens along `dim`, to the like of it."""
    shape = (tokens, 2, 10) if dim == 0 else (2, tokens, 10)
    x, seed = (numbers(*shape, dtype=torch.float32) for _ in range(2))
    expected = plain(x.requires_grad_())
    expected.backward(seed)

    def mine(whole):
        return whole if dim is None else part(whole, sizes or group.split(tokens), group.rank, dim)

    shard = mine(x).detach().requires_grad_()
    result = run(shard)
    assert type(result) is torch.Tensor
    result.mul_(1).backward(mine(seed))  # results are often changed in place
    close(result, mine(expected))
    close(shard.grad, mine(x.grad))
    assert_same_gradients(layers, plain)


def layer_pairs(group, numbers):
    Column, Row = dg.nn.ColumnParallelLinear, dg.nn.RowParallelLinear  # noqa: N806
    divisions = [(7, None), (1, None), (0, None), (7, lopsided(7, group.size))]
    for dim, width, (tokens, sizes) in itertools.product((None, 0, -2), (11, 2), divisions):
        options = {"group": group, "sequence_parallel": dim is not None}
        options |= {} if dim is None else {"sequence_dim": dim}
        check = functools.partial(compare, group, numbers, tokens=tokens, dim=dim, sizes=sizes)

        torch.manual_seed(1)
        plain = nn.Sequential(nn.Linear(10, width), nn.Tanh(), nn.Linear(width, 10))
        torch.manual_seed(1)
        pair = nn.ModuleList([Column(10, width, **options), Row(width, 10, **options)])
        pair.to(group.device)
        check(plain.to(group.device), lambda x, p=pair, s=sizes: p[1](p[0](x, s).tanh(), s), pair)

        plain.zero_grad()
        pair[0] = Column.from_linear(plain[0], gather_output=True, **options)
        pair[1] = Row.from_linear(plain[2], split_input=True, **options)
        check(plain, lambda x, p=pair, s=sizes: p[1](p[0](x, s).mul_(1).tanh(), s), pair)

        for bias in (False, True):
            plain = PlainMLP(10, width, bias).to(group.device)
            mlp = dg.nn.GatedMLP.from_linear(*plain.children(), **options)
            check(plain, functools.partial(mlp, sizes=sizes), mlp)


def lists(group, numbers):
    x = numbers(7, 10, dtype=torch.float32)
    plain = seeded(lambda: PlainLinears(10, [9, 3, 4]), group)
    options = {"group": group, "sequence_parallel": True, "gather_output": True}
    layer = seeded(lambda: dg.nn.ColumnParallelLinear(10, [9, 3, 4], **options), group)
    results, expected = layer(group.shard(x)), plain(x)
    close(results, expected)
    for outputs in (results, expected):
        (outputs[0].square().sum() + outputs[1].sum() + outputs[2].exp().sum()).backward()
    assert_same_gradients(layer, plain)

    linears = [nn.Linear(10, width, device=group.device) for width in (9, 3)]
    linears[1].weight.requires_grad_(False)
    layer = dg.nn.ColumnParallelLinear.from_linear(linears, **options)
    close(layer(group.shard(x)), [linear(x) for linear in linears])
    assert [weight.requires_grad for weight in layer.weight] == [True, False]


def different_seeds(group, numbers):
    torch.manual_seed(group.rank)
    layer = dg.nn.RowParallelLinear(12, 5, group=group, device=group.device)
    results = all_gather(layer(group.shard(numbers(3, 12, dtype=torch.float32), 1))[None], group)
    assert (results == results[0]).all()


def bad_inputs(group, numbers):
    mlp = dg.nn.GatedMLP(8, 12, group=group, sequence_parallel=True, device=group.device)
    x = numbers(4, 8, dtype=torch.float32)
    culprit = group.rank == group.size - 1
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            with pytest.raises(dg.MismatchError, match=r"pass sizes=\[1, .*2\]"):
                mlp(x[: 2 if culprit else 1])
            with pytest.raises(ValueError, match="sequence_dim is -2"):
                mlp(x[0] if culprit else x)
            with pytest.raises(ValueError, match="cannot multiply"):
                mlp(x[:, :7] if culprit else x)
            assert mlp(x).shape == x.shape
    with pytest.raises(ValueError, match="sequence_dim must be a leading dimension"):
        dg.nn.RowParallelLinear(8, 8, group=group, sequence_dim=-1)
    with pytest.raises(ValueError, match="non-negative integers"):
        dg.nn.ColumnParallelLinear(8, [4, -1], group=group)


def ways_to_run(group, numbers):
    plain, model = pair_of_models(group)
    batches = [counting(length, group.device) for length in (11, 2)]
    sum(loss_of(plain, *batch) for batch in batches).backward()

    def accumulate(run):
        for batch in batches:
            loss_of(run, *batch, group).backward()

    def two_forwards_first(run):
        for loss in [loss_of(run, *batch, group) for batch in batches]:
            loss.backward()

    for way, run in [
        (accumulate, model),
        (two_forwards_first, model),
        (accumulate, functools.partial(checkpoint, model, use_reentrant=False)),
    ]:
        model.zero_grad()
        dg.nn.sum_gradients(model, group)  # again, which must change nothing
        way(run)
        assert_same_gradients(model, plain)

    twin = copy.deepcopy(model)
    twin.zero_grad()
    accumulate(twin)
    assert_same_gradients(twin, plain)
    norm = dg.nn.clip_grad_norm_(twin.parameters(), 0.1, group=group)
    close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    assert_same_gradients(twin, plain)

    with torch.inference_mode():
        tokens = batches[0][0]
        close(model(group.shard(tokens)), group.shard(plain(tokens)))
    mlp = PlainMLP(10, 12).to(group.device)
    layer = dg.nn.GatedMLP.from_linear(*mlp.children(), group=group, sequence_parallel=True)
    compare(group, numbers, mlp, lambda x: checkpoint(layer, x, use_reentrant=True), layer, dim=1)


def mlp_memory(group, numbers):
    tokens, hidden, width = 8 * group.size, 16, 24
    mlp = dg.nn.GatedMLP(hidden, width * group.size, group=group, sequence_parallel=True)
    mlp = copy.deepcopy(mlp).to(group.device, torch.bfloat16)
    x = numbers(8, hidden).requires_grad_()
    saved = {}

    def count(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        mlp(x)
    for weight in mlp.parameters():
        saved.pop(weight.to_local().untyped_storage().data_ptr(), None)
    assert sum(saved.values()) == 2 * (x.numel() + 3 * tokens * width)


def compiled(group, numbers):
    plain, model = pair_of_models(group)
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (2, 3, 4):  # the later ones have a symbolic length
        batch = counting(length * group.size, group.device)
        loss_of(plain, *batch).backward()
        loss_of(run, *batch, group).backward()
        assert_same_gradients(model, plain)
    with pytest.raises(dg.MismatchError, match="sizes"):
        loss_of(run, *counting(3 * group.size - 1, group.device), group)

    plain = nn.Sequential(nn.Linear(10, 11), nn.Linear(11, 10)).to(group.device)
    plan = {"0": "colwise_gather_output", "1": "rowwise_split_input"}
    pair = dg.nn.parallelize(copy.deepcopy(plain), group, plan)
    compare(group, numbers, plain, torch.compile(pair, fullgraph=True, backend="aot_eager"), pair)

    plain, sizes = PlainMLP(10, 11, True).to(group.device), lopsided(7, group.size)
    mlp = dg.nn.GatedMLP.from_linear(*plain.children(), group=group, sequence_parallel=True)
    run = torch.compile(lambda x: checkpoint(mlp, x, sizes, use_reentrant=False), fullgraph=True)
    compare(group, numbers, plain, run, mlp, dim=1, sizes=sizes)


def follow_loss_curve(group, *, autocast, tolerance):
    plain, model = pair_of_models(group)
    batches = changing_batches(group.device)
    expected, expected_norms = train(plain, batches, autocast=autocast)
    terms, norms = train(model, batches, group, autocast=autocast)
    losses = all_reduce(terms.contiguous(), group)
    assert expected[-1] < expected[0] / 3
    assert expected_norms[0] > 0.5, "nothing was clipped"
    torch.testing.assert_close(losses, expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(norms, expected_norms, rtol=2 * tolerance, atol=tolerance)
    print(f"the losses differ by at most {(losses - expected).abs().max():.1e}")


def training(group, numbers):
    follow_loss_curve(group, autocast=False, tolerance=1e-4)


CASES = [
    layer_pairs,
    lists,
    different_seeds,
    bad_inputs,
    ways_to_run,
    mlp_memory,
    compiled,
    training,
]

if __name__ == "__main__":
    main(CASES)
