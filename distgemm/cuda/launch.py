"""A kernel's launch, prepared once, so that each call only fills in its tensors' addresses."""

import ctypes
import threading
from typing import Any, Self

import torch
from cuda.bindings import driver as cu

from ..spec.activations import code_of
from ..spec.dtypes import name_of
from ..spec.epilogue import Epilogue
from ..spec.frame import Slots, locate, misalignment
from . import arguments
from .driver import SUCCESS, Kernel, check

_MAP_TYPES = {
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}
_ELEMENT_SIZES = (2, 2, 4, 1)  # by a Matrix's type
_SWIZZLES = {
    32: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_PROMOTIONS = {
    False: cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    True: cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}
_UNIT_STRIDES = [cu.cuuint32_t(1)] * 3


def describe(tensor: torch.Tensor) -> arguments.Matrix:
    """Without its address. A vector is one row that stands for every row."""
    size = tensor.itemsize
    batch_stride, row_stride, column_stride = (0, 0, *tensor.stride())[-3:]
    rows, columns = (1, *tensor.shape)[-2:]
    kind = arguments.FP8_TYPE if size == 1 else arguments.TYPES.index(name_of(tensor.dtype))
    strides = row_stride * size, column_stride * size, batch_stride * size
    return arguments.Matrix(0, *strides, rows, columns, kind)


def tma_can_load(tensor: torch.Tensor) -> bool:
    """Whether TMA can address a matrix, or a batch of them, along its last dimension."""
    size = tensor.itemsize
    batches, rows, columns = (1, *tensor.shape)[-3:]
    batch_stride, row_stride, column_stride = (0, *tensor.stride())[-3:]
    return (
        (column_stride == 1 or columns == 1)
        and (rows == 1 or (row_stride * size % 16 == 0 and row_stride >= columns))
        and (batches == 1 or batch_stride * size % 16 == 0)
        and misalignment(tensor) == 0
    )


def tma_can_store(tensor: torch.Tensor) -> bool:
    # Stores are only documented to clip at whole 16 bytes.
    return tma_can_load(tensor) and tensor.shape[-1] * tensor.itemsize % 16 == 0


def takes_a_copy(result: torch.Tensor, dtype: torch.dtype, epilogue: Epilogue) -> bool:
    """Whether totals of that type can go into the result as whole vectors, unchanged."""
    return epilogue.is_identity and result.dtype == dtype and tma_can_store(result)


class TensorMap:
    """A tensor map in a kernel's argument or table. It is encoded when it gets its address."""

    def __init__(
        self,
        field: Any,
        matrix: arguments.Matrix,
        batches: int,
        box_rows: int,
        box_row_bytes: int,
        *,
        reads_ahead: bool = True,
    ) -> None:
        """With `reads_ahead`, L2 fetches the next K block along with each one."""
        size = _ELEMENT_SIZES[matrix.type]
        # The stride of an extent of one is never used, but has to be legal.
        row_stride = matrix.row_stride if matrix.rows > 1 else -(-matrix.columns * size // 16) * 16
        batch_stride = matrix.batch_stride if batches > 1 else row_stride
        self.address: int | None = None
        self._field, self._type = field, _MAP_TYPES[size]
        self._map = cu.CUtensorMap(_ptr=ctypes.addressof(field))
        self._geometry = (
            [cu.cuuint64_t(extent) for extent in (matrix.columns, matrix.rows, batches)],
            [cu.cuuint64_t(row_stride), cu.cuuint64_t(batch_stride)],
            [cu.cuuint32_t(extent) for extent in (box_row_bytes // size, box_rows, 1)],
            _UNIT_STRIDES,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES[box_row_bytes],
            _PROMOTIONS[reads_ahead],
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    def point_at(self, address: int) -> None:
        if self.address is None:
            encoded = check(cu.cuTensorMapEncodeTiled(self._type, 3, address, *self._geometry))
            ctypes.memmove(self._field, encoded.getPtr(), ctypes.sizeof(self._field))
        elif (outcome := cu.cuTensorMapReplaceAddress(self._map, address))[0] is not SUCCESS:
            check(outcome)
        self.address = address


class Launch:
    """A step that launches a kernel on torch's current stream.

    Fill in its one argument, say where that points into tensors, and `configure` it.
    """

    def __init__(self, argument: ctypes.Structure) -> None:
        self.argument: Any = argument
        self._start = ctypes.addressof(argument)
        self._words = memoryview(argument).cast("B").cast("Q")
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[TensorMap, int, int]] = []
        self._parameters = ctypes.c_void_p(self._start)
        self._address = ctypes.addressof(self._parameters)
        self._lock = threading.Lock()  # the driver reads the argument without the GIL

    def point(self, structure: ctypes.Structure, field: str, tensor: torch.Tensor) -> None:
        """Makes a pointer, somewhere within the argument, follow a tensor."""
        place = ctypes.addressof(structure) + getattr(type(structure), field).offset
        word, (slot, offset) = (place - self._start) // 8, locate(tensor)
        if slot is None:
            self._words[word] = offset
        else:
            self._pointers.append((word, slot, offset))

    def place(self, matrix: arguments.Matrix, tensor: torch.Tensor) -> None:
        ctypes.memmove(ctypes.byref(matrix), ctypes.byref(describe(tensor)), ctypes.sizeof(matrix))
        self.point(matrix, "data", tensor)

    def map(self, tensor_map: TensorMap, tensor: torch.Tensor) -> None:
        slot, offset = locate(tensor)
        if slot is None:
            tensor_map.point_at(offset)
        else:
            self._maps.append((tensor_map, slot, offset))

    def place_epilogue(self, epilogue: Epilogue) -> None:
        field = self.argument.epilogue
        field.alpha, field.beta = epilogue.alpha, epilogue.beta
        field.activation = code_of(epilogue.activation)
        if epilogue.leaves:
            field.pairwise, field.rounds_total = True, epilogue.leaves.rounded
        if epilogue.c is not None:
            self.place(field.c, epilogue.c)
        if epilogue.amax is not None:
            self.point(field, "amax", epilogue.amax)
        for index, bias in enumerate(epilogue.biases):
            if bias is not None:
                self.place(field.bias[index], bias)

    def configure(self, kernel: Kernel, blocks: int, **options: Any) -> Self:
        """The options are those of `Kernel.configure`."""
        self._function, self._device = kernel.function, kernel.device
        self._config, self._stream = kernel.configure(blocks, **options), 0
        return self

    def __call__(self, slots: Slots = ()) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        self._lock.acquire()  # `with` is slower, and every launch comes here
        try:
            for word, slot, offset in self._pointers:
                self._words[word] = slots[slot].data_ptr() + offset
            for tensor_map, slot, offset in self._maps:
                if (address := slots[slot].data_ptr() + offset) != tensor_map.address:
                    tensor_map.point_at(address)
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            outcome = cu.cuLaunchKernelEx(self._config, self._function, self._address, 0)
        finally:
            self._lock.release()
        if outcome[0] is not SUCCESS:
            check(outcome)
