"""The element types that the operations take."""

import torch

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FP8_DTYPES = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_NAMES = {dtype: name for name, dtype in (DTYPES | FP8_DTYPES).items()}


def is_fp8(dtype: object) -> bool:
    return dtype is torch.float8_e4m3fn or dtype is torch.float8_e5m2


def is_supported(dtype: object) -> bool:
    """For any tensor of a call. Only `a` and `b` may be FP8 too."""
    return isinstance(dtype, torch.dtype) and dtype in _NAMES and not is_fp8(dtype)


def name_of(dtype: torch.dtype) -> str:
    return _NAMES[dtype]


def result_dtype(operand: torch.dtype) -> torch.dtype:
    """Unless the caller asks for another."""
    return torch.bfloat16 if is_fp8(operand) else operand
