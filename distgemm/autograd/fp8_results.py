"""Results in FP8: what `quantize` makes of the usual result, from the epilogue where it can be."""

from collections.abc import Mapping
from typing import Any

import torch

from ..gemms.quantization import quantize
from ..runtime.group import Group
from ..spec.activations import ACTIVATIONS
from ..spec.dtypes import FP8_DTYPES, is_fp8
from ..spec.quantized import Quantized
from ..spec.spec import Spec, having
from .dispatch import Tensors, apply


def wide_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a call's keywords, and returns them without the two that ask for an FP8 result."""
    others = dict(keywords)
    dtype, scaling = others.pop("out_dtype", None), others.pop("out_scaling", None)
    if not is_fp8(dtype):
        raise TypeError(f"out_scaling needs an out_dtype of {' or '.join(FP8_DTYPES)}, not {dtype}")
    if scaling is None:
        raise TypeError(f"out_dtype is {dtype}, which needs out_scaling='1x128'")
    if not isinstance(scaling, str) or scaling != "1x128":
        raise ValueError(f"out_scaling must be '1x128', not {scaling!r}")
    for name in ("out", "amax"):
        if others.get(name) is not None:
            raise ValueError(f"an FP8 result comes with its scales, and takes no {name}")
    return others


def refuse_gradients(spec: Spec, tensors: Tensors) -> None:
    for name, tensor in zip(spec.roles.split(","), tensors, strict=True):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{spec.operation}: {name} requires grad, but an FP8 result has no gradient; "
                "detach it, or call under torch.no_grad()"
            )


def apply_as(dtype: torch.dtype, spec: Spec, tensors: Tensors, group: Group | None) -> list[Any]:
    """Pre-activations, what was gathered, and the sum beside a norm stay wide."""
    if spec.eps is not None and not spec.invariant:
        summed, values, scale = apply(spec._replace(out_dtype=dtype), tensors, group)
        return [summed, Quantized(values, scale)]
    count = 1 if ACTIVATIONS[spec.activation].gated else len(having("b", spec, tensors)) or 1
    if count == 1 and not spec.invariant and _has_whole_rows(spec, tensors):
        values, scale, *others = apply(spec._replace(out_dtype=dtype), tensors, group)
        return [Quantized(values, scale), *others]
    results: list[Any] = [*apply(spec, tensors, group)]
    for index in range(count) if spec.eps is None else [1]:
        results[index] = quantize(results[index], "1x128", dtype=dtype)
    return results


def _has_whole_rows(spec: Spec, tensors: Tensors) -> bool:
    """Whether each launch completes whole rows of one matrix, as the kernel's epilogue needs."""
    a = tensors[0]
    if spec.sparse_shapes or spec.return_preactivations or a.dim() < 2:
        return False
    if spec.operation == "all_gather_gemm":
        return spec.gather == "a" and spec.dim not in (-1, a.dim() - 1)
    if spec.operation == "grouped_gemm":
        return (a.dim(), tensors[1].dim()) == (2, 3)
    return spec.operation == "gemm" and tensors[1].dim() == 2
