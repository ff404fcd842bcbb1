"""A non-blocking NCCL communicator, so that no call into NCCL can outlast the group's timeout."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from nccl.bindings import nccl

from ..cuda.driver import Device
from ..errors import DistGemmError
from ..launch.world import RanksAbsent
from .agreement import Agreement
from .failure import UNKNOWN_RANK, Cause

_SECONDS_TO_LEAVE = 3


class Communicator:
    def __init__(self, agreement: Agreement, gpu: Device, max_ctas: int | None = None) -> None:
        self._agreement, self._gpu = agreement, gpu
        self._lock = threading.Lock()  # keeps the watchdog from freeing it under a call
        identifier, problem = b"", None
        try:
            nccl.get_version()
            identifier = bytes(nccl.get_unique_id()) if agreement.rank == 0 else b""
        except (RuntimeError, OSError, nccl.NCCLError) as error:
            problem = f"cannot start NCCL: {error}"
        agreement.confirm(problem)
        identifier = agreement.exchange(identifier)[0]
        config = nccl.Config()
        config.blocking = 0
        if max_ctas is not None:
            config.max_ctas, config.cga_cluster_size = max_ctas, 0
        with gpu.current():
            self._handle = nccl.comm_init_rank_scalable(
                agreement.size, agreement.rank, 1, bytearray(identifier), config.ptr
            )
        self._settle()

    @contextlib.contextmanager
    def calls(self) -> Iterator[object]:
        """Gives the handle for one group of NCCL calls, which are on their stream afterwards."""
        with self._lock:
            self._agreement.raise_if_failed()
            try:
                nccl.group_start()
                try:
                    yield self._handle
                finally:
                    nccl.group_end()
            except nccl.NCCLError as error:
                raise DistGemmError(f"NCCL failed: {error}") from error
            self._settle()

    def _settle(self) -> None:
        def pending() -> list[int]:
            status = nccl.comm_get_async_error(self._handle)
            if status not in (nccl.Result.Success, nccl.Result.InProgress):
                raise DistGemmError(
                    f"NCCL failed: {nccl.get_error_string(status)}. "
                    f"{nccl.get_last_error(self._handle)}"
                )
            return [self._agreement.rank] if status == nccl.Result.InProgress else []

        try:
            self._agreement.wait(pending)
        except RanksAbsent:
            self._agreement.poison(Cause.TIMED_OUT, UNKNOWN_RANK)
            self._agreement.raise_if_failed()

    def start_leaving(self, *, abort: bool) -> threading.Thread:
        with self._lock:
            handle, self._handle = self._handle, None

        def run() -> None:
            if handle is not None:
                with self._gpu.current(), contextlib.suppress(nccl.NCCLError):
                    (nccl.comm_abort if abort else nccl.comm_destroy)(handle)

        thread = threading.Thread(target=run, name="distgemm-nccl-leave", daemon=True)
        thread.start()
        return thread


def leave(communicators: Sequence[Communicator], *, abort: bool) -> None:
    """An abort releases NCCL's kernels. If leaving takes long, the communicators are leaked.

    All leave at once, because each waits for the GPU, where another's kernel may be stuck.
    """
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    for thread in [each.start_leaving(abort=abort) for each in communicators]:
        thread.join(deadline - time.monotonic())
