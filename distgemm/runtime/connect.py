"""Sets up the transport that a topology of GPUs calls for."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..comm.agreement import Agreement, RankError
from ..comm.device import DeviceTransport
from ..comm.failure import Cause
from ..comm.link_check import WritesLost, check_link
from ..comm.peer import PeerTransport
from ..comm.topology import Topology
from ..cuda.arguments import MAX_RANKS
from ..cuda.driver import Device, get_device
from ..errors import DistGemmError
from ..schedules.cost import NVLINK, Link
from .link import link_of

_SEVERAL_HOSTS = "the ranks are on several hosts"


class Connection(NamedTuple):
    transport: DeviceTransport
    link: Link
    network: Link | None = None  # between hosts, if `link` is only within one
    remark: str = ""  # if it is not the best there could be


def connect_gpus(agreement: Agreement, topology: Topology, device: torch.device) -> Connection:
    """By peer memory within each host if that proves to work, and otherwise by NCCL."""
    if agreement.size > MAX_RANKS:
        raise DistGemmError(f"a group has at most {MAX_RANKS} GPUs, not {agreement.size}")
    gpu, obstacle = get_device(device.index), topology.obstacle_to_peer_memory()
    if not (topology.one_host or topology.hosts):
        obstacle = obstacle or _SEVERAL_HOSTS
    insists = topology.transport == "peer"
    if insists and (obstacle or not topology.one_host):
        raise DistGemmError(
            f"init: transport='peer' cannot run, because {obstacle or _SEVERAL_HOSTS}"
        )
    with gpu.current(), contextlib.ExitStack() as stack:
        if not obstacle:
            try:
                return _connect(agreement, topology, gpu, maps=True)
            except RankError as error:
                if insists:
                    raise
                obstacle = f"peer memory failed ({error})"
                if isinstance(error, WritesLost):
                    stack.enter_context(_without_nccls_peer_access())
        connection = _connect(agreement, topology, gpu, maps=False)
    return connection._replace(remark=f"NCCL is used because {obstacle}")


@contextlib.contextmanager
def _without_nccls_peer_access() -> Iterator[None]:
    """NCCL believes the driver too, and would hang on the same link. It has no other switch."""
    before = os.environ.get("NCCL_P2P_DISABLE")
    os.environ["NCCL_P2P_DISABLE"] = "1"
    try:
        yield
    finally:
        del os.environ["NCCL_P2P_DISABLE"]
        if before is not None:
            os.environ["NCCL_P2P_DISABLE"] = before


def _connect(agreement: Agreement, topology: Topology, gpu: Device, *, maps: bool) -> Connection:
    """With `maps`, the ranks of each host map each other's memory."""
    kind, sms = PeerTransport, topology.sms_for_each_rank()
    if not (maps and topology.one_host):
        from ..comm.nccl import NcclTransport

        kind = NcclTransport
    transport = kind(agreement, gpu, sms, topology.neighbours(agreement.rank) if maps else None)
    transport.hosts, link, network = topology.hosts, NVLINK, None
    try:
        transport.connect()
        if agreement.size > 1:
            check_link(transport)
            # Within one GPU there is no link, and stores are as fast as copies.
            stores = topology.all_hopper and kind is PeerTransport and not topology.shares_gpus
            link = link_of(transport, topology.gpus, stores=stores)
        if topology.hosts:
            network = link_of(transport, topology.gpus, across=True)
    except BaseException as error:
        if not isinstance(error, RankError):  # that leaves the ranks in step
            agreement.poison(Cause.RAISED, agreement.rank)  # or kernels might wait on
        transport.drain()
        transport.close()
        raise
    remark = "" if topology.one_host else f"NCCL is used because {_SEVERAL_HOSTS}"
    if not transport.copies_run_beside_kernels:
        remark = "copies precede the kernel, because here they cannot run beside it"
    return Connection(transport, link, network, remark)
