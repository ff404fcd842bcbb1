"""Ranks that find each other through MPI. Importing this module does not start MPI."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .environment import Placement, placement
from .polling import PollingWorld, attempts
from .world import LaunchError

if TYPE_CHECKING:
    from mpi4py import MPI

# The roll call travels on the caller's communicator. Every MPI allows tags up to 32767.
_TAG = 32749
_LEAST_STARTUP_TIMEOUT = 120.0

# MPI may use an unfinished request's buffer at any later time, so such requests are kept for ever.
_abandoned: list[MPI.Request] = []


class MpiWorld(PollingWorld):
    """The ranks of `comm`, or of the whole job if that is None."""

    def __init__(self, comm: MPI.Intracomm | None, timeout: float) -> None:
        start_mpi(max(timeout, _LEAST_STARTUP_TIMEOUT))
        from mpi4py import MPI

        _check_launcher_agrees()
        comm = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise ValueError(f"comm must be an mpi4py intracommunicator of this rank, not {comm!r}")

        self.launcher = "mpi"
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.job_rank = MPI.COMM_WORLD.Get_rank()
        self._mpi = MPI
        self._any_thread = MPI.Query_thread() >= MPI.THREAD_SERIALIZED
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._comm = comm
        # Idup could not say who is missing, so first see that all are here.
        self._call_roll(MPI.COMM_WORLD.Get_size(), timeout)
        if self.size == MPI.COMM_WORLD.Get_size():
            _unlink_mpichs_segments()
        self._comm, request = comm.Idup()
        if not any(request.Test() for _ in attempts(timeout)):
            _abandoned.append(request)
            raise LaunchError(f"the ranks did not duplicate the communicator within {timeout:g} s")

    def _gather(self, payload: bytes, timeout: float) -> dict[int, bytes]:
        if not self._may_call_mpi():
            raise LaunchError(
                "MPI is finalised, or was started below MPI_THREAD_SERIALIZED by another thread"
            )
        # Point to point, because a collective that is late does not tell whom it waits for.
        sends = [self._comm.Isend(payload, peer, _TAG) for peer in self._peers]
        arrived = {self.rank: payload}
        receives: dict[int, tuple[MPI.Request, bytearray]] = {}
        status = self._mpi.Status()
        try:
            for _ in attempts(timeout):
                for peer in self._peers:
                    if peer not in receives and (message := self._comm.Improbe(peer, _TAG, status)):
                        # A matched message may still need its sender, so this must not block.
                        received = bytearray(status.Get_count())
                        receives[peer] = message.Irecv(received), received
                    if peer in receives and peer not in arrived and receives[peer][0].Test():
                        arrived[peer] = bytes(receives[peer][1])
                if len(arrived) == self.size and self._mpi.Request.Testall(sends):
                    return arrived
            for peer, send in zip(self._peers, sends, strict=True):
                if not send.Test():
                    arrived.pop(peer, None)
            return arrived
        finally:
            _abandoned.extend(send for send in sends if send)
            _abandoned.extend(receive for receive, _ in receives.values() if receive)

    def close(self) -> None:
        # Freeing is local in Open MPI and MPICH. After a failure the communicator is leaked, or
        # late messages could reach a new one that reuses its context.
        if not self._closed and not self._out_of_step and self._may_call_mpi():
            self._comm.Free()
        super().close()

    def _may_call_mpi(self) -> bool:
        return not self._mpi.Is_finalized() and (self._any_thread or self._mpi.Is_thread_main())


def mpi_is_running() -> bool:
    """Whether the program itself has started MPI, with more than one rank."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return False
    return bool(mpi.COMM_WORLD.Get_size() > 1)


@atexit.register
def _discard_missed_roll_calls() -> None:
    """MPICH's MPI_Finalize fails on unread messages, and leaves the other ranks waiting in it."""
    if mpi_is_running():
        from mpi4py import MPI

        status = MPI.Status()
        # A probe may only fetch a message from the network for a later probe to find.
        for _ in range(100):
            while message := MPI.COMM_WORLD.Improbe(MPI.ANY_SOURCE, _TAG, status):
                message.Recv(bytearray(status.Get_count()))


def _unlink_mpichs_segments() -> None:
    """MPICH removes them only in MPI_Finalize. Once every rank has them, they need no name."""
    with contextlib.suppress(OSError):
        mappings = Path("/proc/self/maps").read_text(errors="replace")
        for name in re.findall(r" (/dev/shm/mpich_\w+)$", mappings, re.MULTILINE):
            Path(name).unlink(missing_ok=True)


def start_mpi(timeout: float = _LEAST_STARTUP_TIMEOUT) -> None:
    """Initialise MPI unless it runs. The process exits if the others do not follow in time."""
    _load_mpi()
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise LaunchError("MPI has been finalised, and cannot start again in this process")
    if MPI.Is_initialized():
        return
    place = placement()
    under_open_mpi = place is not None and place.size_variable.startswith("OMPI_")
    if place is not None and under_open_mpi and MPI.get_vendor()[0] == "MPICH":
        # MPICH would end the process in MPI_Init, with a message that does not say why.
        raise _mismatch(place, "MPI cannot join them")
    # MPI_Init waits for every rank while holding the GIL and cannot be interrupted.
    # faulthandler's timer needs no GIL: it shows where we are, and exits.
    faulthandler.dump_traceback_later(min(timeout, 1e6), exit=True, file=2)
    try:
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _load_mpi() -> None:
    """Import mpi4py so that it leaves starting MPI to us, but still finalises it at exit."""
    if "mpi4py.MPI" in sys.modules:
        return
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        if mpi4py.rc.finalize is None:
            mpi4py.rc.finalize = True
        import mpi4py.MPI
    except (ImportError, RuntimeError) as error:
        raise LaunchError(
            "an MPI launcher started this process, but mpi4py cannot load an MPI library "
            f"({str(error).splitlines()[0]}). Set MPI4PY_LIBMPI to the launcher's libmpi, "
            "or start the ranks with torchrun."
        ) from error


def _check_launcher_agrees() -> None:
    """Under a foreign launcher, MPI quietly makes each process a job of its own."""
    from mpi4py import MPI

    place, size = placement(), MPI.COMM_WORLD.Get_size()
    if place is not None and place.launcher == "mpi" and place.size != size:
        raise _mismatch(place, f"MPI reports {size}")


def _mismatch(place: Placement, symptom: str) -> LaunchError:
    from mpi4py import MPI

    library = " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())
    return LaunchError(
        f"the launcher started {place.size} ranks ({place.size_variable}={place.size}), but "
        f"{symptom}: mpi4py loaded {library}, which does not match the launcher. "
        "Use `distgemm run` or that library's own mpiexec, set MPI4PY_LIBMPI to the "
        "launcher's libmpi, or give srun the right --mpi option."
    )
