"""A group of ranks, and how one is set up."""

import atexit
import contextlib
import functools
import math
import sys
import weakref
from typing import TYPE_CHECKING, Self

import torch

from .. import launch
from ..comm import shutdown as leaving
from ..comm.agreement import Agreement
from ..comm.failure import Cause
from ..comm.link_check import check_link
from ..comm.topology import TRANSPORTS, Site, Topology, own_site
from ..errors import DistGemmError, PeerTimeout
from ..gemms.families import FAMILIES
from ..schedules.cost import CPU_LINK
from ..schedules.program import split
from ..spec.spec import check_flag
from .placement import choose_device, program_places_ranks
from .runtime import Runtime
from .task import Plan

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

BACKENDS = tuple(FAMILIES)

# Custom ops take no Python objects, so there a group goes by its `id`.
_groups = weakref.WeakValueDictionary[int, "Group"]()


class Group:
    """The ranks that share a matrix multiplication. `distgemm.init` makes one."""

    def __init__(self, runtime: Runtime, *, invariant: bool = False) -> None:
        self.invariant = invariant  # the default of its operations
        self.rank: int = runtime.transport.rank
        self.size: int = runtime.transport.size
        self.device: torch.device = runtime.transport.device
        self.runtime = runtime  # until the group is closed
        self._open_runtime: Runtime | None = runtime
        _groups[id(self)] = self
        self._last_plan: Plan | None = None
        atexit.register(self._close_at_exit)
        if self.size > 1:
            leaving.in_use.add(runtime.transport)
            leaving.drain_on_sigterm()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name == "runtime":
                raise DistGemmError("the group is closed")
            raise AttributeError(f"a Group has no attribute {name!r}")

    @property
    def last_plan(self) -> Plan | None:
        """What the latest operation ran, and why."""
        return self._open_runtime.last_plan if self._open_runtime else self._last_plan

    @functools.cached_property
    def mesh(self) -> "DeviceMesh":
        """A torch DeviceMesh of these ranks. All ranks must ask for it the first time."""
        from ..launch.mesh import device_mesh

        agreement, shared = self.runtime.agreement, self.runtime.shares_gpus
        return device_mesh(agreement.world, self.device.type, agreement.timeout, shared_gpu=shared)

    def split(self, extent: int) -> list[int]:
        """Per-rank sizes by DTensor's rule: 5 over 4 ranks is [2, 2, 1, 0]."""
        if extent < 0:
            raise ValueError(f"cannot split a negative extent, {extent}")
        return list(split(extent, self.size))

    def shard(self, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """This rank's part of a full tensor, as a view."""
        sizes = self.split(tensor.shape[dim])
        return tensor.narrow(dim, sum(sizes[: self.rank]), sizes[self.rank])

    def synchronize(self) -> None:
        """Waits for this rank's work, and raises if any of it failed."""
        self.runtime.transport.drain()
        self.runtime.agreement.raise_if_failed()

    def close(self) -> None:
        """Waits for this rank's work but for no other rank. Raises a failure not yet reported."""
        runtime, self._open_runtime = self._open_runtime, None
        if runtime is None:
            return
        del self.runtime
        atexit.unregister(self._close_at_exit)
        self._last_plan = runtime.last_plan
        try:
            runtime.close()
        finally:
            leaving.in_use.discard(runtime.transport)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: object
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._abandon()

    def _abandon(self) -> None:
        """Releases the other ranks, and this rank's own kernels if they wait for them."""
        if self._open_runtime is not None:
            self._open_runtime.agreement.poison(Cause.RAISED, self.rank)
            with contextlib.suppress(DistGemmError):
                self.close()

    def _close_at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # an uncaught exception is ending the process
            leaving.poison_all(Cause.RAISED)
            self._abandon()
        else:
            self.close()

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device={self.device})"


def check_group(group: object) -> None:
    if not isinstance(group, Group):
        raise TypeError(f"group must come from distgemm.init(), not be a {type(group).__name__}")


def refuse_invariance(group: Group, reason: str) -> None:
    """For what all ranks do alike, and that cannot keep the promise of an invariant group."""
    if group.invariant:
        raise ValueError(f"the group was made with invariant=True, but {reason}")


def group_with_id(number: int) -> Group:
    if (group := _groups.get(number)) is None:
        raise DistGemmError("the group of this operation no longer exists in this process")
    return group


def init(
    *,
    timeout: float = 300,
    device: str | torch.device | None = None,
    backend: str | None = None,
    transport: str = "auto",
    comm: "Intracomm | None" = None,
    process_group: "ProcessGroup | None" = None,
    invariant: bool = False,
) -> Group:
    """Joins the ranks that the launcher started, or those of `comm` or `process_group`.

    A rank takes the GPU of its index on the host unless `device` says otherwise, and makes it
    torch's current one. Every wait for another rank ends after `timeout` seconds. `backend` insists
    on "hopper", "ampere", "portable" or "cpu". GPUs use peer memory within a host if it works
    there, and NCCL otherwise; `transport` insists on "peer" or "nccl". `invariant` is the default
    of the group's operations.
    """
    check_flag("invariant", invariant)
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
    with contextlib.ExitStack() as undo:
        try:
            world = launch.connect(comm=comm, process_group=process_group, timeout=timeout)
            undo.callback(world.close)
            chosen, topology = _survey(world, device, backend, transport, timeout)
            agreement = Agreement(world, timeout, one_host=topology.one_host)
            undo.callback(agreement.poison, Cause.RAISED, world.rank)
            runtime = _connect(agreement, topology, chosen, backend)
        except launch.RanksAbsent as absence:
            raise PeerTimeout(f"init: {absence}") from None
        except launch.LaunchError as error:
            raise DistGemmError(f"init: {error}") from error
        undo.pop_all()
    return Group(runtime, invariant=invariant)


def _survey(
    world: launch.World,
    device: str | torch.device | None,
    backend: str | None,
    transport: str,
    timeout: float,
) -> tuple[torch.device, Topology]:
    """A rank with bad arguments still takes part, so that all of them raise."""
    placed = program_places_ranks(world, timeout)
    try:
        if backend is not None and backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
        if transport not in TRANSPORTS:
            raise ValueError(f"transport must be one of {', '.join(TRANSPORTS)}, not {transport!r}")
        chosen = choose_device(device, backend, None if placed else world.local_rank)
        if transport == "nccl" and chosen.type == "cpu":
            raise ValueError("transport 'nccl' needs GPUs, but this rank is on the CPU")
    except (ValueError, DistGemmError) as error:
        with contextlib.suppress(DistGemmError):
            Topology.discover(world, Site("", None, problem=str(error)), timeout)
        raise
    return chosen, Topology.discover(world, own_site(chosen, backend, transport), timeout)


def _connect(
    agreement: Agreement, topology: Topology, device: torch.device, backend: str | None
) -> Runtime:
    if device.type == "cpu":
        from ..comm.host import HostTransport

        host = HostTransport(agreement)
        try:
            check_link(host)
        except BaseException:
            host.close()
            raise
        return Runtime(host, CPU_LINK, "cpu", named=True)
    from . import verdicts
    from .connect import connect_gpus

    transport, link, network, remark = connect_gpus(agreement, topology, device)
    best = "hopper" if topology.all_hopper else "portable"
    runtime = Runtime(transport, link, backend or best, named=backend is not None, remark=remark)
    runtime.network, runtime.shares_gpus = network, topology.shares_gpus
    if backend is None and not topology.all_hopper:
        runtime.ampere_rows = verdicts.recall(transport, topology.gpus)
    return runtime
