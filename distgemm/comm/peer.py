"""GPUs of one NVLink or PCIe domain, which map each other's memory through VMM handles."""

import contextlib
import os

import torch

from ..cuda import arguments, round_kernels
from ..cuda.driver import CudaError, Device
from ..cuda.launch import Launch
from ..launch.descriptors import share_descriptor
from . import vmm
from .agreement import Agreement
from .device import flag_offset
from .mapped import ONES_BYTES, MappedTransport, copy_rows, raise_flags
from .transport import DATA_OFFSET

_PROBE_NANOSECONDS = 200_000_000
_BLOCKS_THAT_FILL_AN_SM = 32
_DELAY_BYTES = 1 << 22
_ROW_BYTES = 1 << 14


class PeerTransport(MappedTransport):
    name = "peer memory"

    def __init__(self, agreement: Agreement, gpu: Device, sms: int) -> None:
        super().__init__(agreement, gpu, sms)
        self._peers = {
            rank: vmm.Window(gpu, self.window.span, self.inbox_bytes)
            for rank in range(self.size)
            if rank != self.rank
        }

    def connect(self) -> None:
        self.reserve(0)
        self.ones = self.streams.upload(b"\1" * ONES_BYTES)
        control = self.new_control()
        for rank, window in self._peers.items():
            control.peers[rank] = window.base
            control.announcements[rank] = self.announcement_at(rank)
        self.copies_run_beside_kernels = self.size == 1 or self._copies_run_beside_a_kernel()
        self.install(control)

    def base_of(self, rank: int) -> int:
        return self._peers.get(rank, self.window).base

    def _map(self, size: int) -> None:
        with contextlib.ExitStack() as stack:
            problem = own = None
            try:
                handle = stack.enter_context(vmm.allocate(self.gpu, size, shareable=True))
                self.window.extend(handle, size)
                own = vmm.export(handle)
                stack.callback(os.close, own)
            except CudaError as error:
                problem = str(error)
            self.agreement.confirm(problem)
            shared = share_descriptor(self.agreement.world, own, self.agreement.timeout)
            descriptors = [descriptor for descriptor in shared if descriptor is not None]
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            for rank, window in self._peers.items():
                try:
                    with vmm.adopt(descriptors[rank]) as handle:
                        window.extend(handle, size)
                except CudaError as error:
                    problem = f"cannot map the memory of rank {rank}: {error}"
            self.agreement.confirm(problem)

    def _unmap_beyond(self, size: int) -> None:
        for window in (self.window, *self._peers.values()):
            window.shrink_to(size)

    def _free(self) -> None:
        for window in self._peers.values():
            window.close()
        super()._free()

    def _copies_run_beside_a_kernel(self) -> bool:
        """CUDA promises neither that a graph's branches run together, nor that a copy needs no SM.

        So a kernel that fills the GPU, unless others share it, waits for a flag that follows every
        kind of copy to a peer. Its control block lies in that peer's memory, which is still unused.
        """
        streams, base = self.streams, self.base_of((self.rank + 1) % self.size) + DATA_OFFSET
        control = arguments.Control(size=1, timeout=_PROBE_NANOSECONDS)
        control.peers[0], control.failure = base, base + flag_offset(2)
        block = streams.upload(bytes(control) + bytes(16))
        table = streams.upload(bytes(arguments.Wait()))
        blocks = self.gpu.sms * _BLOCKS_THAT_FILL_AN_SM if self._sms == self.gpu.sms else 1
        flags = arguments.WaitArguments(base, table.data_ptr(), 1)
        wait = Launch(flags).configure(round_kernels.load(self.gpu, "bfloat16").wait, blocks)
        ballast = torch.empty(_DELAY_BYTES, dtype=torch.uint8, pin_memory=True)
        sink = torch.empty_like(ballast, device=self.device)

        def branches(stream: int) -> None:
            copy_rows(base, 0, block.data_ptr(), 0, 1, len(block), stream)
            streams.follow(streams.copies, stream)
            # This gives the kernel time to start.
            copy_rows(sink.data_ptr(), 0, ballast.data_ptr(), 0, 1, _DELAY_BYTES, streams.copies)
            source, target = self.window.base + DATA_OFFSET + _ROW_BYTES, base + 4 * _ROW_BYTES
            for width in (_ROW_BYTES, _ROW_BYTES // 2):
                copy_rows(target, _ROW_BYTES, source, _ROW_BYTES, 2, width, streams.copies)
            raise_flags([base + flag_offset(1)], streams.copies)
            self.copy_flag(base + flag_offset(0), streams.copies)
            with streams.using(stream):
                wait()
            streams.follow(stream, streams.copies)
            copy_rows(block.data_ptr(), 0, base, 0, 1, len(block), stream)

        graph = streams.record(branches)
        graph.replay(self.gpu.stream())
        gave_up = bool(block[arguments.Control.poisoned.offset].item())
        graph.destroy()
        return not gave_up
