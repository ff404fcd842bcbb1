"""`grouped_gemm`: many products in one launch, whose sizes stay on the device."""

from typing import Any, Unpack

import torch

from ..cuda import sm_limit
from . import local
from .operands import Keywords, Operands, Tensors
from .repeat import fingerprint
from .results import Folding


def grouped_gemm(
    a: torch.Tensor,
    b: Tensors,
    *,
    offs: torch.Tensor | None = None,
    return_preactivations: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    given = {**keywords, "offs": offs}
    key = fingerprint(given, a, b, return_preactivations, sm_limit.current())
    if (repeat := local.repeats.get(key)) and (result := repeat(a, b, given)) is not None:
        return result

    operands = Operands(
        a, b, None, batched=True, return_preactivations=return_preactivations, **keywords
    )
    check_grouping(operands, offs)
    if offs is None:
        return local.gemm(a, b, return_preactivations=return_preactivations, **keywords)
    if a.dim() == 3:
        return _over_columns(operands, offs, keywords)
    operands.encoding = operands.encoding._replace(offsets=offs.contiguous())
    operands.sides.append(offs)
    of_rows = operands.bs[0].dim() == 3
    leading = (len(a),) if of_rows else (len(offs), len(a))
    return local.run(key, operands, leading, Folding(batched=not of_rows), operands.a, operands.bs)


def check_grouping(operands: Operands, offs: object) -> None:
    a, b = operands.a, operands.bs[0]
    if operands.encoding.compressed:
        raise TypeError("grouped_gemm takes no sparse b")
    if operands.biases or any(name == "c" for name, _, _ in operands.given):
        raise ValueError("grouped_gemm takes no bias or c")
    if not {a.dim(), b.dim()} <= {2, 3}:
        raise ValueError(f"a and b must have 2 or 3 dimensions, not {a.dim()} and {b.dim()}")
    operands.check_depth()
    if a.dim() == b.dim() == 3:
        if offs is not None or len(a) != len(b):
            raise ValueError("a and b with 3 dimensions take no offs, and need as many groups")
        return
    if not isinstance(offs, torch.Tensor) or offs.dtype != torch.int32 or offs.dim() != 1:
        raise TypeError("offs must be a vector of int32, with the end of each group")
    if offs.device != a.device:
        raise ValueError(f"offs is on {offs.device}, but the call runs on {a.device}")
    name, stack = ("a", a) if a.dim() == 3 else ("b", b)
    if len(offs) == 0 or (stack.dim() == 3 and len(stack) != len(offs)):
        needed = f"{len(stack)}, like {name}" if stack.dim() == 3 and len(stack) else "at least one"
        raise ValueError(f"offs has {len(offs)} groups, but needs {needed}")
    if b.dim() == 2 and (operands.b_is_list or operands.encoding.a_scale is not None):
        raise ValueError("FP8 and lists of b need groups of rows: a [M, K] and b [groups, K, N]")


def _over_columns(operands: Operands, offs: torch.Tensor, keywords: Keywords) -> torch.Tensor:
    """Groups of columns are groups of rows in the transposed product."""
    a, b = operands.a, operands.bs[0]
    shape = (a.shape[1], b.shape[1])
    out = operands.outs[0] if operands.outs else a.new_empty(shape, dtype=operands.out_dtype)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have shape {shape}")
    others: Keywords = {**keywords, "out": None, "out_dtype": out.dtype}
    return out.copy_(grouped_gemm(b.mT, a.mT, offs=offs, **others).mT)
