"""GPUs of one NVLink or PCIe domain, which map each other's memory through VMM handles."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import torch

from ..cuda import arguments, round_kernels
from ..cuda.driver import CudaError, Device
from ..cuda.launch import Launch
from ..launch.descriptors import share_descriptor
from . import vmm
from .agreement import Agreement
from .device import flag_offset
from .link_check import confirm_arrival, describe_loss
from .mapped import ONES_BYTES, MappedTransport, copy_rows, raise_flags
from .transport import DATA_OFFSET

_PROBE_NANOSECONDS = 200_000_000
_BLOCKS_THAT_FILL_AN_SM = 32
_DELAY_BYTES = 1 << 22
_ROW_BYTES = 1 << 14
_MARK_BYTES = 64
_MARKS_BYTES = 1024  # for all that one rank leaves at another


class PeerTransport(MappedTransport):
    """It maps the rank's `neighbours`. If that is None, no rank maps any, or can be mapped."""

    name = "peer memory"

    def __init__(
        self, agreement: Agreement, gpu: Device, sms: int, neighbours: Sequence[int] | None
    ) -> None:
        super().__init__(agreement, gpu, sms)
        self._shares = neighbours is not None
        self._peers = {
            rank: vmm.Window(gpu, self.window.span, self.inbox_bytes) for rank in neighbours or ()
        }

    def connect(self) -> None:
        control = self.map_peers()
        if self.size > 1:
            with self._on_every_rank("a graph cannot copy to a peer"):
                self.copies_run_beside_kernels = self._copies_run_beside_a_kernel()
        self.install(control)

    def map_peers(self) -> arguments.Control:
        """Returns a control block that knows the neighbours, or raises on every rank."""
        self.reserve(0)
        self.ones = self.streams.upload(b"\1" * ONES_BYTES)
        if self._shares and self.size > 1:
            self._check_writes()
        control = self.new_control()
        for rank, window in self._peers.items():
            control.peers[rank] = window.base
            control.announcements[rank] = self.announcement_at(rank)
        return control

    @contextlib.contextmanager
    def _on_every_rank(self, failure: str) -> Iterator[None]:
        """Ends once every rank's work in the block has, and raises if a driver refused any."""
        problem = None
        try:
            yield
        except CudaError as error:
            problem = f"{failure}: {error}"
        self.drain()
        self.agreement.confirm(problem)

    def _check_writes(self) -> None:
        """Leaves a mark at each neighbour in each way that a round writes.

        Only hosts look for the marks, so no kernel waits on a link that may lose what it is sent.
        """
        stream, ones = self.gpu.stream(), self.ones.data_ptr()
        ways: dict[str, Callable[[int], None]] = {
            "a copy": lambda at: copy_rows(at, 0, ones, 0, 1, _MARK_BYTES, stream),
            "a 2-D copy": lambda at: self.copy_flag(at, stream),
            "a stream write": lambda at: raise_flags([at], stream),
            "a batch of stream writes": lambda at: raise_flags([at + 4, at], stream),
            "a kernel": self._store_by_kernel,
        }
        marks = self.memory[DATA_OFFSET:][: self.size * _MARKS_BYTES].view(self.size, -1)
        with self._on_every_rank("cannot clear its memory"):
            marks.zero_()
        with self._on_every_rank("cannot write to a peer"):
            for window in self._peers.values():
                for index, write in enumerate(ways.values()):
                    write(
                        window.base + DATA_OFFSET + self.rank * _MARKS_BYTES + index * _MARK_BYTES
                    )
        seen = marks.cpu()[:, ::_MARK_BYTES].tolist()
        losses = (
            describe_loss(rank, self.rank, way)
            for rank in self._peers
            for way, mark in zip(ways, seen[rank], strict=False)
            if mark != 1
        )
        confirm_arrival(self.agreement, next(losses, None))

    def _store_by_kernel(self, address: int) -> None:
        """One vector of ones, as a sum of one term."""
        ones = arguments.Sum(self.ones.data_ptr(), sources=1, rows=1, columns=8)
        ones.vectors_per_row = ones.pieces = ones.piece_vectors = 1
        result = arguments.Matrix(address, 16, 2, 0, 1, 8, arguments.TYPES.index("bfloat16"))
        launch = Launch(arguments.AddArguments(ones, arguments.Epilogue(alpha=1), result))
        launch.configure(round_kernels.load(self.gpu, "bfloat16").add, 1)()

    def maps(self, rank: int) -> bool:
        return rank == self.rank or rank in self._peers

    def base_of(self, rank: int) -> int:
        return self._peers.get(rank, self.window).base

    def _map(self, size: int) -> None:
        if not self._shares:
            super()._map(size)
            return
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
            shared = share_descriptor(
                self.agreement.world, own, self.agreement.timeout, self._peers
            )
            descriptors = {rank: file for rank, file in enumerate(shared) if file is not None}
            for descriptor in descriptors.values():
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
