"""The local GEMM of the `portable` and `cpu` backends: cuBLAS or the CPU's BLAS, through torch."""

import itertools
from collections.abc import Sequence

import torch

from ..spec.encoding import SCALE_BLOCK, Encoding
from ..spec.epilogue import Epilogue
from ..spec.leaves import Leaves
from ..spec.sparse import expand
from . import exact


def multiply(
    a: torch.Tensor, bs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], epilogue: Epilogue
) -> None:
    """Every call names its `out`, which keeps autocast from changing the types."""
    encoding = epilogue.encoding
    if encoding.indexed:
        a, bs, encoding = _picked(a, bs, encoding)
    if encoding.compressed:
        bs = [expand(blocks, *b.shape) for blocks, b in zip(encoding.compressed, bs, strict=True)]
    scaled = encoding.a_scale is not None
    if a.is_cpu and not scaled:  # most CPUs are a hundred times slower in 16 bits
        a, bs = a.float(), [b.float() for b in bs]
    # A rank's share of an invariant sum must not go through the epilogue, which rounds a total.
    any_dtype = scaled or epilogue.leaves is not None
    direct = epilogue.is_identity and all(any_dtype or out.dtype == a.dtype for out in outputs)
    leading = outputs[0].shape[:-1]
    products = (
        outputs
        if direct
        else [a.new_empty((*leading, b.shape[-1]), dtype=torch.float32) for b in bs]
    )
    for index, (b, product) in enumerate(zip(bs, products, strict=True)):
        form = _product if encoding.offsets is None else _grouped_product
        form(a, b, product, encoding.of_panels([index]) if scaled else encoding, epilogue.leaves)
    if not direct:
        epilogue.apply(products, outputs)


def _picked(
    a: torch.Tensor, bs: Sequence[torch.Tensor], encoding: Encoding
) -> tuple[torch.Tensor, Sequence[torch.Tensor], Encoding]:
    """A library reads no rows by index, so it needs their copy."""
    assert encoding.indexed is not None
    operand, rows, indices = encoding.indexed
    if encoding.a_scale is not None:
        values = rows.view(torch.uint8).index_select(0, indices).view(rows.dtype)
        return values, bs, encoding._replace(a_scale=encoding.a_scale.index_select(0, indices))
    picked = rows.index_select(0, indices)
    if operand == "b":
        return a, [picked], encoding
    return picked if bs[0].dim() == 3 else picked.T, bs, encoding


def _grouped_product(
    a: torch.Tensor,
    b: torch.Tensor,
    output: torch.Tensor,
    encoding: Encoding,
    leaves: Leaves | None,
) -> None:
    """Unlike the kernel, this reads the offsets on the host, and so can refuse bad ones."""
    assert encoding.offsets is not None
    of_rows = b.dim() == 3
    extent = a.shape[0 if of_rows else 1]
    ends = [0, *encoding.offsets.tolist()]
    for group, (start, end) in enumerate(itertools.pairwise(ends)):
        if not start <= end <= extent:
            raise ValueError(
                f"offs[{group}] is {end}, but must lie between {start} and {extent}: offs holds "
                "the end of each group, which is the cumulative sum of their sizes"
            )
    for group, part in enumerate(itertools.starmap(slice, itertools.pairwise(ends))):
        if not of_rows:
            _product(a[:, part], b[part], output[group], encoding, leaves)
        elif part.stop > part.start:
            scales = tuple(scale[group] for scale in encoding.b_scales)
            own = encoding.within(part, slice(None))._replace(b_scales=scales)
            _product(a[part], b[group], output[part], own, leaves)
    if of_rows:
        output[ends[-1] :].zero_()


def _product(
    a: torch.Tensor,
    b: torch.Tensor,
    output: torch.Tensor,
    encoding: Encoding,
    leaves: Leaves | None,
) -> None:
    if a.shape[-1] == 0:
        output.zero_()
    elif leaves:
        output.copy_(exact.multiply(a, b, leaves))
    elif encoding.a_scale is not None:
        _scaled_product(
            a, b, output, encoding.a_scale, *encoding.b_scales, blocked=encoding.blocked
        )
    else:
        _plain_product(a, b, output)


def _plain_product(a: torch.Tensor, b: torch.Tensor, output: torch.Tensor) -> None:
    function = torch.bmm if output.dim() == 3 else torch.mm
    if output.dtype == a.dtype:
        function(a, b, out=output)
    else:
        function(a, b, out_dtype=output.dtype, out=output)


def _scaled_product(
    a: torch.Tensor,
    b: torch.Tensor,
    output: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    *,
    blocked: bool,
) -> None:
    if not blocked and _cublas_takes_fp8(a, b, output):
        if a_scale.stride(0) == b_scale.stride(1) == 0:
            a_scale, b_scale = a_scale[0, 0], b_scale[0, 0]
        torch._scaled_mm(a, b, _dense(a_scale), _dense(b_scale), out_dtype=output.dtype, out=output)
        return
    product = a.new_empty(output.shape, dtype=torch.float32)
    if blocked:
        (depth, width), block = b.shape[-2:], SCALE_BLOCK
        a_scale = a_scale.repeat_interleave(block, -1)[..., :depth]
        b_scale = b_scale.repeat_interleave(block, -2)
        if b_scale.shape[-1] != width:
            b_scale = b_scale.repeat_interleave(block, -1)
        _plain_product(a.float() * a_scale, b.float() * b_scale[..., :depth, :width], product)
    else:
        wide = torch.float32 if a.is_cpu else torch.float16  # which holds every FP8 value
        _plain_product(a.to(wide), b.to(wide), product)
        product.mul_(a_scale).mul_(b_scale)
    output.copy_(product)


def _dense(scale: torch.Tensor) -> torch.Tensor:
    if scale.is_contiguous() and scale.data_ptr() % 16 == 0 and all(scale.stride()):
        return scale
    return scale.new_empty(scale.shape).copy_(scale)


def _cublas_takes_fp8(a: torch.Tensor, b: torch.Tensor, output: torch.Tensor) -> bool:
    if a.is_cpu or output.dim() != 2 or torch.cuda.get_device_capability(a.device) < (8, 9):
        return False
    addresses = (tensor.data_ptr() for tensor in (a, b, output))
    return (
        b.dtype == torch.float8_e4m3fn
        and output.dtype == torch.bfloat16
        and output.is_contiguous()
        and a.stride(1) == b.stride(0) == 1
        and min(a.stride(0), b.stride(1)) >= a.shape[1]
        and all(n % 16 == 0 for n in (*b.shape, a.stride(0), b.stride(1), *addresses))
    )
