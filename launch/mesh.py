"""Gives any world a torch DeviceMesh, for DTensor and torch.distributed.checkpoint."""

import json
import os
import secrets
import socket
import weakref

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from .environment import launched_size
from .hosts import physical_host_id, pose_as_a_host
from .torch_world import TorchWorld, store_timeout
from .world import LaunchError, World

# The default groups made here, each with a name that tells it from other ranks' default groups.
_our_default_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


def device_mesh(
    world: World, device_type: str, timeout: float, *, shared_gpu: bool = False
) -> DeviceMesh:
    """A one-dimensional mesh of the world's ranks, in their order. All of them must call.

    If nobody has initialised torch.distributed, these ranks become its default group.
    Pass `shared_gpu` where ranks share a GPU: NCCL then connects them by sockets.
    """
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"device_type must be 'cpu' or 'cuda', not {device_type!r}")
    # Checkpoints exchange their plans on the CPU, so gloo is always there.
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    if shared_gpu and device_type == "cuda":
        _let_nccl_share_gpus(world, timeout)

    ranks = _ranks_in_default_group(world, timeout)
    if ranks is None:
        group = _initialise_default_group(world, backend, timeout)
    else:
        group = _existing_group(world, ranks, device_type) or _subgroup(
            world, ranks, backend, timeout
        )
    if group is dist.group.WORLD and default_group_is_ours():
        return DeviceMesh.from_group(group, device_type)
    return _as_dimension(group, device_type)


def _let_nccl_share_gpus(world: World, timeout: float) -> None:
    """NCCL refuses two ranks of one host on one GPU, and gloo crashes on DTensor's GPU gathers."""
    pose_as_a_host()
    if _is_on_one_host(world, timeout) and world.size == launched_size():
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _as_dimension(group: dist.ProcessGroup, device_type: str) -> DeviceMesh:
    """The mesh that slicing one from `init_device_mesh` would give, since FSDP joins no others.

    A process group does not know its mesh, but its ranks and description tell the dimension.
    """
    ranks, everyone = dist.get_process_group_ranks(group), dist.get_world_size()
    is_named = group.group_desc.startswith("mesh_") and len(ranks) < everyone
    name = group.group_desc.removeprefix("mesh_") if is_named else "tp"
    mesh = DeviceMesh.from_group(group, device_type, mesh_dim_names=(name,))
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if stride < 0 or everyone % (stride * len(ranks)):
        return mesh
    grid = torch.arange(everyone, device="cpu").view(-1, len(ranks), stride)
    root = DeviceMesh(device_type, grid, mesh_dim_names=("<", name, ">"), _init_backend=False)
    root._dim_group_names = [group.group_name] * 3  # only the middle one is ever used
    vars(root).get("_pg_registry", {})[group.group_name] = group
    return root[name] if root[name].mesh.tolist() == ranks else mesh


def default_group_is_ours() -> bool:
    """Whether `device_mesh`, and not the program, initialised torch.distributed."""
    return dist.group.WORLD is not None and dist.group.WORLD in _our_default_groups


def _ranks_in_default_group(world: World, timeout: float) -> list[int] | None:
    """Each rank's number in torch.distributed, or None if no rank has initialised it."""
    default = dist.group.WORLD
    mine = (
        (None, None)
        if default is None
        else (_our_default_groups.get(default, "the program's"), default.rank())
    )
    names, ranks = zip(
        *map(json.loads, world.exchange(json.dumps(mine).encode(), timeout)), strict=True
    )
    if len(set(names)) == 1 and default is None:
        return None
    if len(set(names)) > 1 or len(set(ranks)) < world.size:
        raise LaunchError(
            "these ranks do not share a torch.distributed default group, so they cannot form a "
            "mesh. Make the whole job's mesh before any sub-group's, or call "
            "torch.distributed.init_process_group on every rank first."
        )
    return list(ranks)


def _initialise_default_group(world: World, backend: str, timeout: float) -> dist.ProcessGroup:
    name, store = _fresh_store(world, timeout)
    dist.init_process_group(
        backend, store=store, rank=world.rank, world_size=world.size, timeout=store_timeout(timeout)
    )
    group = c10d._get_default_group()
    _our_default_groups[group] = name
    return group


def _existing_group(world: World, ranks: list[int], device_type: str) -> dist.ProcessGroup | None:
    """The world's own process group or the default one, if it has these ranks and can serve."""
    own = world.process_group if isinstance(world, TorchWorld) else None
    for group in (own, dist.group.WORLD):
        if group in c10d._world.pg_names and dist.get_process_group_ranks(group) == ranks:
            backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
            if device_type in backends and (device_type, backends[device_type]) != ("cuda", "gloo"):
                return group
    return None


def _subgroup(world: World, ranks: list[int], backend: str, timeout: float) -> dist.ProcessGroup:
    """A process group of `ranks`, made once and without the help of any other rank.

    `new_group` cannot do that. It sorts the ranks, and names the group after the number of groups
    that this process has, so members with different histories would wait for each other in vain.
    """
    name = f"distgemm/{backend}/{'_'.join(map(str, ranks))}"
    for known, known_name in c10d._world.pg_names.items():
        if known_name == name:
            return known
    _, store = _fresh_store(world, timeout)
    group: dist.ProcessGroup
    group, _ = c10d._new_process_group_helper(
        world.size,
        world.rank,
        ranks,
        dist.Backend(backend),
        store,
        c10d.GroupName(name),
        timeout=store_timeout(timeout),
    )
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def _fresh_store(world: World, timeout: float) -> tuple[str, Store]:
    """An empty store that the world's ranks share, and a name that no other store has."""
    name = world.exchange(secrets.token_hex(8).encode(), timeout)[0].decode()
    if world.size == 1:
        return name, HashStore()
    if isinstance(world, TorchWorld):
        return name, PrefixStore(name, world.store)
    return name, _serve_from_first_rank(world, timeout)


def _is_on_one_host(world: World, timeout: float) -> bool:
    return len(set(world.exchange(physical_host_id().encode(), timeout))) == 1


def _serve_from_first_rank(world: World, timeout: float) -> Store:
    one_host = _is_on_one_host(world, timeout)
    if world.rank > 0:
        host, port = json.loads(world.exchange(b"", timeout)[0])
        return TCPStore(host, port, timeout=store_timeout(timeout))
    host = "127.0.0.1" if one_host else socket.gethostname()
    # torch would listen on every interface. A job on one host should not be open to the network.
    listener = socket.create_server((host if one_host else "", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        host,
        port,
        is_master=True,
        timeout=store_timeout(timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    world.exchange(json.dumps([host, port]).encode(), timeout)
    return store
