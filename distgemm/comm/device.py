"""What all GPU transports share: the control block, and the kernels around a round."""

import ctypes
from abc import abstractmethod
from collections.abc import Sequence

import torch
from cuda.bindings import driver as cu

from ..cuda import arguments, round_kernels
from ..cuda.driver import CudaError, Device, Kernel, Launch, capture_id, check
from ..cuda.matrices import EpilogueArgument, describe
from ..cuda.sm_limit import sms_within_limit
from ..cuda.streams import get_streams
from ..errors import DistGemmError
from ..schedules.program import Buffer, Program
from ..spec.dtypes import name_of
from ..spec.epilogue import Epilogue
from ..spec.scaled_rows import ScaledRows, Shard, copy_shard
from . import vmm
from .agreement import FAILURE_WORD, Agreement
from .transport import DATA_OFFSET, Round, Transport

_STAGED_BYTES_PER_BLOCK = round_kernels.THREADS * 16 * 4
_VECTORS_PER_PASS = 128  # of a warp over one layer of a sum, in kernels/sums.cuh
_PASSES_PER_PIECE = 8

# A user's graph can be replayed at any time, even after its group is closed.
_closed_but_captured: list["DeviceTransport"] = []


class DeviceTransport(Transport):
    """`sms` is this rank's share of a GPU, which other ranks may be using too."""

    gpu: Device

    def __init__(self, agreement: Agreement, gpu: Device, sms: int) -> None:
        super().__init__(agreement, torch.device("cuda", gpu.index))
        self.gpu, self._sms = gpu, sms
        self.streams = get_streams(gpu)
        self.captured: set[DeviceRound] = set()  # rounds that a graph refers to
        self.window = vmm.Window(gpu, torch.cuda.get_device_properties(gpu.index).total_memory)
        self._board = ctypes.addressof(ctypes.c_char.from_buffer(agreement.board))
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        check(cu.cuMemHostRegister(self._board, len(agreement.board), flags))

    @property
    def sms(self) -> int:
        return sms_within_limit(self._sms)

    @abstractmethod
    def connect(self) -> None:
        """All ranks call. `close` undoes it, however far it got."""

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
            self._map(size - self.capacity)
        except DistGemmError as error:
            self._unmap_beyond(self.capacity)
            self.agreement.raise_if_failed()
            raise DistGemmError(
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
        with self.gpu.current():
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
        self._fixed = False
        self._sms = transport.sms
        control = transport.window.base
        self.begin_arguments = arguments.BeginArguments(control, words=len(program.arrivals))
        self.finish_arguments = arguments.FinishArguments()
        self.finish_arguments.arrivals.control = control
        self._output_fields = list(self.finish_arguments.outputs)
        staged_bytes = program.staged.box.area * dtype.itemsize if program.staged else 0
        blocks = 1 + self._blocks(-(-staged_bytes // _STAGED_BYTES_PER_BLOCK))
        self._begin = self.launch_of(self.kernels.begin, blocks, self.begin_arguments)
        self.finish_with(1)

    def _blocks(self, wanted: int) -> int:
        # Blocks spread over all SMs, so more of them than a limit allows would break it.
        return min(wanted, 4 * self._sms if self._sms == self.transport.gpu.sms else self._sms)

    def launch_of(self, kernel: Kernel, blocks: int, argument: ctypes.Structure) -> Launch:
        gpu = self.transport.gpu
        overlaps = gpu.is_hopper and self._sms == gpu.sms
        return Launch(kernel, blocks, argument, overlaps_launch=overlaps)

    def finish_with(self, blocks: int) -> None:
        self._finish = self.launch_of(
            self.kernels.finish, self._blocks(blocks), self.finish_arguments
        )

    def upload(self, content: bytes | bytearray) -> int:
        """Puts a table on the device for as long as the round lives, and returns its address."""
        self.tables.append(self.transport.streams.upload(content))
        return self.tables[-1].data_ptr()

    def describe_sum(self, buffer: Buffer) -> arguments.Sum:
        size = self.dtype.itemsize
        piece_vectors = _VECTORS_PER_PASS * max(1, _PASSES_PER_PIECE // buffer.layers)
        return arguments.Sum(
            first_source=self.transport.window.base + DATA_OFFSET + buffer.offset * size,
            spacing=buffer.spacing * size,
            sources=buffer.layers,
            rows=buffer.box.rows,
            columns=buffer.box.columns,
            vectors_per_row=buffer.pitch * size // 16,
            pieces=-(-buffer.spacing * size // 16 // piece_vectors),
            piece_vectors=piece_vectors,
        )

    def add(self, buffer: Buffer, output: torch.Tensor, epilogue: Epilogue) -> None:
        fields = arguments.AddArguments(self.describe_sum(buffer), result=describe(output))
        EpilogueArgument(fields.epilogue, epilogue).update(epilogue)
        blocks = self._blocks(round_kernels.blocks_for(fields.sum.pieces))
        self.launch_of(self.kernels.add, blocks, fields)(self.stream)

    def fix_layouts(self, shard: Shard | None, outputs: Sequence[torch.Tensor]) -> bool:
        """Promises that every run has tensors like these. Says whether their addresses will do."""
        self._describe_outputs(outputs)
        self._fixed = shard is None or self._describe_shard(shard)
        return self._fixed

    def begin(self, call: int, shard: Shard | None) -> None:
        transport, fields = self.transport, self.begin_arguments
        self.stream = stream = transport.gpu.stream()
        self.capture = capture_id(stream)
        if self.capture is not None:
            transport.captured.add(self)
        transport.streams.take_turn(stream, self.capture)
        if shard is not None and self.program.staged is not None:
            if not (self._fixed or self._describe_shard(shard)):
                copy_shard(self.view(self.program.staged), shard)
            elif isinstance(shard, ScaledRows):
                fields.shard.data, fields.scales.data = (
                    shard.values.data_ptr(),
                    shard.scale.data_ptr(),
                )
            else:
                fields.shard.data = shard.data_ptr()
        fields.plan = call
        self._begin(stream)

    def _describe_shard(self, shard: Shard) -> bool:
        """Whether the first kernel, which copies whole 16 bytes, can stage it."""
        staged, fields = self.program.staged, self.begin_arguments
        assert staged is not None
        start = self.transport.window.base + DATA_OFFSET + staged.offset * self.dtype.itemsize
        values, lead = (
            (shard.values, shard.lead_bytes) if isinstance(shard, ScaledRows) else (shard, 0)
        )
        (rows, columns), (row_stride, column_stride) = values.shape, values.stride()
        size, pitch = values.itemsize, staged.buffer.pitch * self.dtype.itemsize
        fits = (
            column_stride == 1
            and (values.data_ptr() | start | (row_stride | columns) * size) % 16 == 0
        )
        fields.shard = arguments.Matrix(
            0, row_stride * size, 16, 0, rows * fits, columns * size // 16
        )
        fields.staged = arguments.Matrix(start + lead, pitch, 16)
        fields.staged_scales.rows = 0
        if isinstance(shard, ScaledRows):
            fields.scales, fields.rows_per_scale = (
                describe(shard.scale_rows()),
                shard.rows_per_scale,
            )
            count = fields.scales.columns
            fields.staged_scales = arguments.Matrix(start, pitch, 4, 0, rows * fits, count)
        return fits

    def _describe_outputs(self, outputs: Sequence[torch.Tensor]) -> None:
        for index in range(arguments.MAX_OUTPUTS):
            absent = index >= len(outputs)
            self.finish_arguments.outputs[index] = (
                arguments.Matrix() if absent else describe(outputs[index])
            )

    def finish(self, outputs: Sequence[torch.Tensor]) -> None:
        if self._fixed:
            for field, output in zip(self._output_fields, outputs, strict=False):
                field.data = output.data_ptr()
        else:
            self._describe_outputs(outputs)
        self._finish(self.stream)

    def release(self) -> None:
        if capture_id(self.stream) is None:
            self.transport.streams.delay_uploads(self.stream)  # they would reuse the tables' memory
        else:
            self.transport.captured.add(self)
