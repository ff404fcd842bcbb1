"""Casts a matrix and its transpose to FP8, as the three GEMMs of training need them.

Hopper multiplies FP8 only along rows, so a matrix that is summed over both ways is needed twice.
Several matrices can be cast as one. Each then starts at a whole block, with zeros in between.
"""

import itertools
import weakref
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import torch

from ..spec.encoding import SCALE_BLOCK, blocks_in
from ..spec.quantized import Quantized
from .quantization import SMALLEST_SCALE, dequantize, largest_of, quantize, quantize_by

Source = torch.Tensor | Quantized


class Format(NamedTuple):
    scaling: str  # "tensor", "1x128" or "128x128"
    dtype: torch.dtype = torch.float8_e4m3fn


class Casts(NamedTuple):
    """A side that was not asked for is None."""

    straight: Any
    transposed: Any


def empty(like: torch.Tensor, rows: int, columns: int, form: Format) -> Quantized:
    """With room for whole blocks behind it, so that TMA can load any number of tokens."""
    down, along = blocks_in(rows), blocks_in(columns)
    values = like.new_empty((down * SCALE_BLOCK, along * SCALE_BLOCK), dtype=form.dtype)
    if form.scaling == "1x128":
        scale = like.new_empty((along, down * SCALE_BLOCK), dtype=torch.float32).mT[:rows]
    else:
        shape = (1, 1) if form.scaling == "tensor" else (down, along)
        scale = like.new_empty(shape, dtype=torch.float32)
    return Quantized(values[:rows, :columns], scale)


def starts_of(extents: Sequence[int]) -> list[int]:
    """Where each of several matrices starts in their joint cast."""
    return [0, *itertools.accumulate(blocks_in(extent) * SCALE_BLOCK for extent in extents[:-1])]


def split(joint: Quantized, extents: Sequence[int], dim: int, scaling: str) -> list[Quantized]:
    """The part of a joint cast that belongs to each matrix."""
    if len(extents) == 1:
        return [joint]
    grain = 1 if scaling == "1x128" and dim == 0 else SCALE_BLOCK
    parts = []
    for start, extent in zip(starts_of(extents), extents, strict=True):
        scale = joint.scale
        if scaling != "tensor":
            scale = scale.narrow(dim, start // grain, blocks_in(extent, grain))
        parts.append(Quantized(joint.values.narrow(dim, start, extent), scale))
    return parts


def _values(source: Source) -> torch.Tensor:
    return source.values if isinstance(source, Quantized) else source


def _kernel(tensor: torch.Tensor) -> Any:
    if not tensor.is_cuda:
        return None
    from ..cuda import cast as kernel

    return kernel if kernel.suits(tensor) else None


def largest_in(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The matrices' largest magnitude, as an fp32 vector of one element."""
    if (kernel := _kernel(parts[0])) is None:
        return torch.cat([largest_of(part, [0, 1])[0].float() for part in parts]).amax(0, True)
    kernel.survey(parts, largest := parts[0].new_zeros(1, dtype=torch.float32), None)
    return largest


def cast(
    parts: Sequence[Any],
    dim: int,
    form: Format,
    sides: tuple[bool, bool],
    largest: torch.Tensor | None = None,
) -> Casts:
    """Of matrices that are joined along `dim`. `sides` asks for the whole and for its transpose.

    A part may already be quantized along its rows, to the same dtype. One scale for the tensor
    comes from `largest`, if that is given.
    """
    casts = _allocate(parts, dim, form, sides)
    if any(sides):
        if form.scaling == "tensor" and largest is None:
            largest = largest_in(parts)
        _fill(casts, parts, dim, form, largest)
    return casts


def _allocate(parts: Sequence[Source], dim: int, form: Format, sides: tuple[bool, bool]) -> Casts:
    first, extents = _values(parts[0]), [_values(part).shape[dim] for part in parts]
    shape = list(first.shape)
    shape[dim] = starts_of(extents)[-1] + extents[-1]
    rows, columns = shape
    return Casts(
        empty(first, rows, columns, form) if sides[0] else None,
        empty(first, columns, rows, form) if sides[1] else None,
    )


def _fill(
    casts: Casts,
    parts: Sequence[Source],
    dim: int,
    form: Format,
    largest: torch.Tensor | None,
    fingerprints: Sequence[torch.Tensor] = (),
) -> None:
    matrices = [*map(_values, parts)]
    extents = [matrix.shape[dim] for matrix in matrices]
    kernel = _kernel(matrices[0]) if any(matrix.numel() for matrix in matrices) else None
    windows = [
        [None] * len(parts) if joint is None else split(joint, extents, dim ^ side, form.scaling)
        for side, joint in enumerate(casts)
    ]
    if kernel is None and len(parts) > 1:
        for joint in filter(None, casts):
            joint.values.zero_()
            joint.scale.fill_(SMALLEST_SCALE)
    for part, *targets in zip(parts, *windows, strict=True):
        if kernel is None:
            _cast_by_torch(part, targets, form, largest)
        else:
            kernel.cast(part, targets, form.scaling, largest, fingerprints)


def _cast_by_torch(
    source: Source, targets: Sequence[Quantized | None], form: Format, largest: torch.Tensor | None
) -> None:
    wide = dequantize(source) if isinstance(source, Quantized) else source
    for matrix, target in zip((wide, wide.mT), targets, strict=True):
        if target is None:
            continue
        if form.scaling == "tensor":
            assert largest is not None
            values, scale = quantize_by(matrix, largest, form.dtype)
        else:
            values, scale = quantize(matrix, form.scaling, dtype=form.dtype)
        target.values.copy_(values)
        target.scale.copy_(scale)


class _Kept:
    """The casts of some weights, and a hash of the values that they were made from."""

    def __init__(self, weights: Sequence[torch.Tensor], form: Format) -> None:
        with torch.inference_mode(False):  # training may follow an evaluation
            self.casts = _allocate(weights, 0, form, (True, True))
            self.fingerprint = weights[0].new_zeros(1, dtype=torch.int64)
        self.addresses: list[int] = []

    def refresh(self, weights: Sequence[torch.Tensor], form: Format) -> None:
        """On a GPU the kernels compare the hashes, so a graph's replay does too."""
        if (kernel := _kernel(weights[0])) is None:
            fingerprint = _hash_on_host(weights)
            if not (self.addresses and torch.equal(fingerprint, self.fingerprint)):
                largest = largest_in(weights) if form.scaling == "tensor" else None
                _fill(self.casts, weights, 0, form, largest)
        else:
            found = weights[0].new_zeros(2, dtype=torch.int64)
            fingerprint, largest = found[:1], found.view(torch.float32)[2:3]
            kernel.survey(weights, largest, fingerprint)
            known = (fingerprint, self.fingerprint) if self.addresses else ()
            _fill(self.casts, weights, 0, form, largest, known)
        self.fingerprint.copy_(fingerprint)
        self.addresses = [weight.data_ptr() for weight in weights]


def _hash_on_host(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    digest = blake2b(digest_size=8)
    for weight in weights:
        if weight.numel():
            digest.update(weight.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.int64)


# By the first weight's storage, so that casts live as long as it does, as a graph needs them to.
_KEPT = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, _Kept]]()


def cast_weights(
    weights: Sequence[torch.Tensor], form: Format, *, transposed: bool, keeps: bool
) -> Quantized:
    """One side of the joint cast of `[N, K]` weights. With `keeps`, only new values are cast.

    No version counter sees a write through `.data` or by a graph's replay, so the forward pass
    compares the values' hash. The backward pass takes the transpose that was cast with them.
    """
    first, kept = weights[0], None
    if keeps and (first.is_cpu or _kernel(first) is not None):
        entries = _KEPT.setdefault(first.untyped_storage(), {})
        key = form, first.storage_offset(), *[(weight.shape, weight.dtype) for weight in weights]
        kept = entries.get(key)
        if transposed:
            if kept is not None and kept.addresses != [weight.data_ptr() for weight in weights]:
                kept = None
        elif kept is not None:
            kept.refresh(weights, form)
        # A graph's other tensors may share the memory that its capture allocates.
        elif not (first.is_cuda and torch.cuda.is_current_stream_capturing()):
            (kept := _Kept(weights, form)).refresh(weights, form)
            entries[key] = kept
    casts = cast(weights, 0, form, (not transposed, transposed)) if kept is None else kept.casts
    side: Quantized = casts[transposed]
    return side
