"""What all GPU transports share: the control block, and the kernels around a round."""

import contextlib
import ctypes
from abc import abstractmethod
from collections.abc import Sequence

import torch
from cuda.bindings import driver as cu

from ..cuda import arguments, round_kernels, sm_limit
from ..cuda.driver import CudaError, Device, Kernel, capture_id, check
from ..cuda.launch import Launch
from ..cuda.streams import get_streams
from ..errors import DistGemmError
from ..schedules.program import Program
from ..spec.dtypes import name_of
from ..spec.frame import Frame, Slots, misalignment
from ..spec.scaled_rows import ScaledRows, Shard, copy_shard
from . import vmm
from .agreement import FAILURE_WORD, Agreement, RankError
from .transport import DATA_OFFSET, Round, Transport

_STAGED_BYTES_PER_BLOCK = round_kernels.THREADS * 16 * 4

# A user's graph can be replayed at any time, even after its group is closed.
_closed_but_captured: list["DeviceTransport"] = []


class DeviceTransport(Transport):
    """`sms` is this rank's share of a GPU, which other ranks may be using too."""

    gpu: Device

    def __init__(self, agreement: Agreement, gpu: Device, sms: int) -> None:
        super().__init__(agreement, torch.device("cuda", gpu.index))
        self.gpu, self._sms = gpu, sms
        self.streams = get_streams(gpu)
        self.turn = self.streams.turn
        self.captured: set[object] = set()  # what a graph refers to
        span = torch.cuda.get_device_properties(gpu.index).total_memory
        self.window = vmm.Window(gpu, span, self.inbox_bytes)
        self._board = ctypes.addressof(ctypes.c_char.from_buffer(agreement.board))
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        check(cu.cuMemHostRegister(self._board, len(agreement.board), flags))

    @property
    def sms(self) -> int:
        return min(self._sms, sm_limit.limit or self._sms)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return self.gpu.current()

    @abstractmethod
    def connect(self) -> None:
        """All ranks call. `close` undoes it, however far it got."""

    def take_turn(self, round: object) -> tuple[int, int | None]:
        """Orders a round after the last, on whichever stream. Returns its stream and capture."""
        stream = self.gpu.stream()
        if (capture := capture_id(stream)) is not None:
            self.captured.add(round)
        if self.streams.last.get(capture) != stream:
            self.streams.take_turn(stream, capture)
        return stream, capture

    def board_word(self, index: int) -> int:
        return int(check(cu.cuMemHostGetDevicePointer(self._board, 0))) + 8 * index

    def new_control(self) -> arguments.Control:
        """A control block that knows no peers."""
        control = arguments.Control(rank=self.rank, size=self.size)
        control.timeout = int(min(self.agreement.timeout, 1e9) * 1e9)
        control.failure = self.board_word(FAILURE_WORD)
        control.peers[self.rank] = self.window.base
        return control

    def install(self, control: arguments.Control) -> None:
        self.memory[: ctypes.sizeof(control)] = self.streams.upload(bytes(control))
        self.drain()
        self.agreement.confirm(None)  # nobody may announce a round into a block being written

    def _grow(self, needed: int) -> None:
        if self.is_capturing():
            raise DistGemmError(
                "the group's memory cannot grow during graph capture; "
                "make this call once before capturing it"
            )
        size = -(-needed // vmm.GRANULARITY) * vmm.GRANULARITY
        try:
            self._map(size - self.window.mapped)
        except DistGemmError as error:
            self._unmap_beyond(self.capacity)
            if not isinstance(error, RankError):  # the group has failed
                raise
            raise RankError(
                f"this call needs {size:,} bytes of shared GPU memory on each rank ({error})"
            ) from None
        self.memory, self.capacity = self.window.tensor(), size

    def _map(self, size: int) -> None:
        """Adds to every rank's memory, or raises on every rank."""
        problem = None
        try:
            with vmm.allocate(self.gpu, size, shareable=False) as handle:
                self.window.extend(handle, size)
        except CudaError as error:
            problem = str(error)
        self.agreement.confirm(problem)

    def _unmap_beyond(self, size: int) -> None:
        self.window.shrink_to(size)

    @abstractmethod
    def open(self, program: Program, dtype: torch.dtype) -> "DeviceRound": ...

    def is_capturing(self) -> bool:
        return capture_id(self.gpu.stream()) is not None

    def drain(self) -> None:
        torch.cuda.synchronize(self.device)

    def close(self) -> None:
        if self.captured:
            _closed_but_captured.append(self)
        else:
            self._free()

    def _free(self) -> None:
        self.memory = torch.empty(0)
        self.window.close()
        check(cu.cuMemHostUnregister(self._board))


def flag_offset(flag: int | None) -> int:
    assert flag is not None
    return ctypes.sizeof(arguments.Control) + 4 * flag


class DeviceRound(Round):
    transport: DeviceTransport

    def __init__(self, transport: DeviceTransport, program: Program, dtype: torch.dtype) -> None:
        super().__init__(transport, program, dtype)
        self.kernels = round_kernels.load(transport.gpu, name_of(dtype))
        self.tables: list[torch.Tensor] = []
        self.stream = 0
        self.capture: int | None = None
        self.words = len(program.template.arrivals)  # that `begin` clears: flags, then counters
        self._sms = transport.sms
        # A fused kernel hands it the sums that are left, before `finish` configures it.
        self.last_kernel, self.last_blocks = Launch(arguments.FinishArguments()), 1
        self.last_kernel.argument.arrivals.control = transport.window.base

    def configured(self, launch: Launch, kernel: Kernel, blocks: int, spare: int = 0) -> Launch:
        """Blocks spread over all SMs, so more of them than a limit allows would break it."""
        gpu = self.transport.gpu
        alone = self._sms == gpu.sms
        blocks = spare + min(blocks, 4 * self._sms if alone else self._sms)
        return launch.configure(kernel, blocks, overlaps_launch=gpu.is_hopper and alone)

    def upload(self, content: bytes | bytearray) -> int:
        """Puts a table on the device for as long as the round lives, and returns its address."""
        self.tables.append(self.transport.streams.upload(content))
        return self.tables[-1].data_ptr()

    def take_turn(self, _: Slots) -> None:
        self.stream, self.capture = self.transport.take_turn(self)

    def begin(self, frame: Frame, shard: Shard | None) -> None:
        agreement, staged = self.transport.agreement, self.program.staged
        fields = arguments.BeginArguments(self.transport.window.base, words=self.words)
        launch, blocks = Launch(fields), 0
        frame.add(self.take_turn)
        if shard is not None and staged is not None:
            if self._stage_by_kernel(launch, shard):
                blocks = -(-staged.box.area * self.dtype.itemsize // _STAGED_BYTES_PER_BLOCK)
            else:
                copy_shard(frame, self.view(staged), shard)
        self.configured(launch, self.kernels.begin, blocks, spare=1)

        def meet(slots: Slots) -> None:
            fields.plan = agreement.call
            launch(slots)

        frame.add(meet)

    def _stage_by_kernel(self, launch: Launch, shard: Shard) -> bool:
        """Whether the first kernel, which copies whole 16 bytes, can."""
        staged, fields = self.program.staged, launch.argument
        assert staged is not None
        start = self.transport.window.base + DATA_OFFSET + staged.offset * self.dtype.itemsize
        values = shard.values if isinstance(shard, ScaledRows) else shard
        (rows, columns), (row_stride, column_stride) = values.shape, values.stride()
        size, pitch = values.itemsize, staged.buffer.pitch * self.dtype.itemsize
        if (
            column_stride != 1
            or (misalignment(values) | start | (row_stride | columns) * size) % 16
        ):
            return False
        fields.shard = arguments.Matrix(0, row_stride * size, 16, 0, rows, columns * size // 16)
        fields.staged = arguments.Matrix(start, pitch, 16)
        launch.point(fields.shard, "data", values)
        if isinstance(shard, ScaledRows):
            launch.place(fields.scales, shard.scale_rows())
            fields.staged.data += shard.lead_bytes
            fields.staged_scales = arguments.Matrix(start, pitch, 4, 0, rows, fields.scales.columns)
            fields.rows_per_scale = shard.rows_per_scale
        return True

    def finish(self, frame: Frame, outputs: Sequence[torch.Tensor]) -> None:
        launch = self.last_kernel
        for index, output in enumerate(outputs):
            launch.place(launch.argument.outputs[index], output)
        frame.add(self.configured(launch, self.kernels.finish, self.last_blocks))

    def release(self) -> None:
        if not self.tables:
            return
        if capture_id(self.stream) is None:
            self.transport.streams.delay_uploads(self.stream)  # they would reuse the tables' memory
        else:
            self.transport.captured.add(self)
