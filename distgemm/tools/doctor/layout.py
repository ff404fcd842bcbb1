"""Checks where the ranks are, and whether that lets them run at their best."""

import json
import sys
from collections.abc import Iterator

import torch

from ...comm.topology import Topology, own_site
from ...runtime.group import Group
from .report import Finding
from .software import installed


def check_ranks(group: Group) -> Iterator[Finding]:
    """`init` has already compared the launcher's count with MPI's."""
    agreement, own = group.runtime.agreement, installed()
    if mpi := sys.modules.get("mpi4py.MPI"):
        name, version = mpi.get_vendor()
        own["MPI"] = f"{name} {'.'.join(map(str, version))}"
    through = {"mpi": own.get("MPI"), "torch": "torch's store"}.get(agreement.world.launcher)
    yield Finding("ok", f"{group.size} met through {through}" if through else "one, on its own")
    everyone = [json.loads(message) for message in agreement.exchange(json.dumps(own).encode())]
    yield from compare_versions(everyone)


def compare_versions(everyone: list[dict[str, str]]) -> Iterator[Finding]:
    first = everyone[0]
    for name in sorted({name for versions in everyone for name in versions}):
        for rank, versions in enumerate(everyone):
            if versions.get(name) != first.get(name):
                yield Finding(
                    "FAILED" if name == "distgemm" else "warning",
                    f"{name} is {first.get(name, 'missing')} on rank 0, "
                    f"but {versions.get(name, 'missing')} on rank {rank}",
                    "Start every rank in the same environment.",
                )
                break


def discover(group: Group) -> Topology:
    agreement = group.runtime.agreement
    return Topology.discover(agreement.world, own_site(group.device, None), agreement.timeout)


def check_topology(group: Group, topology: Topology) -> Iterator[Finding]:
    runtime, hosts = group.runtime, list(dict.fromkeys(site.host for site in topology.sites))
    hardware = torch.cuda.get_device_name(group.device) if topology.gpus else "the CPU"
    yield Finding(
        "ok",
        f"{group.size} on {hardware}, on {len(hosts)} host{'s' * (len(hosts) > 1)}: "
        f"the {runtime.backend} backend over {runtime.transport.name}",
        details=[site._asdict() | {"host": hosts.index(site.host)} for site in topology.sites],
    )
    if topology.gpus:
        yield from judge_topology(
            topology, runtime.remark if runtime.transport.name == "nccl" else ""
        )
    if not getattr(runtime.transport, "copies_run_beside_kernels", True):
        yield Finding(
            "warning",
            "peer copies cannot run beside a kernel here, so gathers overlap nothing",
            "Unset CUDA_LAUNCH_BLOCKING and CUDA_DEVICE_MAX_CONNECTIONS, leave out any profiler, "
            "and stop other work on these GPUs. If it remains, please report it.",
        )


def judge_topology(topology: Topology, remark: str = "") -> Iterator[Finding]:
    """`remark` is why the group uses nothing but NCCL, if it does."""
    if topology.shares_gpus:
        yield Finding(
            "warning",
            "some ranks share a GPU, so this run says nothing about the links or their speed",
            "For that, start at most one rank for each GPU.",
        )
    if obstacle := topology.obstacle_to_peer_memory():
        yield Finding(
            "warning",
            f"chunks go through NCCL, which overlaps less, because {obstacle}",
            "Let every rank see every GPU: do not set CUDA_VISIBLE_DEVICES for each rank, and "
            "under Slurm use --gpus-per-node, not --gpus-per-task. "
            "`nvidia-smi topo -p2p w` shows which pairs have peer access.",
        )
    elif remark and (topology.one_host or topology.hosts):
        yield Finding(
            "warning",
            remark,
            "The driver claims a peer access that does not work. Set NCCL_P2P_DISABLE=1 so that "
            "torch's NCCL avoids it too, or mend it as NCCL's troubleshooting guide describes.",
        )
    if not topology.all_hopper:
        yield Finding(
            "warning",
            "not every GPU is a Hopper, so cuBLAS does the multiplying",
            "The Hopper kernel needs an H100 or H200 on every rank. The Ampere kernel takes over "
            "wherever the check of the backends, or distgemm tune, times it faster.",
        )
