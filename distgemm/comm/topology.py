"""Finds out where the ranks are, and so which transport connects them."""

import json
from typing import NamedTuple

import torch

from ..errors import DistGemmError, MismatchError
from ..launch import World, launched_size
from ..launch.hosts import host_id

# Copies within one GPU run as kernels, so ranks that share it leave them some SMs.
_SMS_FOR_COPIES = 20


class Site(NamedTuple):
    """What a rank tells the others. GPUs go by UUID, as each rank may number them differently."""

    host: str
    backend: str | None
    gpu: str | None = None
    reachable: tuple[str, ...] = ()
    sms: int = 0
    capability: tuple[int, int] = (0, 0)
    problem: str | None = None


def own_site(device: torch.device, backend: str | None) -> Site:
    if device.type == "cpu":
        return Site(host_id(), backend)
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    reachable = tuple(
        str(gpu.uuid)
        for index, gpu in enumerate(gpus)
        if index == device.index or torch.cuda.can_device_access_peer(device.index, index)
    )
    own = gpus[device.index]
    capability = (own.major, own.minor)
    return Site(host_id(), backend, str(own.uuid), reachable, own.multi_processor_count, capability)


class Topology:
    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites
        for rank, site in enumerate(sites):
            if site.problem:
                raise DistGemmError(f"rank {rank}: {site.problem}")
        first = sites[0]
        for rank, site in enumerate(sites):
            if (site.backend, site.gpu is None) != (first.backend, first.gpu is None):
                raise MismatchError(
                    f"init: rank 0 has {_describe(first)}, but rank {rank} has {_describe(site)}"
                )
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

    def obstacle_to_peer_memory(self) -> str | None:
        if not self.one_host:
            return "the ranks are on several hosts"
        for rank, site in enumerate(self.sites):
            for peer, other in enumerate(self.sites):
                if other.gpu not in site.reachable:
                    return f"rank {rank} cannot see, or has no peer access to, rank {peer}'s GPU"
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
        return max(2, (sms - _SMS_FOR_COPIES) // sharers // 2 * 2)


def _describe(site: Site) -> str:
    return f"backend={site.backend!r} on {'a GPU' if site.gpu else 'the CPU'}"
