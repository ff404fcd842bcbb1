"""A layer's weight in FP8, and the form that it takes in a `state_dict`.

That form is Hugging Face's: the values under the weight's key, and beside them `..._scale_inv`.
Along each dimension the scales have one entry, one for each block, or one for each element.
"""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.placement_types import _StridedShard

from .. import functional
from ..gemms.quantization import largest_of, quantize, quantize_by
from ..spec.dtypes import is_fp8
from ..spec.encoding import SCALE_BLOCK, blocks_in
from .parameters import Loader, own_part, own_spans, shell, whole_of, wrap

if TYPE_CHECKING:
    from .forward import Layout

SCALE_SUFFIX = "_scale_inv"
E4M3 = torch.float8_e4m3fn
_ALL = 1 << 62  # the grain of a scale that spans its whole dimension
_log = logging.getLogger("distgemm")


class Fp8Weight(nn.Module):
    """Takes the place of a weight's parameter.

    `values` and `scale` are this rank's part of what is saved. `b` and `b_scale` are views of
    them, as the operations take. Blocks start where a rank's features do. If that is not where the
    whole weight's blocks would, the scales are repeated for each element of that dimension.
    """

    values: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        wide: DTensor,
        scaling: str,
        layout: "Layout",
        device: torch.device,
        *,
        is_transposed: bool,
    ) -> None:
        """`load` fills it."""
        super().__init__()
        self.scaling, self._is_transposed = scaling, is_transposed
        self._loader, self._own_rows = Loader(layout.group), layout.own_rows
        mesh, placement = wide.device_mesh, wide.placements[0]
        self.like = wrap(torch.empty(wide._local_tensor.shape, dtype=E4M3, device="meta"), wide)
        self._grains = grains_of(scaling, wide.dim(), is_transposed)
        self._cut = placement.dim % wide.dim() if hasattr(placement, "dim") else None
        self._cut = self._cut if mesh.size() > 1 else None
        self._repeated = self._dim_with_shifted_blocks()
        if self._repeated is not None:
            self._grains[self._repeated] = 1
        counts = [max(blocks_in(n, grain), grain == _ALL) for n, grain in self._paired(wide.shape)]
        is_divided = self._cut is not None and self._grains[self._cut] != _ALL
        whole = torch.empty(counts, dtype=torch.float32, device="meta")
        self._scale_like = shell(whole, mesh, [placement if is_divided else Replicate()])

        part = wide._local_tensor.mT if is_transposed else wide._local_tensor
        values = torch.empty(part.shape, dtype=E4M3, device=device)
        scale = torch.empty_like(own_part(whole, self._scale_like), device=device)
        self.register_buffer("values", values.mT if is_transposed else values, persistent=False)
        self.register_buffer("scale", scale.contiguous(), persistent=False)
        self._make_operands()

    def _paired(self, items: Sequence[Any]) -> list[tuple[Any, int]]:
        return list(zip(items, self._grains, strict=True))

    def _dim_with_shifted_blocks(self) -> int | None:
        if self._own_rows is not None:
            dim, is_aligned = 0, self._own_rows[1] % SCALE_BLOCK == 0
        elif self._cut is not None:
            dim, ranks = self._cut, self.like.device_mesh.size()
            if isinstance(self.like.placements[0], _StridedShard):
                is_aligned = self.like.shape[dim] % (2 * ranks * SCALE_BLOCK) == 0
            else:
                is_aligned = blocks_in(self.like.shape[dim], ranks) % SCALE_BLOCK == 0
        else:
            return None
        return dim if self._grains[dim] == SCALE_BLOCK and not is_aligned else None

    def _make_operands(self) -> None:
        values, scale = self.values, self.scale
        if self._own_rows is not None:
            start, count = self._own_rows
            values = values.narrow(0, start, count)
            scale = scale.narrow(0, start // self._grains[0], blocks_in(count, self._grains[0]))
        if self._repeated is not None:
            scale = scale.movedim(self._repeated, 0)[::SCALE_BLOCK].movedim(0, self._repeated)
        self.b, self.b_scale = (values, scale) if self._is_transposed else (values.mT, scale.mT)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follows the model to another device, but not to another dtype."""
        device = fn(self.scale.new_empty(0)).device
        self.values, self.scale = self.values.to(device), self.scale.to(device)
        self._make_operands()
        return self

    def extra_repr(self) -> str:
        return f"scaling={self.scaling!r}"

    @torch.no_grad()
    def load(self, part: torch.Tensor, scale: torch.Tensor | None, key: str = "") -> None:
        """From this rank's part of a weight and, if it is FP8, the whole weight's scales.

        All ranks must call.
        """
        part = part.to(self.values.device)
        if scale is not None:
            if part.dtype == E4M3 and (own := self._own_scale(scale)) is not None:
                self.values.copy_(part)
                self.scale.copy_(own)
                return
            _log.warning(
                "%s is rounded to FP8 a second time, because the stored scales do not fit "
                "scaling=%r on this rank's shard of shape %s",
                *(key, self.scaling, tuple(part.shape)),
            )
            part = widened(part, scale, self.like)
        if self.scaling == "128x128":
            self._quantize_blocks(part)
            return
        # These scales span the ranks' shards, and so fit any number of ranks.
        within = [dim for dim, grain in enumerate(self._grains) if grain == _ALL]
        largest, group = largest_of(part, within).float(), self._loader.group
        if self._cut in within:
            largest = functional.all_gather(largest[None].to(group.device), group).amax(0)
        values, scale = quantize_by(part, largest.to(part.device), E4M3)
        self.values.copy_(values)
        self.scale.copy_(scale)

    def _quantize_blocks(self, part: torch.Tensor) -> None:
        """Where a rank uses one head of a replicated weight, each head has blocks of its own."""
        heads = len(part) // self._own_rows[1] if self._own_rows and self._repeated == 0 else 1
        pieces = (tensor.tensor_split(heads) for tensor in (part, self.values, self.scale))
        for piece, values, scale in zip(*pieces, strict=True):
            result, of_blocks = quantize(piece, "128x128")
            if (dim := self._repeated) is not None:
                repeated = of_blocks.repeat_interleave(SCALE_BLOCK, dim)
                of_blocks = repeated.narrow(dim, 0, piece.shape[dim])
            values.copy_(result)
            scale.copy_(of_blocks)

    def _own_scale(self, whole: torch.Tensor) -> torch.Tensor | None:
        """None unless each scale that this rank needs covers elements that had a single one."""
        scale = whole = _with_dims(whole, self.like).cpu().float()
        for dim, (entries, grain) in enumerate(self._paired(_entries(whole, self.like))):
            if grain == _ALL:
                if whole.shape[dim] != 1:
                    return None
                continue
            scale, places = (
                scale.index_select(dim, entries),
                torch.arange(len(entries), device="cpu"),
            )
            block = SCALE_BLOCK if dim == self._repeated else grain
            within = places % self._own_rows[1] if self._own_rows and dim == 0 else places
            firsts = scale.index_select(dim, places - within % block)
            if not torch.equal(scale.nan_to_num(), firsts.nan_to_num()):
                return None
            scale = scale.index_select(dim, places[::grain])
        return scale

    def replace(self, owner: Any, name: str) -> None:
        """Takes the place of that attribute, in the owner's `state_dict` too."""
        if not any(isinstance(child, Fp8Weight) for child in owner.children()):
            owner.register_load_state_dict_pre_hook(_load)
        owner._parameters.pop(name, None)
        owner._modules[name] = self
        # torch.distributed.checkpoint looks each key up as an attribute.
        vars(owner)[name + SCALE_SUFFIX] = self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix[:-1]] = wrap(self.values, self.like)
        destination[prefix[:-1] + SCALE_SUFFIX] = wrap(self.scale, self._scale_like)

    def load_entries(self, key: str, given: torch.Tensor, scale: torch.Tensor | None) -> None:
        """Each is whole or a DTensor."""
        if isinstance(scale, DTensor):
            like = shell(scale, self.like.device_mesh, [Replicate()])
            if scale.placements == self._scale_like.placements:
                like = shell(scale, self.like.device_mesh, scale.placements)
            scale = whole_of(self._loader.fitted(key + SCALE_SUFFIX, scale, like))
        self.load(self._loader.fitted(key, given, self.like)._local_tensor, scale, key)


def _load(
    owner: nn.Module,
    state: dict[str, Any],
    prefix: str,
    _metadata: object,
    _strict: bool,
    missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    """It is the owner's hook, because torch shows a module only the keys below its own."""
    for name, weight in owner.named_children():
        if not isinstance(weight, Fp8Weight):
            continue
        key = prefix + name
        given, scale = state.pop(key, None), state.pop(key + SCALE_SUFFIX, None)
        if given is None and scale is None:
            missing.append(key)
        elif not isinstance(given, torch.Tensor) or given.shape != weight.like.shape:
            errors.append(f"{key} must be a tensor of shape {tuple(weight.like.shape)}")
        elif problem := misfit(key, given, scale):
            errors.append(problem)
        else:
            weight.load_entries(key, given, scale)


def grains_of(scaling: str, dims: int, is_transposed: bool) -> list[int]:
    """How many elements share a scale, along each dimension of a weight."""
    if scaling == "tensor":
        return [_ALL] * dims
    matrix = [SCALE_BLOCK] * 2 if scaling == "128x128" else [1, _ALL]
    return [1] * (dims - 2) + (matrix[::-1] if is_transposed else matrix)


def could_be(scaling: str, scale: torch.Tensor, weight: torch.Tensor, is_transposed: bool) -> bool:
    """Whether scales of that shape can have come from that scaling."""
    grains = grains_of(scaling, weight.dim(), is_transposed)
    return all(
        count == blocks_in(extent, grain) or (count, grain) == (extent, SCALE_BLOCK)
        for count, extent, grain in zip(
            _with_dims(scale, weight).shape, weight.shape, grains, strict=True
        )
    )


def misfit(key: str, weight: torch.Tensor, scale: object) -> str | None:
    """What is wrong with a stored weight's scales, or with their absence."""
    if scale is None:
        return (
            f"{key} is in FP8, but {key}{SCALE_SUFFIX} is missing" if is_fp8(weight.dtype) else None
        )
    if not is_fp8(weight.dtype):
        return f"{key} has scales, but its dtype is {weight.dtype}, not FP8"
    if not (isinstance(scale, torch.Tensor) and scale.is_floating_point()):
        return f"{key}{SCALE_SUFFIX} must be a tensor of floating-point numbers"
    shape = _with_dims(scale, weight).shape
    if len(shape) == weight.dim() and all(
        count in (1, blocks_in(extent), extent)
        for count, extent in zip(shape, weight.shape, strict=True)
    ):
        return None
    return (
        f"{key}{SCALE_SUFFIX} has shape {tuple(scale.shape)}, which is not that of scales for the "
        f"rows or the {SCALE_BLOCK}x{SCALE_BLOCK} blocks of {tuple(weight.shape)}"
    )


def _with_dims(scale: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    is_scalar = scale.numel() == 1 and scale.dim() != weight.dim()
    return scale.reshape([1] * weight.dim()) if is_scalar else scale


def _entries(scale: torch.Tensor, like: torch.Tensor) -> list[torch.Tensor]:
    """For each dimension, which of the whole's scales each of this rank's elements has."""
    result = []
    for dim, (count, extent) in enumerate(zip(scale.shape, like.shape, strict=True)):
        spans = own_spans(like, dim) if isinstance(like, DTensor) else [range(extent)]
        own = torch.cat([torch.arange(len(span), device="cpu") + span.start for span in spans])
        result.append(own // (1 if count == extent else _ALL if count == 1 else SCALE_BLOCK))
    return result


def widened(part: torch.Tensor, scale: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """This rank's FP8 part of a tensor like `like` in fp32, given the whole tensor's scales."""
    scale = _with_dims(scale, like).to(part.device, torch.float32)
    for dim, entries in enumerate(_entries(scale, like)):
        if scale.shape[dim] != 1:
            scale = scale.index_select(dim, entries.to(part.device))
    return part.float().mul_(scale)
