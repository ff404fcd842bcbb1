"""Finds out where the ranks are, and so which transport connects them."""

import json
import os
from typing import NamedTuple

import torch

from ..errors import DistGemmError, MismatchError
from ..launch import World, launched_size
from ..launch.hosts import host_id
from ..schedules.cost import SMS_FOR_COPIES
from ..schedules.program import number_hosts

# While the others wait for it, a late rank must fit a cluster of four into one of eight GPCs.
_SMS_FOR_A_CLUSTER = 3 * 8 + 1
# The settings that tell NCCL to use no peer access.
_NO_PEER_ACCESS = {"NCCL_P2P_DISABLE": ("1",), "NCCL_P2P_LEVEL": ("LOC", "0")}

TRANSPORTS = ("auto", "peer", "nccl")


class Site(NamedTuple):
    """What a rank tells the others. GPUs go by UUID, as each rank may number them differently."""

    host: str
    backend: str | None
    gpu: str | None = None
    reachable: tuple[str, ...] = ()
    sms: int = 0
    capability: tuple[int, int] = (0, 0)
    problem: str | None = None
    transport: str = "auto"
    no_peer_access: str | None = None  # the variable that says so


def own_site(device: torch.device, backend: str | None, transport: str = "auto") -> Site:
    site = Site(host_id(), backend, transport=transport)
    if device.type == "cpu":
        return site
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    reachable = tuple(
        str(gpu.uuid)
        for index, gpu in enumerate(gpus)
        if index == device.index or torch.cuda.can_device_access_peer(device.index, index)
    )
    own = gpus[device.index]
    switches = (
        name
        for name, values in _NO_PEER_ACCESS.items()
        if os.environ.get(name, "").strip().upper() in values
    )
    return site._replace(
        gpu=str(own.uuid),
        reachable=reachable,
        sms=own.multi_processor_count,
        capability=(own.major, own.minor),
        no_peer_access=next(switches, None),
    )


class Topology:
    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites
        for rank, site in enumerate(sites):
            if site.problem:
                raise DistGemmError(f"rank {rank}: {site.problem}")
        first = sites[0]
        for rank, site in enumerate(sites):
            if _describe(site) != _describe(first):
                raise MismatchError(
                    f"init: rank 0 has {_describe(first)}, but rank {rank} has {_describe(site)}"
                )
        self.transport = first.transport
        self.one_host = len({site.host for site in sites}) == 1
        if first.gpu is None and not self.one_host:
            raise DistGemmError("init: CPU ranks share memory, so they must all be on one host")
        self.all_hopper = all(tuple(site.capability) == (9, 0) for site in sites)
        self.gpus = [site.gpu for site in sites if site.gpu is not None]
        self.shares_gpus = len(set(self.gpus)) < len(self.gpus)

    @classmethod
    def discover(cls, world: World, own: Site, timeout: float) -> "Topology":
        messages = world.exchange(json.dumps(own).encode(), timeout)
        return cls([Site(*json.loads(message)) for message in messages])

    @property
    def hosts(self) -> tuple[int, ...]:
        """As in a Problem."""
        return number_hosts([site.host for site in self.sites])

    def neighbours(self, rank: int) -> list[int]:
        """The other ranks of its host."""
        host = self.sites[rank].host
        return [peer for peer, site in enumerate(self.sites) if site.host == host and peer != rank]

    def obstacle_to_peer_memory(self) -> str | None:
        """Why the ranks of a host must not map each other's memory."""
        if self.transport == "nccl":
            return "init was given transport='nccl'"
        for rank, site in enumerate(self.sites):
            for peer in self.neighbours(rank):
                if (gpu := self.sites[peer].gpu) not in site.reachable:
                    return f"rank {rank} cannot see, or has no peer access to, rank {peer}'s GPU"
                if site.no_peer_access and gpu != site.gpu and self.transport == "auto":
                    return f"{site.no_peer_access} forbids peer access on rank {rank}"
        return None

    def sms_for_each_rank(self) -> int:
        sms = min(site.sms for site in self.sites)
        if not self.shares_gpus:
            return sms
        # The job's other groups are on these GPUs too.
        sharers = max(
            max(self.gpus.count(gpu) for gpu in self.gpus),
            -(-(launched_size() or 0) // len(set(self.gpus))),
        )
        share = min((sms - SMS_FOR_COPIES) // sharers, (sms - _SMS_FOR_A_CLUSTER) // (sharers - 1))
        return max(2, share // 2 * 2)


def _describe(site: Site) -> str:
    transport = f" and transport={site.transport!r}" * (site.transport != "auto")
    return f"backend={site.backend!r}{transport} on {'a GPU' if site.gpu else 'the CPU'}"
