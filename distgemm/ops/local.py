"""`gemm`: one device."""

from typing import Any, Unpack

import torch

from ..cuda import sm_limit
from ..gemms.local import best_multiply, run_locally
from ..runtime.recent import Recent
from ..spec.work import Work
from .operands import Keywords, Operands, Shape, Weights, check_given
from .repeat import Repeat, fingerprint
from .results import Folding, Results

repeats: Recent[object, Repeat] = Recent(1024)


def gemm(
    a: torch.Tensor,
    b: Weights,
    *,
    return_preactivations: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    key = fingerprint(keywords, a, b, return_preactivations, sm_limit.current())
    if (repeat := repeats.get(key)) and (result := repeat(a, b, keywords)) is not None:
        return result

    operands = Operands(
        a, b, None, batched=True, return_preactivations=return_preactivations, **keywords
    )
    operands.check_depth()
    return run(key, operands, *_fold(operands))


def run(
    key: object,
    operands: Operands,
    leading: Shape,
    folding: Folding,
    a: torch.Tensor,
    bs: list[torch.Tensor],
) -> Any:
    """Multiplies the folded operands, and keeps a short cut under `key` if it can."""
    shapes = [(*leading, width) for width in operands.widths]
    check_given(operands.given, shapes)
    results = Results(operands, shapes, folding)
    multiply = best_multiply(operands.device, a.dtype, sm_limit.current())
    work = Work(a, bs, results.matrices, results.epilogue)
    launch = run_locally(multiply, work)
    if key and launch and (repeat := Repeat.of(launch, operands, results, work)):
        repeats.put(key, repeat)
    return operands.packer()(results.publish())


def _fold(operands: Operands) -> tuple[Shape, Folding, torch.Tensor, list[torch.Tensor]]:
    """The result's leading dimensions, and the operands as matrices or batches of them."""
    a, bs = operands.a, operands.bs
    if bs[0].dim() == 2:
        return tuple(a.shape[:-1]), Folding(), Folding().fold(a), bs
    folding = Folding(batched=True)
    if a.dim() < 2:
        raise ValueError("a must have at least two dimensions to multiply a batched b")
    try:
        batches = tuple(torch.broadcast_shapes(a.shape[:-2], bs[0].shape[:-2]))  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise ValueError(
            f"b has batch dimensions {tuple(bs[0].shape[:-2])}, which do not broadcast "
            f"with a's {tuple(a.shape[:-2])}"
        ) from None
    a_rows, *b_matrices = (folding.fold(t.expand(*batches, -1, -1)) for t in (a, *bs))
    if (encoding := operands.encoding).a_scale is not None:
        operands.encoding = encoding._replace(
            a_scale=encoding.a_scale.expand(*batches, -1, -1),  # the results fold it
            b_scales=tuple(folding.fold(t.expand(*batches, -1, -1)) for t in encoding.b_scales),
        )
    return (*batches, a.shape[-2]), folding, a_rows, b_matrices
