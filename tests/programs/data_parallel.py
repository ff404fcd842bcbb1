"""Tensor parallelism of 2 inside data parallelism of 2, on 4 ranks that torchrun starts."""

import contextlib
import copy
import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distgemm as dg
from tests.programs import ecosystem
from tests.programs.models import small
from tests.programs.operations import main
from tests.programs.transformer import (
    assert_same_gradients,
    assert_same_weights,
    changing_batches,
    close,
    counting,
    equal,
    pair_of_models,
    shared_folder,
    spy,
    train,
    whole,
)

STEPS, SAVED_AT = 20, 10


@functools.cache
def two_by_two(world):
    """The mesh, and this rank's tensor-parallel group."""
    world.mesh  # noqa: B018  # it starts torch.distributed with a backend that these ranks can use
    mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    return mesh, dg.init(process_group=mesh.get_group("tp"), device=world.device, timeout=60)


def mean_over(mesh, values):
    dist.all_reduce(values := values.clone(), group=mesh.get_group("dp"))
    return values / 2


def llama(world, group=None, mesh=None):
    """Qwen3's head norms need their gradients summed."""
    model = small("qwen3", num_attention_heads=8, num_key_value_heads=4).to(world.device)
    if group is not None:
        dg.nn.parallelize(model, group)
    for part in (*model.model.layers, model) if mesh is not None else ():
        fully_shard(part, mesh=mesh["dp"])
    return model, torch.optim.AdamW(model.parameters(), 1e-3, foreach=True)


def steps(model, optimizer, numbers, rows=slice(None)):
    """Each step's loss and norm. Each has a new number of tokens."""
    history = []
    for number in numbers:
        tokens = counting(3 + number, model.device, number)[0].T[rows].contiguous()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        history.append(torch.stack([loss.detach(), whole(norm)]))
    return torch.stack(history)


def resume(model, optimizer):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=shared_folder("fsdp"))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return model, optimizer


def fsdp(world, numbers):
    mesh, group = two_by_two(world)
    own = slice(mesh.get_local_rank("dp"), mesh.get_local_rank("dp") + 1)
    expected = steps(*llama(world), range(STEPS))
    assert expected[:, 1].min() > 0.5, "a step was not clipped"

    model, optimizer = llama(world, group, mesh)
    first = steps(model, optimizer, range(SAVED_AT), own)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=shared_folder("fsdp"))
    rest = steps(model, optimizer, range(SAVED_AT, STEPS), own)
    history = mean_over(mesh, torch.cat([first, rest]))
    close(history[:, 0], expected[:, 0], rtol=0, atol=1e-5)
    close(history[:, 1], expected[:, 1])

    twin, other = resume(*llama(world, mesh["tp"], mesh))
    equal(steps(twin, other, range(SAVED_AT, STEPS), own), rest)
    equal(dg.nn.full_state_dict(twin), dg.nn.full_state_dict(model))
    wider = steps(*resume(*llama(world, world)), range(SAVED_AT, STEPS))
    close(wider[:, 0], expected[SAVED_AT:, 0], rtol=0, atol=1e-5)
    errors = (history - expected)[:, 0], (wider - expected[SAVED_AT:])[:, 0]
    print("the losses differ by at most", *(f"{error.abs().max():.1e}" for error in errors))


def fsdp_with_sequence_parallelism(world, numbers):
    """The head may be a unit of its own. If it is not, FSDP's hooks gather no logits."""
    mesh, group = two_by_two(world)
    tokens = counting(7, world.device)[0].T.contiguous()
    plain, _ = llama(world)
    plain(tokens, labels=tokens).loss.backward()
    for has_own_unit in False, True:
        model = dg.nn.parallelize(llama(world)[0], group, sequence_parallel=True)
        for part in *model.model.layers, *[model.lm_head] * has_own_unit, model:
            fully_shard(part, mesh=mesh["dp"])
        result = model(tokens, labels=tokens)
        with spy("all_gather") as copies:
            result.loss.backward()
        assert has_own_unit or (result.logits._value is None and not copies.called)
        assert_same_gradients(model, plain)


def fsdp_with_packed_weights(world, numbers):
    mesh, group = two_by_two(world)
    plain, model = ecosystem.packed_pair(group)
    fully_shard(model, mesh=mesh["dp"])
    for each in plain, model:
        ecosystem.step(each, ecosystem.adam(each), ecosystem.inputs(group, features=4))
    assert_same_weights(model, plain)
    dcp.save(model.state_dict(), checkpoint_id=shared_folder("fsdp_packed"))
    fresh = ecosystem.packed_pair(group)[0]
    dcp.load(fresh.state_dict(), checkpoint_id=shared_folder("fsdp_packed"))
    close(fresh.state_dict(), plain.state_dict())


def ddp(world, numbers):
    mesh, group = two_by_two(world)
    own = mesh.get_local_rank("dp")
    batches = changing_batches(group.device)[:8]
    expected, expected_norms = train(pair_of_models(group)[0], batches)
    halves = [[tensor[:, own : own + 1] for tensor in batch] for batch in batches]
    for options in [
        {"process_group": mesh.get_group("dp")},
        {"device_mesh": mesh["dp"], "gradient_as_bucket_view": True},
        {"static_graph": True},
    ]:
        model = DistributedDataParallel(pair_of_models(group)[1], **options)
        terms, norms = train(model, halves, group)
        dist.all_reduce(losses := terms.contiguous() / 2)
        close(losses, expected, atol=1e-4)
        close(norms, expected_norms, atol=1e-4)


def ddp_accumulating(world, numbers):
    mesh, group = two_by_two(world)
    plain = ecosystem.mlp(group)
    plain.unused = nn.Parameter(torch.ones(1, device=group.device))
    model = dg.nn.parallelize(copy.deepcopy(plain), group, ecosystem.PLAN)
    wrapped = DistributedDataParallel(model, device_mesh=mesh["dp"], find_unused_parameters=True)
    for context in wrapped.no_sync, contextlib.nullcontext, contextlib.nullcontext:
        x = ecosystem.inputs(group, 6)
        plain(x).square().mean().backward()
        with context():
            wrapped(x.chunk(2)[mesh.get_local_rank("dp")]).square().mean().backward()
    assert_same_gradients(model, plain)


CASES = [fsdp, fsdp_with_sequence_parallelism, fsdp_with_packed_weights, ddp, ddp_accumulating]

if __name__ == "__main__":
    main(CASES)
