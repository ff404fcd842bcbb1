"""Checks that ordinary PyTorch code treats a sharded model as it treats any other, on 2 ranks."""

import copy
import io
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import distgemm as dg
from tests.programs.operations import main
from tests.programs.transformer import (
    assert_same_gradients,
    assert_same_weights,
    close,
    equal,
    shared_folder,
    spy,
    wait_for_all,
    whole,
)
from tests.ranks import ROOT

PLAN = {"1": "colwise", "3": "rowwise"}


def mlp(group, seed=0):
    torch.manual_seed(seed)
    layers = nn.LayerNorm(6), nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)
    return nn.Sequential(*layers).to(group.device)


def pair(group):
    return mlp(group), dg.nn.parallelize(mlp(group), group, PLAN)


def hand_built(plain, group, **options):
    column = dg.nn.ColumnParallelLinear.from_linear(plain[1], group=group, **options)
    row = dg.nn.RowParallelLinear.from_linear(plain[3], group=group, **options)
    return nn.Sequential(copy.deepcopy(plain[0]), column, nn.Tanh(), row, *copy.deepcopy(plain[4:]))


def inputs(group, tokens=5, features=6):
    x = torch.randn(tokens, features, generator=torch.Generator().manual_seed(tokens))
    return x.to(group.device)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.01, **options or {"foreach": True})


def optimisers(group, numbers):
    for options in {"foreach": True}, {"fused": True}, {"foreach": False}:
        plain, model = pair(group)
        early = mlp(group)
        # The second has a plain norm beside its DTensors, and the last is sharded too late.
        models = model, hand_built(plain, group), early, plain
        optimizers = [adam(each, **options) for each in models]
        dg.nn.parallelize(early, group, PLAN)
        for each, optimizer in zip(models, optimizers, strict=True):
            for tokens in 3, 4, 5:
                step(each, optimizer, inputs(group, tokens))
            assert len(optimizer.param_groups) == 1
        for each in models[:-1]:
            assert_same_weights(each, plain)
    with pytest.raises(TypeError, match=r"Adafactor cannot factor .* torch\.optim\.AdamW"):
        step(model, torch.optim.Adafactor(model.parameters()), inputs(group))
    assert_same_weights(model, plain)


def clipping(group, numbers):
    plain, _ = pair(group)
    mixed, completed = hand_built(plain, group), dg.nn.parallelize(hand_built(plain, group), group)
    for each in plain, mixed, completed:
        each(inputs(group)).square().sum().backward()
    expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    close(whole(nn.utils.clip_grad_norm_(completed.parameters(), 0.1, foreach=True)), expected)
    close(dg.nn.clip_grad_norm_(mixed.parameters(), 0.1, group=group), expected)
    for each in mixed, completed:
        assert_same_gradients(each, plain)


def grad_scaler(group, numbers):
    """Only the last rank's gradients overflow, whichever parameter comes first."""
    for order in list, reversed:
        layers = nn.Linear(2, 6, False), nn.Linear(6, 1, False)
        model = nn.Sequential(*layers, nn.Identity()).to(group.device)
        for layer in layers:
            nn.init.constant_(layer.weight, 0.01)
        layers[1].weight.data[0, -1] = 8
        model[2] = nn.PReLU(device=group.device)
        dg.nn.parallelize(model, group, {"0": "colwise", "1": "rowwise"})
        before = dg.nn.full_state_dict(model)
        optimizer = torch.optim.SGD(order(list(model.parameters())), 0.1, foreach=True)
        scaler = torch.amp.GradScaler(group.device.type, init_scale=1024)
        with torch.autocast(group.device.type, torch.float16):
            loss = model(torch.full((1, 2), 16.0, device=group.device)).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 512
        equal(dg.nn.full_state_dict(model), before)


def resuming(group, numbers):
    _, model = pair(group)
    optimizer = adam(model)
    step(model, optimizer, inputs(group))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.async_save(state, checkpoint_id=shared_folder("resuming")).result()

    twin = dg.nn.parallelize(mlp(group, seed=1), group, PLAN)
    other = adam(twin)
    state = dict(zip(state, get_state_dict(twin, other), strict=True))
    dcp.load(state, checkpoint_id=shared_folder("resuming"))
    set_state_dict(
        twin, other, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    step(model, optimizer, inputs(group))
    step(twin, other, inputs(group))
    equal(dg.nn.full_state_dict(twin), dg.nn.full_state_dict(model))


def pickling(group, numbers):
    plain, model = pair(group)
    optimizer = adam(model)
    step(model, optimizer, inputs(group))
    paths = [shared_folder(f"pickled{rank}") for rank in range(group.size)]
    torch.save([model.state_dict(), optimizer.state_dict()], paths[group.rank])
    wait_for_all(group)
    twin, (weights, moments) = pair(group)[1], torch.load(paths[0])
    with pytest.raises(ValueError, match=r"rank 1 was given another rank's shard of 1\.weight"):
        twin.load_state_dict(weights)
    if group.rank == 1:
        optimizer.load_state_dict(moments)
        with pytest.raises(ValueError, match="exp_avg is another rank's shard"):
            optimizer.step()
    twin.load_state_dict(torch.load(paths[group.rank])[0])
    equal(twin(inputs(group)), model(inputs(group)))

    gated = dg.nn.GatedMLP(4, 8, group=group, device=group.device)
    torch.save(gated.state_dict(), file := io.BytesIO())
    file.seek(0)
    for state in torch.load(file), copy.deepcopy(gated.state_dict()):
        fresh = dg.nn.GatedMLP(4, 8, group=group, device=group.device)
        fresh.load_state_dict(state)
        equal(dg.nn.full_state_dict(fresh), dg.nn.full_state_dict(gated))
    for each in model, model[0], hand_built(plain, group):
        with pytest.raises(TypeError, match="state_dict"):
            torch.save(each, io.BytesIO())


def first_release_checkpoints(group, numbers):
    """Version 0.1.0 wrote these on two ranks, after one step. Its moments are plain shards."""
    folder = ROOT / "tests" / "data" / "layers-version-1"
    expected = torch.load(folder / "whole.pt")

    def build():
        column = dg.nn.ColumnParallelLinear(4, 5, group=group)
        row = dg.nn.RowParallelLinear(5, 4, group=group)
        model = nn.Sequential(nn.LayerNorm(4), column, nn.Tanh(), row).to(group.device)
        return dg.nn.parallelize(model, group)

    shards = build().state_dict()
    dcp.load(shards, checkpoint_id=folder / "shards")
    states = [shards, expected["saved"]]
    if torch.__version__ >= "2.13" and group.device.type == "cpu":  # as the pickled mesh needs
        states.append(torch.load(folder / f"model{group.rank}.pt"))
    for state in states:
        model = build()
        model.load_state_dict(state)
        equal(dg.nn.full_state_dict(model), expected["saved"])
    optimizer = adam(model)
    optimizer.load_state_dict(torch.load(folder / f"optimizer{group.rank}.pt"))
    step(model, optimizer, torch.linspace(-1, 2, 12, device=group.device).view(3, 4).square())
    close(dg.nn.full_state_dict(model), expected["a step later"])


def hooks(group, numbers):
    plain, model = mlp(group), mlp(group)
    for each in plain, model:
        each[3].register_forward_hook(lambda module, arguments, result: result + 100)
        each[1].register_forward_pre_hook(lambda module, arguments: arguments[0] * 2)
        each[1].weight.register_hook(lambda grad: grad * 3)
    modules = list(model)
    dg.nn.parallelize(model, group, PLAN)
    assert list(model) == modules
    for each in plain, model:
        each(inputs(group)).sum().backward()
    close(model(inputs(group)), plain(inputs(group)))
    assert_same_gradients(model, plain)

    gated, x = dg.nn.GatedMLP(6, 8, group=group, device=group.device), inputs(group)
    expected = 2 * gated(x)
    gated.up_proj.register_forward_hook(lambda module, arguments, result: result * 2)
    close(gated(x), expected)


def pruning(group, numbers):
    def halve(module):
        prune.l1_unstructured(module, "weight", 0.5)

    for change, index in itertools.product((halve, parametrizations.weight_norm), (1, 3)):
        plain, model = mlp(group), mlp(group)
        change(plain[index])
        change(model[index])
        dg.nn.parallelize(model, group, PLAN)
        for each in plain, model:
            step(each, torch.optim.SGD(each.parameters(), 0.1), inputs(group))
        close(model(inputs(group)), plain(inputs(group)))

    plain, model = pair(group)
    for change, index in itertools.product((halve, parametrizations.weight_norm), (0, 1, 3)):
        with pytest.raises(TypeError, match=r"do that before dg\.nn\.parallelize"):
            change(model[index])
    close(model(inputs(group)), plain(inputs(group)))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Linear(4, 12), nn.Linear(6, 4)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(gate.tanh() * up)


def packed_pair(group):
    torch.manual_seed(0)
    plain, plan = Packed().to(group.device), {"gate*": "packed_colwise", "down*": "rowwise"}
    return plain, dg.nn.parallelize(copy.deepcopy(plain), group, plan)


def packed_weights(group, numbers):
    plain, model = packed_pair(group)
    for each in plain, model:
        step(each, adam(each), inputs(group, features=4))
    assert_same_gradients(model, plain)
    assert_same_weights(model, plain)
    close(
        *(whole(nn.utils.clip_grad_norm_(m.parameters(), 1, foreach=True)) for m in (model, plain))
    )
    dcp.save(model.state_dict(), checkpoint_id=shared_folder("packed"))
    for fresh in packed_pair(group):
        dcp.load(fresh.state_dict(), checkpoint_id=shared_folder("packed"))
        assert_same_weights(fresh, plain)


def replicated_gradients(group, numbers):
    """The last norm of a sequence-parallel model comes after every parallel layer."""
    x, plain = inputs(group, 6), mlp(group).extend([nn.Tanh(), nn.PReLU(device=group.device)])
    plain(x).square().sum().backward()
    ways = {
        "eager": lambda model: model,
        "converted": lambda model: copy.deepcopy(model).double().float(),
        "checkpointed": lambda model: lambda x: checkpoint(model, x, use_reentrant=True),
    }
    for divided, call, way in itertools.product(
        (True, False), (dg.nn.parallelize, dg.nn.sum_gradients), ways
    ):
        model = hand_built(plain, group, sequence_parallel=divided)
        call(model, group)
        run = ways[way](model)
        run((group.shard(x) if divided else x).clone().requires_grad_()).square().sum().backward()
        assert_same_gradients(run if way == "converted" else model, plain)

    model = hand_built(plain, group, sequence_parallel=True)
    with pytest.raises(
        dg.DistGemmError, match=r"\d\.(weight|bias) .* dg\.nn\.sum_gradients\(model"
    ):
        model(group.shard(x)).sum().backward()


def compiled_gradients(group, numbers):
    """A compiled graph shows nothing, so a gradient is right by declaration, or the pass raises."""
    x, plain = inputs(group, 6), mlp(group)
    plain(x).square().sum().backward()

    def run(divided, call):
        model = hand_built(plain, group, sequence_parallel=divided)
        call(model, group)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        compiled(group.shard(x) if divided else x).square().sum().backward()
        adam(model).step()
        return model

    assert_same_gradients(run(True, dg.nn.sum_gradients), plain)
    assert_same_gradients(run(False, dg.nn.parallelize), plain)
    for call in dg.nn.parallelize, lambda model, group: None:
        with pytest.raises(dg.DistGemmError, match=r"0\.(weight|bias) .* dg\.nn\.sum_gradients"):
            run(True, call)
    with pytest.raises(dg.DistGemmError, match=r"0\.(weight|bias) is under sum_gradients"):
        run(False, dg.nn.sum_gradients)


def second_derivatives(group, numbers):
    plain, model = pair(group)
    for each in plain, model:
        x = inputs(group).requires_grad_()
        loss = each(x).square().sum()
        slopes = torch.autograd.grad(loss, [x, each[3].weight], create_graph=True)
        sum(whole(slope).square().sum() for slope in slopes).backward()
    assert_same_gradients(model, plain)


class Gated(nn.Module):
    """Multiplies sharded features by a gate that reads the whole input."""

    def __init__(self):
        super().__init__()
        self.scale, self.gate = nn.Parameter(torch.ones(6)), nn.Linear(6, 1)
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, x):
        x = x * self.scale
        return self.down(self.up(x) * torch.sigmoid(x @ self.gate.weight.T + self.gate.bias))


def forgotten_branches(group, numbers):
    torch.manual_seed(0)
    plain, plan = Gated().to(group.device), {"up": "colwise", "down": "rowwise"}
    model = dg.nn.parallelize(copy.deepcopy(plain), group, plan)
    with pytest.raises(dg.DistGemmError, match="scale is applied both to data that every rank"):
        model(inputs(group)).sum().backward()
    for each in plain, model:
        each.zero_grad()
        each.scale.requires_grad_(False)
        each(inputs(group)).sum().backward()
    assert_same_gradients(model, plain)

    plan = {f"*.{name}": style for name, style in plan.items()}
    model = dg.nn.parallelize(nn.Sequential(Gated(), Gated()).to(group.device), group, plan)
    with pytest.raises(dg.DistGemmError, match=r"result of 0\.down is the same on every rank"):
        model(inputs(group)).sum().backward()


class Titan(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.output = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.norm, self.last_norm = nn.RMSNorm(8), nn.RMSNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.output(self.last_norm(x + self.mlp(self.norm(x))))


def titan_plan(styles, prepares, is_local):
    sharded = {"output_layouts": Shard(1), "use_local_output": is_local}
    plan = {
        "embedding": styles.RowwiseParallel(input_layouts=Replicate(), **sharded),
        "*norm": parallel.SequenceParallel(),
        "mlp.0": styles.ColwiseParallel(input_layouts=None if prepares else Shard(1)),
        "mlp.2": styles.RowwiseParallel(**sharded),
        "output": styles.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    if prepares:
        plan["mlp"] = parallel.PrepareModuleInput(
            input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)
        )
    return plan


def styles(group, numbers):
    """Ours in torch's plans, and torch's own once `parallelize` has taken them over."""
    torch.manual_seed(0)
    plain = Titan().to(group.device)
    for library, prepares, is_local in itertools.product((dg.nn, parallel), *[(False, True)] * 2):
        plain.zero_grad()
        model = copy.deepcopy(plain)
        parallel.parallelize_module(model, group.mesh, titan_plan(library, prepares, is_local))
        if library is parallel:
            before = list(model.parameters())
            dg.nn.parallelize(model, group)
            assert all(p is q for p, q in zip(model.parameters(), before, strict=True))
        for length in 4, 7, 1:
            tokens = torch.arange(2 * length, device=group.device).view(2, -1) % 11
            with spy("all_gather_gemm") as gathers, spy("gemm_reduce_scatter") as scatters:
                results = model(tokens), plain(tokens)
            assert (gathers.call_count, scatters.call_count) == (2, 1)
            close(*results)
            for result in results:
                result.square().sum().backward()
            assert_same_gradients(model, plain)
    assert dg.nn.group_of(group.mesh) is group

    style = dg.nn.ColwiseParallel(output_layouts=Shard(0))
    with pytest.warns(UserWarning, match="torch runs it"):
        layer = parallel.parallelize_module(copy.deepcopy(plain.mlp[0]), group.mesh, style)
    close(layer(inputs(group, 4, 8)), group.shard(plain.mlp[0](inputs(group, 4, 8))))


CASES = [
    optimisers,
    clipping,
    grad_scaler,
    resuming,
    pickling,
    first_release_checkpoints,
    hooks,
    pruning,
    packed_weights,
    replicated_gradients,
    compiled_gradients,
    second_derivatives,
    forgotten_branches,
    styles,
]

if __name__ == "__main__":
    main(CASES)
