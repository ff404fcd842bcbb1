"""Makes FP8 operands and their scales."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from ..spec.dtypes import DTYPES, FP8_DTYPES, is_fp8, is_supported, result_dtype
from ..spec.encoding import SCALE_BLOCK, blocks_in
from ..spec.epilogue import Norm, rms_norm
from ..spec.frame import Frame
from ..spec.matrices import Matrices
from ..spec.quantized import Quantized

_SCALINGS = ("tensor", "row", "1x128", "128x128")
SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # so that zeros are not divided by zero


def quantize(
    tensor: torch.Tensor, scaling: str = "tensor", *, dtype: torch.dtype = torch.float8_e4m3fn
) -> Quantized:
    """Contiguous FP8 `values` and an fp32 `scale`, whose product is about `tensor`.

    There is a scale for the `"tensor"`, for each `"row"`, or for each `"1x128"` or `"128x128"`
    block of the last two dimensions. Pass the result as an `a`, or for an `[N, K]` weight, pass its
    `mT` as a `b`. No gradient flows back through it.
    """
    _check(tensor, scaling, dtype)
    tensor = tensor.detach()
    if tensor.is_cuda and scaling in ("row", "1x128") and not torch.compiler.is_compiling():
        from ..cuda import quantize as kernel

        if kernel.suits(tensor):  # activations, whose quantization every call pays for
            return kernel.quantize(tensor, dtype, blocked=scaling == "1x128")
    if scaling in ("tensor", "row"):
        within = list(range(tensor.dim())) if scaling == "tensor" else [-1]
        return quantize_by(tensor, largest_of(tensor, within), dtype)

    if scaling == "1x128":
        blocks = _in_blocks(tensor, -1)
        # The kernel reads one block's scales for many rows at once.
        scale = _scale(largest_of(blocks, [-1]).movedim(-2, 0), dtype).movedim(0, -2)
        values = _divide(blocks, scale, dtype).flatten(-2)
        return Quantized(_without_padding(values, tensor.shape), scale.squeeze(-1))
    blocks = _in_blocks(_in_blocks(tensor, -2), -1)
    scale = _scale(largest_of(blocks, [-3, -1]), dtype)
    values = _divide(blocks, scale, dtype).flatten(-2).flatten(-3, -2)
    return Quantized(_without_padding(values, tensor.shape), scale.squeeze((-3, -1)))


@contextlib.contextmanager
def quantized_afterwards(frame: Frame, matrices: Matrices) -> Iterator[Matrices]:
    """Gives a product with an FP8 result a wide one, and then adds the step that quantizes it."""
    (values,), epilogue = matrices.outputs, matrices.epilogue
    assert epilogue.out_scale is not None
    wide = frame.empty(values.shape, result_dtype(matrices.a.dtype))
    yield matrices._replace(outputs=[wide], epilogue=epilogue._replace(out_scale=None))
    frame.call(_quantize_into, wide, Quantized(values, epilogue.out_scale))


class QuantizedNorm(Norm):
    def apply(self, result: torch.Tensor) -> None:
        assert self.scale is not None
        _quantize_into(rms_norm(result, self.weight, self.eps), Quantized(self.output, self.scale))


def _quantize_into(matrix: torch.Tensor, target: Quantized) -> None:
    values, scales = target.values, target.scale.mT
    if matrix.is_cuda and values.is_contiguous() and scales.is_contiguous():
        from ..cuda import quantize as kernel

        if kernel.suits(matrix):
            kernel.launch(matrix, values, scales, blocked=True)
            return
    for part, source in zip(target, quantize(matrix, "1x128", dtype=values.dtype), strict=True):
        part.copy_(source)


def quantize_by(tensor: torch.Tensor, largest: torch.Tensor, dtype: torch.dtype) -> Quantized:
    """`largest` broadcasts with the tensor, and no magnitude in that exceeds it."""
    scale = _scale(largest, dtype)
    return Quantized(_divide(tensor, scale, dtype), scale)


def dequantize(rows: Quantized) -> torch.Tensor:
    """In fp32, from scales for the tensor, for each row, or for each 1x128 block."""
    values, scale = rows
    if scale.shape[-1] != 1:
        scale = scale.repeat_interleave(SCALE_BLOCK, -1)[..., : values.shape[-1]]
    return values.float() * scale


def _check(tensor: object, scaling: object, dtype: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"quantize takes a tensor, not {type(tensor).__name__}")
    if not is_supported(tensor.dtype):
        raise TypeError(f"cannot quantize dtype {tensor.dtype}; use one of {', '.join(DTYPES)}")
    if not is_fp8(dtype):
        raise TypeError(f"dtype is {dtype!r}; use one of {', '.join(FP8_DTYPES)}")
    if scaling not in _SCALINGS:
        choices = ", ".join(map(repr, _SCALINGS))
        raise ValueError(f"scaling must be one of {choices}, not {scaling!r}")
    if tensor.dim() < (2 if scaling == "128x128" else 1):
        raise ValueError(f"shape {tuple(tensor.shape)} has too few dimensions for {scaling=}")


def _in_blocks(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Splits a negative `dim` into blocks. It copies only if the last one is ragged."""
    count = blocks_in(tensor.shape[dim])
    if missing := count * SCALE_BLOCK - tensor.shape[dim]:
        tensor = F.pad(tensor, [0, 0] * (-1 - dim) + [0, missing])
    return torch.unflatten(tensor, dim, (count, SCALE_BLOCK))


def _without_padding(values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Inductor would fuse a slice with the division, and on a CPU then skip the ragged block."""
    if values.shape == shape:
        return values
    return values.as_strided(shape, values.stride()).contiguous()


def largest_of(tensor: torch.Tensor, dims: list[int]) -> torch.Tensor:
    if tensor.numel() == 0:  # torch has no maximum of nothing
        return tensor.sum(dims, keepdim=True)
    largest: torch.Tensor = torch.linalg.vector_norm(tensor, torch.inf, dims, keepdim=True)
    return largest


def _scale(largest: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous. Infinity and NaN stay, and so reach every product that they belong to."""
    wide = largest.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    # On a GPU torch would multiply by the reciprocal of a plain number, and so round differently.
    return wide.div_(wide.new_full((), torch.finfo(dtype).max)).clamp_min_(SMALLEST_SCALE)


def _divide(tensor: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """No quotient exceeds the largest FP8 value by enough to round past it."""
    if torch.compiler.is_compiling():
        return (tensor / scale).to(dtype).contiguous()
    # On a GPU this rounds as it stores, so the fp32 quotients never reach memory.
    return torch.div(tensor, scale, out=tensor.new_empty(tensor.shape, dtype=dtype))
