"""Describes tensors to the kernels: as strided matrices, and as TMA tensor maps."""

import ctypes
from typing import Any

import torch
from cuda.bindings import driver as cu

from ..spec.dtypes import name_of
from ..spec.encoding import Encoding
from ..spec.epilogue import Epilogue
from . import arguments
from .driver import check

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


def describe(tensor: torch.Tensor) -> arguments.Matrix:
    """A tensor of up to three dimensions. A vector is one row that stands for every row."""
    size = tensor.element_size()
    batch_stride, row_stride, column_stride = (0, 0, *tensor.stride())[-3:]
    rows, columns = (1, *tensor.shape)[-2:]
    return arguments.Matrix(
        tensor.data_ptr(),
        row_stride * size,
        column_stride * size,
        batch_stride * size,
        rows,
        columns,
        arguments.FP8_TYPE if size == 1 else arguments.TYPES.index(name_of(tensor.dtype)),
    )


def tma_can_load(tensor: torch.Tensor) -> bool:
    """Whether TMA can address a matrix, or a batch of them, along its last dimension."""
    size = tensor.element_size()
    batches, rows, columns = (1, *tensor.shape)[-3:]
    batch_stride, row_stride, column_stride = (0, *tensor.stride())[-3:]
    return (
        tensor.data_ptr() % 16 == 0
        and (column_stride == 1 or columns == 1)
        and (rows == 1 or (row_stride * size % 16 == 0 and row_stride >= columns))
        and (batches == 1 or batch_stride * size % 16 == 0)
    )


def tma_can_store(tensor: torch.Tensor) -> bool:
    # Stores are only documented to clip at whole 16 bytes.
    return tma_can_load(tensor) and tensor.shape[-1] * tensor.element_size() % 16 == 0


class TensorMap:
    """A tensor map that lives in a kernel's argument or table."""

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
        encoded = check(
            cu.cuTensorMapEncodeTiled(
                _MAP_TYPES[size],
                3,
                matrix.data,
                [cu.cuuint64_t(extent) for extent in (matrix.columns, matrix.rows, batches)],
                [cu.cuuint64_t(stride) for stride in (row_stride, batch_stride)],
                [cu.cuuint32_t(extent) for extent in (box_row_bytes // size, box_rows, 1)],
                [cu.cuuint32_t(1)] * 3,
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                _SWIZZLES[box_row_bytes],
                _PROMOTIONS[reads_ahead],
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        ctypes.memmove(field, encoded.getPtr(), ctypes.sizeof(field))
        self._map = cu.CUtensorMap(_ptr=ctypes.addressof(field))
        self._address: int = matrix.data

    def point_at(self, address: int) -> None:
        if address != self._address:
            check(cu.cuTensorMapReplaceAddress(self._map, address))
            self._address = address


class EpilogueArgument:
    """A kernel's epilogue argument, for calls whose tensors differ only in address."""

    def __init__(self, field: arguments.Epilogue, example: Epilogue) -> None:
        self._field = field
        field.activation = arguments.ACTIVATIONS.index(example.activation)
        if example.c is not None:
            field.c = describe(example.c)
        for index, bias in enumerate(example.biases):
            if bias is not None:
                field.bias[index] = describe(bias)

    def update(self, epilogue: Epilogue) -> None:
        field = self._field
        field.alpha = epilogue.alpha
        if epilogue.amax is not None:
            field.amax = epilogue.amax.data_ptr()
        if epilogue.c is not None:
            field.beta, field.c.data = epilogue.beta, epilogue.c.data_ptr()
        for index, bias in enumerate(epilogue.biases):
            if bias is not None:
                field.bias[index].data = bias.data_ptr()


class EncodingArgument:
    """The same for what the GEMM kernel needs of an encoding."""

    def __init__(self, fields: arguments.GemmArguments, example: Encoding) -> None:
        self._fields = fields
        if example.a_scale is not None:
            fields.a_scale = describe(example.a_scale)
        sides = [*example.b_scales, *(blocks[..., 0] for blocks in example.compressed)]
        for index, side in enumerate(sides):
            fields.b_sides[index] = describe(side)
        self._a_scale, self._b_sides = fields.a_scale, list(fields.b_sides)

    def update(self, encoding: Encoding) -> None:
        if encoding.a_scale is not None:
            self._a_scale.data = encoding.a_scale.data_ptr()
        for field, side in zip(
            self._b_sides, encoding.b_scales or encoding.compressed, strict=False
        ):
            field.data = side.data_ptr()
        if encoding.offsets is not None:
            self._fields.offsets = encoding.offsets.data_ptr()
