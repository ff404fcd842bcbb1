"""`invariant=True` on random normal data, whose sums show every change of order.

Each result is compared, bit for bit, with the unsharded `gemm` of all rows at once. That does not
depend on the number of ranks, so jobs of different sizes also agree with each other. The program
is used like operations.py.
"""

import copy
import itertools
import os
import random
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distgemm as dg
from distgemm.functional import all_gather, mixture_of_experts, reduce_scatter
from distgemm.gemms.hopper import choice, tuning
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.runtime.runtime import forget_calls
from distgemm.schedules.program import Chunking
from tests.exact import forcing, lopsided
from tests.programs.low_latency import only
from tests.programs.operations import main
from tests.same_bits import Product, Tally, case, few_tilings, normal

SCHEDULES = {
    "all_gather_gemm": ["rotate", "sequential", "hierarchical"],
    "gemm_reduce_scatter": ["direct", "sequential"],
    "gemm_all_reduce": ["one-shot", "two-shot", "sequential"],
}
ON_GPU = torch.cuda.is_available()
COUNTS = [1, 2, 7, 64, 65, 129, 200, 513, 1000, 2049, 4097, 8192] if ON_GPU else [1, 2, 7, 33]
FEW, MANY = (3, 700) if ON_GPU else (3, 19)
WIDTH, DEPTH = (1024, 2048) if ON_GPU else (40, 96)


def usual(group, rows=MANY, **options):
    return Product(group, rows, WIDTH, DEPTH, **options)


@case
def any_rows(group, tally):
    product = usual(group, COUNTS[-1])
    for count in COUNTS:
        product.compare(tally, product.pick(count))
    rows = product.pick(MANY)
    product.compare(tally, rows, sizes=lopsided(MANY, group.size))
    # The other rows may be anything.
    changed = product.a[rows] * 1000
    changed[::3], changed[1::3], changed[5] = torch.nan, torch.inf, product.a[rows[5]]
    for name, (result, where) in product.results(changed).items():
        expected, kept = product.expected[rows][where], torch.arange(MANY)[where[0]] == 5
        tally.compare(result[kept], expected[kept], f"{name} among NaNs")


@case
def it_fails_without_invariant(group, tally):
    with few_tilings(group):
        product, ordinary = usual(group, COUNTS[-1], invariant=False), Tally(group)
        product.compare(ordinary, product.pick(min(64, COUNTS[-1])), ["gemm", "gemm_all_reduce"])
    print("without invariant:", *ordinary.differences, sep="\n")
    assert ordinary.differences


@case
def every_schedule(group, tally):
    product = usual(group)
    for count in (FEW, MANY):
        for name, schedules in SCHEDULES.items():
            for schedule in schedules:
                product.compare(tally, product.pick(count), [name], schedule=schedule)
    for schedule in ("one-shot", "two-shot"):
        with only(group, schedule):
            product.compare(tally, product.pick(FEW))
    rows = product.pick(MANY)
    a, b, expected = product.a[rows], product.b, product.expected[rows]
    results = {
        "gathered K": dg.all_gather_gemm(group.shard(a, 1), b, group, -1, invariant=True),
        "gathered b": dg.all_gather_gemm(a, group.shard(b, 1), group, gather="b", invariant=True),
        "batches": dg.gemm(a[:, None], b, invariant=True)[:, 0],
        "a list": torch.cat(dg.gemm(a, [b[:, :16], b[:, 16:]], invariant=True), 1),
    }
    with few_tilings(group):
        ends = torch.tensor([1, 1, MANY], dtype=torch.int32, device=group.device)
        results["groups"] = dg.grouped_gemm(a, b.expand(3, -1, -1), offs=ends, invariant=True)
    for name, result in results.items():
        tally.compare(result, expected, name)
    columns = dg.gemm_reduce_scatter(*product.along_k(a), group, -1, invariant=True)
    tally.compare(columns, group.shard(expected, 1), "scattered columns")


@case
def any_depth(group, tally):
    """Leaves that are not whole blocks of the kernel's K, and some that are short or empty."""
    with few_tilings(group):
        for depth in (1000, 1001, 3) if ON_GPU else (101, 3):
            product = Product(group, MANY, WIDTH, depth)
            for count in (FEW, MANY):
                product.compare(tally, product.pick(count))


@case
def other_dtypes(group, tally):
    types = [(torch.half, None), (torch.bfloat16, torch.float32), (torch.float32, None)]
    with few_tilings(group):
        for dtype, out_dtype in types:
            product = usual(group, dtype=dtype, out_dtype=out_dtype)
            for count in (FEW, MANY):
                product.compare(tally, product.pick(count))


@case
def epilogues(group, tally):
    bias, c = normal(group, WIDTH, seed=1), normal(group, MANY, WIDTH, seed=2)
    with few_tilings(group):
        for options in (
            {"bias": bias, "c": c, "alpha": 0.3, "beta": 1.7},
            {"activation": "gelu_tanh"},
            {"activation": "relu2", "alpha": 0.3},
        ):
            product = usual(group, **options)
            for count in (FEW, MANY):
                product.compare(tally, product.pick(count))
            product.compare(tally, product.pick(MANY), ["gemm_all_reduce"], schedule="two-shot")
        product, up = usual(group), normal(group, WIDTH, DEPTH, seed=3).T / 32
        gated = {"activation": "swiglu", "invariant": True}
        expected = dg.gemm(product.a, [product.b, up], **gated)
        own = [group.shard(b, 1) for b in (product.b, up)]
        for rows in map(product.pick, (FEW, MANY)):
            result = dg.all_gather_gemm(group.shard(product.a[rows]), own, group, **gated)
            tally.compare(result, group.shard(expected[rows], 1), f"swiglu of {len(rows)}")


@case
def rms_norm(group, tally):
    c, weight = normal(group, MANY, WIDTH, seed=2), normal(group, WIDTH, seed=1)
    with few_tilings(group):
        product = usual(group, c=c, bias=weight)
        summed = product.expected
        # The other ranks add zeros, so this is the norm of the unsharded result.
        alone = summed * (group.rank == 0)
        normed, _ = dg.all_reduce(alone, group, rms_norm=weight, invariant=True)
        exact = F.rms_norm(summed.double(), [WIDTH], weight.double(), 1e-6)
        torch.testing.assert_close(normed.double(), exact, rtol=2**-7, atol=0)
        for count, schedule in [(1, "auto"), (FEW, "auto"), (MANY, "auto"), (MANY, "two-shot")]:
            rows = product.pick(count)
            options = {"c": c[rows], "bias": weight, "rms_norm": weight, "schedule": schedule}
            operands = product.along_k(product.a[rows])
            results = dg.gemm_all_reduce(*operands, group, invariant=True, **options)
            for result, expected in zip(results, (normed, summed), strict=True):
                tally.compare(result, expected[rows], f"the norm of {count}")


@case
def plain_collectives(group, tally):
    """On any number of ranks, their order is the same for any number of rows."""
    with invariant_group(group) as group:
        for dtype in (torch.float32, torch.float64):
            x = normal(group, MANY, WIDTH, seed=group.rank, dtype=dtype)
            expected = dg.all_reduce(x, group)
            torch.testing.assert_close(expected, all_gather(x[None], group).sum(0))
            tally.compare(dg.all_reduce(x[-1:], group), expected[-1:], "one row")
            tally.compare(reduce_scatter(x, group), group.shard(expected), "reduce_scatter")
            own = group.shard(x).clone().requires_grad_()
            all_gather(own, group, sums_gradient=True).backward(x)
            tally.compare(own.grad, group.shard(expected), "the gradient of all_gather")


@case
def input_gradients(group, tally):
    grad = normal(group, MANY, WIDTH, seed=4)
    with few_tilings(group):
        for options in ({"alpha": 0.3}, {"activation": "silu"}):
            product = usual(group, **options)
            product.a.requires_grad_()
            whole = dg.gemm(product.a, product.b, **product.options)
            tally.compare(whole, product.expected, "with and without gradients")
            (expected,) = torch.autograd.grad(whole, product.a, grad)
            for rows in map(product.pick, (FEW, MANY)):
                a = product.a.detach()[rows].requires_grad_()
                for name, (result, where) in product.results(a).items():
                    (found,) = torch.autograd.grad(result, a, grad[rows][where])
                    held = product.held(name, len(rows))
                    tally.compare(found[held], expected[rows][held], f"{name} of {len(rows)}")


@case
def other_gradients(group, tally):
    """The weights' gradients add rows, so they are only close to the ordinary ones."""
    a, grad = normal(group, MANY, DEPTH), normal(group, MANY, WIDTH, seed=1)
    gate, up = (normal(group, DEPTH, WIDTH, seed=seed) / 8 for seed in (2, 3))

    def gradients(function, tensors, grad, **options):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(function(*leaves, **options), leaves, grad)

    def gated(a, *bs, **options):
        return dg.all_gather_gemm(a, bs, group, activation="geglu", **options)

    def gathering_b(a, b, **options):
        return dg.all_gather_gemm(a, b, group, gather="b", **options)

    def unsharded(a, *bs):
        activation = "geglu" if len(bs) > 1 else None
        return dg.gemm(a, bs if activation else bs[0], activation=activation, invariant=True)

    columns = [group.shard(tensor, 1) for tensor in (gate, up, grad)]
    for function, bs, own_grad in [(gated, 2, columns[2]), (gathering_b, 1, group.shard(grad))]:
        tensors = [group.shard(a), *columns[:bs]]
        found = gradients(function, tensors, own_grad, invariant=True)
        expected, *_ = gradients(unsharded, [a, gate, up][: 1 + bs], grad)
        tally.compare(found[0], group.shard(expected), function.__name__)
        for one, other in zip(found, gradients(function, tensors, own_grad), strict=True):
            assert (one - other).float().norm() <= 0.02 * other.float().norm()

    stack, grads = normal(group, 5, DEPTH, WIDTH), normal(group, 5, MANY, WIDTH)
    every, _ = gradients(dg.gemm, [a, stack], grads, invariant=True)
    one, _ = gradients(dg.gemm, [a[-1:], stack], grads[:, -1:], invariant=True)
    tally.compare(one, every[-1:], "an input that all batches share")
    torch.testing.assert_close(every, gradients(dg.gemm, [a, stack], grads)[0], rtol=0.02, atol=0.3)


@case
def fp8_results(group, tally):
    product, fp8 = usual(group, activation="gelu"), torch.float8_e4m3fn
    results = dg.gemm(
        product.a, product.b, **product.options | {"out_dtype": fp8}, out_scaling="1x128"
    )
    expected = dg.quantize(product.expected, "1x128", dtype=fp8)
    for pair in zip(results, expected, strict=True):
        tally.compare(*pair, "an FP8 result")


@case
def error_against_fp64(group, tally):
    with few_tilings(group):
        errors = {}
        for invariant in (True, False):
            product = usual(group, invariant=invariant)
            exact = product.a.double() @ product.b.double()
            for name, (result, _) in product.results(
                product.a, ["gemm", "gemm_all_reduce"]
            ).items():
                errors[name, invariant] = float((result - exact).norm() / exact.norm())
    for name in ("gemm", "gemm_all_reduce"):
        print(f"{name}: {errors[name, True]:.3e}, and ordinarily {errors[name, False]:.3e}")
        assert errors[name, True] <= 2 * errors[name, False]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, DEPTH, bias=False) for _ in range(2))
        self.down_proj, self.act_fn = nn.Linear(DEPTH, WIDTH), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    def unsharded(self, x):
        weights = [self.gate_proj.weight.T, self.up_proj.weight.T]
        hidden = dg.gemm(x, weights, activation="swiglu", invariant=True)
        return dg.gemm(hidden, self.down_proj.weight.T, bias=self.down_proj.bias, invariant=True)


def invariant_group(group):
    return dg.init(timeout=120, backend=group.runtime.backend, invariant=True)


@case
def layers(group, tally):
    torch.manual_seed(0)
    plain = nn.Sequential(Block(), nn.Linear(WIDTH, WIDTH, bias=False))
    block, head = plain.to(group.device, torch.bfloat16).requires_grad_(not ON_GPU)
    x, grad = normal(group, MANY, WIDTH).requires_grad_(), normal(group, MANY, WIDTH, seed=1)

    def compare(name, model, reference, own=lambda rows: rows):
        expected = reference(x)
        (expected_grad,) = torch.autograd.grad(expected, x, grad)
        for count in (FEW, MANY):
            rows = own(torch.tensor(random.Random(count).sample(range(MANY), count)))
            with torch.inference_mode():
                tally.compare(model(x[rows]), expected[rows], f"{name}, inferring {count}")
            result = model(part := x.detach()[rows].requires_grad_())
            result.backward(grad[rows])
            tally.compare(result, expected[rows], f"{name}, training {count}")
            tally.compare(part.grad, expected_grad[rows], f"{name}, the gradient of {count}")

    with invariant_group(group) as group, few_tilings(group):
        linears = block.gate_proj, block.up_proj, block.down_proj
        compare("GatedMLP", dg.nn.GatedMLP.from_linear(*linears, group=group), block.unsharded)
        mlp = dg.nn.GatedMLP.from_linear(*linears, group=group, sequence_parallel=True)
        compare("sequence-parallel", mlp, block.unsharded, group.shard)
        plan = {"0.gate_proj": "colwise", "0.up_proj": "colwise", "0.down_proj": "rowwise"}
        model = dg.nn.parallelize(copy.deepcopy(plain), group, plan | {"1": "colwise_rep"})
        compare(
            "model", model, lambda x: dg.gemm(block.unsharded(x), head.weight.T, invariant=True)
        )

        product = usual(group)
        result = dg.gemm_all_reduce(*product.along_k(product.a), group)
        tally.compare(result, product.expected, "the group's default")
        bits = product.a.to(torch.float8_e4m3fn)
        tally.compare(all_gather(group.shard(bits), group), bits, "a gather of FP8")


@case
def refusals(group, tally):
    ranks, last = group.size, group.rank == group.size - 1
    a, b = normal(group, 8, 128), normal(group, 128, 128)
    fp8 = dg.quantize(a, "row"), dg.quantize(b, "row").mT
    reductions = dg.gemm_reduce_scatter, dg.gemm_all_reduce

    def refused(text, operation, a=a, b=b, kind=ValueError, **options):
        with pytest.raises(kind, match=text):
            operation(a, b, group, **{"invariant": True} | options)

    for operation in (dg.all_gather_gemm, *reductions):
        refused("needs dense operands", operation, *fp8, TypeError)
        refused("needs dense operands", operation, a, dg.sparsify(b, prune=True), TypeError)
        refused("must be True or False", operation, kind=TypeError, invariant=1)
    ends = torch.tensor([64, 128], dtype=torch.int32, device=group.device)
    with pytest.raises(ValueError, match="groups of K"):
        dg.grouped_gemm(a, b, offs=ends, invariant=True)
    with pytest.raises(TypeError, match="must be True or False"):
        dg.all_reduce(a, group, invariant="yes")
    for operation in reductions:
        if 8 % ranks:
            refused(f"which {ranks} ranks cannot share", operation)
            continue
        refused("takes no reduce_dtype", operation, reduce_dtype=torch.float32)
        for schedule in ("hierarchical", "nccl"):
            refused("cannot be invariant", operation, schedule=schedule)
        if ranks > 1:
            depth = 120 if last else 128
            refused("the ranks must hold", operation, a[:, :depth], b[:depth])
            refused("invariant", operation, kind=dg.MismatchError, invariant=last)
            # One rank's mistake is every rank's error.
            with pytest.raises(ValueError, match="reduce_dtype"):
                operation(a, b, group, invariant=True, reduce_dtype=a.dtype if last else None)
    if 8 % ranks == 0:
        refused("cannot be invariant", dg.gemm_reduce_scatter, schedule="ring")
    tally.compare(all_gather(group.shard(a), group), a, "the group is still in step")


@case
def refusals_of_layers(group, tally):
    from torch.distributed.tensor import DTensor, Partial, Replicate
    from torch.distributed.tensor.parallel import parallelize_module

    from tests.programs.models import small

    x, text = normal(group, 4, 128), "the group was made with invariant=True, but .*"
    options = {"device": group.device, "dtype": x.dtype}
    with invariant_group(group) as group:
        with pytest.raises(ValueError, match=text + "FP8"):
            dg.nn.train_in_fp8(dg.nn.GatedMLP(128, 256, group=group, **options))(x)
        experts = [normal(group, 2, 128, 128)] * 3
        with pytest.raises(ValueError, match=text + "experts"):
            mixture_of_experts(x, x.new_zeros(4, 1).long(), x[:, :1], experts, group)
        with pytest.raises(ValueError, match=text + "packed"):
            dg.nn.parallelize(nn.Sequential(nn.Linear(8, 8)), group, {"0": "packed_rowwise"})
        model = small("llama", num_key_value_heads=1, num_hidden_layers=1).to(group.device)
        dg.nn.parallelize(model, group)
        with pytest.raises(ValueError, match=text + "key head"):
            model(x.new_ones(1, 2).long())
        with torch.no_grad():
            model(x.new_ones(1, 2).long())

        mesh, linear = group.mesh, nn.Linear(128, 128, bias=False, **options)
        linear.weight.data.copy_(normal(group, 128, 128, seed=1))
        with mock.patch.dict("distgemm.nn.forward.GROUPS", {mesh: group}):
            style = dg.nn.RowwiseParallel(output_layouts=Partial(), use_local_output=False)
            with pytest.raises(ValueError, match=text + "Partial"):
                parallelize_module(copy.deepcopy(linear), mesh, style)(group.shard(x, 1))
            # A DTensor's gradient is summed here too, and not left to torch.
            column = parallelize_module(copy.deepcopy(linear), mesh, dg.nn.ColwiseParallel())
        result = column(DTensor.from_local(x.requires_grad_(), mesh, [Replicate()]))
        (found,) = torch.autograd.grad(result, x, group.shard(x.detach(), 1))
        tally.compare(found, dg.gemm(x.detach(), linear.weight, invariant=True), "of a DTensor")


@case
def graphs(group, tally):
    product = usual(group)
    for count in (FEW, MANY):
        a = product.a[product.pick(count)]
        product.results(a)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            results = product.results(a)
        for rows in map(product.pick, [count] * 3):
            a.copy_(product.a[rows])
            graph.replay()
            for name, (result, where) in results.items():
                tally.compare(result, product.expected[rows][where], f"{name} of {count}, replayed")


@case
def sm_limit_and_tuning_file(group, tally):
    product = usual(group)
    for sms, count in itertools.product((3, 10), (FEW, MANY)):
        with dg.limit_sms(sms):
            product.compare(tally, product.pick(count))
    gpu, shape = group.runtime.transport.gpu, choice.Shape(MANY, (WIDTH,), DEPTH)
    gemm = tuning.Case(gpu.name, gpu.sms, shape, Variant())
    slowest = next(c for c in choice.ranked(Variant(), shape, gpu.sms)[::-1] if c.tiling.splits > 1)
    with tempfile.TemporaryDirectory() as folder:
        tuning.add(path := Path(folder, "tuning.json"), {gemm: slowest.tiling})
        with mock.patch.dict(os.environ, DISTGEMM_TUNING_FILE=str(path)):
            forget_calls()
            assert tuning.choose(gemm) == slowest
            product.compare(tally, product.pick(MANY))
    forget_calls()


@case
def fused_tilings(group, tally):
    product = usual(group)
    rows = product.pick(MANY)
    for role, name, schedule in [
        ("gather", "all_gather_gemm", "rotate"),
        ("scatter", "gemm_reduce_scatter", "direct"),
    ]:
        for config in configs_for(product.variant(role)):
            with forcing(group, Chunking(2), config.tiling):
                product.compare(tally, rows, [name], schedule=schedule)
                assert group.last_plan.kernel == config.tiling


CORE = [any_rows, every_schedule, any_depth, input_gradients, error_against_fp64]
ON_ANY_DEVICE = [*CORE, other_dtypes, epilogues, rms_norm, plain_collectives, layers, refusals]
ON_CPUS = [other_gradients, fp8_results, refusals_of_layers]
ON_GPUS = [graphs, sm_limit_and_tuning_file]

if __name__ == "__main__":
    main([*ON_ANY_DEVICE, it_fails_without_invariant, *ON_CPUS, *ON_GPUS, fused_tilings])
