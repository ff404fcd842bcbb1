"""Cases on small integers, whose products and sums every dtype holds exactly."""

import contextlib
import dataclasses
import math
import os
from unittest import mock

import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.launch import launched_rank, launched_size
from distgemm.runtime import planner

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
GATES = {"swiglu": F.silu, "geglu": F.gelu, "geglu_tanh": ACTIVATIONS["gelu_tanh"]}


def pose_as_hosts():
    """With TEST_HOSTS=n, ranks on one GPU pose as n hosts, and NCCL connects them by sockets."""
    if "TEST_WITHOUT_INBOX" in os.environ:  # so that small calls take the large ones' way
        mock.patch("distgemm.comm.mapped.MappedTransport.inbox_bytes", 0).start()
    if hosts := int(os.environ.get("TEST_HOSTS", 0)):
        host = f"host-{launched_rank() * hosts // launched_size()}"
        mock.patch("distgemm.comm.topology.host_id", return_value=host).start()
        # NCCL refuses two ranks of one host on one GPU, so to it each rank is a host.
        os.environ.update(
            NCCL_HOSTID=f"rank-{launched_rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )


class Numbers:
    """Gives every rank the same tensors, so each can work out what it should get."""

    def __init__(self, device, seed=0):
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

    def __call__(self, *shape, dtype=torch.bfloat16):
        values = torch.randint(-1, 2, shape, generator=self.generator, device=self.device)
        return values.to(dtype)


def product(a, b):
    return a.float() @ b.float()


def assert_exact(result, expected, note=""):
    assert result.shape == expected.shape, f"{result.shape} is not {expected.shape} {note}"
    wrong = (result.float() != expected.float()).nonzero()
    assert len(wrong) == 0, (
        f"{len(wrong)} wrong, from {wrong[0].tolist()} to {wrong[-1].tolist()} {note}"
    )


def part(tensor, sizes, rank, dim):
    return tensor.split(list(sizes), dim)[rank]


def check_gather(group, numbers, shape, n, *, dim=0, sizes=None, dtype=torch.bfloat16, **options):
    """`n` is global, and split over the ranks."""
    a, weight = numbers(*shape, dtype=dtype), numbers(n, shape[-1], dtype=dtype)
    b = group.shard(weight).T
    shard = part(a, sizes or group.split(shape[dim]), group.rank, dim)
    result = dg.all_gather_gemm(shard, b, group, dim, **options)
    assert result.is_contiguous()
    assert_exact(result, product(a, b), f"{shape} x {n}, dim {dim}: {group.last_plan}")


def check_gather_b(group, numbers, shape, n, *, dtype=torch.bfloat16, **options):
    a, weight = group.shard(numbers(*shape, dtype=dtype)), numbers(n, shape[-1], dtype=dtype)
    result = dg.all_gather_gemm(a, group.shard(weight).T, group, gather="b", **options)
    assert_exact(result, product(a, weight.T), f"{shape} x {n}: {group.last_plan}")


def sharded_along_k(group, numbers, shape, n, dtype=torch.bfloat16):
    a, weight = numbers(*shape, dtype=dtype), numbers(n, shape[-1], dtype=dtype)
    own = group.shard(a, -1).contiguous(), group.shard(weight, -1).contiguous().T
    return *own, product(a, weight.T)


def check_scatter(group, numbers, shape, n, *, dim=0, sizes=None, dtype=torch.bfloat16, **options):
    a, b, total = sharded_along_k(group, numbers, shape, n, dtype)
    result = dg.gemm_reduce_scatter(a, b, group, dim, sizes=sizes, **options)
    expected = part(total, sizes or group.split(total.shape[dim]), group.rank, dim)
    assert_exact(result, expected, f"{shape} x {n}, dim {dim}: {group.last_plan}")


def check_all_reduce(group, numbers, shape, n, *, dtype=torch.bfloat16, **options):
    a, b, total = sharded_along_k(group, numbers, shape, n, dtype)
    result = dg.gemm_all_reduce(a, b, group, **options)
    assert_exact(result, total, f"{shape} x {n}: {group.last_plan}")


def lopsided(total, ranks):
    """Uneven sizes, one of them empty if there are more than two."""
    weights = [3, 0, 1, 7, 2, 5, 1, 4][:ranks] if ranks > 2 else [1, 4][:ranks]
    sizes = [math.floor(total * weight / sum(weights)) for weight in weights]
    sizes[-1] += total - sum(sizes)
    return sizes


@contextlib.contextmanager
def forcing(group, chunking=None, tiling=None):
    """Overrides the planner's choices, which small shapes would never vary."""
    choose = planner.plan

    def plan(*arguments):
        chosen = choose(*arguments)
        kernel = chosen.kernel and (tiling or chosen.kernel)
        return dataclasses.replace(chosen, chunking=chunking or chosen.chunking, kernel=kernel)

    group.runtime.forget()
    with mock.patch.object(planner, "plan", plan):
        yield
    group.runtime.forget()
