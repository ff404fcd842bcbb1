"""Sets up the transport that a topology of GPUs calls for."""

import torch

from ..comm.agreement import Agreement
from ..comm.device import DeviceTransport
from ..comm.failure import Cause
from ..comm.link_check import check_link
from ..comm.peer import PeerTransport
from ..comm.topology import Topology
from ..cuda.arguments import MAX_RANKS
from ..cuda.driver import get_device
from ..errors import DistGemmError
from ..schedules.cost import NVLINK, Link
from .link import link_of


def connect_gpus(
    agreement: Agreement, topology: Topology, device: torch.device
) -> tuple[DeviceTransport, Link, str]:
    """Returns the transport, its speed, and a remark if it is not the best there could be."""
    if agreement.size > MAX_RANKS:
        raise DistGemmError(f"a group has at most {MAX_RANKS} GPUs, not {agreement.size}")
    gpu, sms = get_device(device.index), topology.sms_for_each_rank()
    obstacle = topology.obstacle_to_peer_memory()
    kind: type[DeviceTransport] = PeerTransport
    if obstacle:
        from ..comm.nccl import NcclTransport

        kind = NcclTransport
    with gpu.current():
        transport, link = kind(agreement, gpu, sms), NVLINK
        try:
            transport.connect()
            if agreement.size > 1:
                check_link(transport)
                link = link_of(
                    transport, topology.gpus, stores=topology.all_hopper and not obstacle
                )
        except BaseException:
            agreement.poison(Cause.RAISED, agreement.rank)  # or kernels might wait on
            transport.drain()
            transport.close()
            raise
    if isinstance(transport, PeerTransport) and not transport.copies_run_beside_kernels:
        return transport, link, "copies precede the kernel, because here they cannot run beside it"
    return transport, link, f"NCCL is used because {obstacle}" if obstacle else ""
