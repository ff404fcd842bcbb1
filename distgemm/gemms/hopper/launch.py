"""Describes a call's matrices to the GEMM kernel."""

import functools

import torch

from ...cuda import arguments
from ...cuda.driver import Device, Kernel, load_module
from ...cuda.jit import cached_cubin
from ...cuda.launch import Launch, TensorMap, describe, tma_can_load, tma_can_store
from ...schedules.tiles import TILE_K
from ...spec.dtypes import name_of
from ...spec.encoding import Encoding
from ...spec.epilogue import Epilogue
from ...spec.frame import Frame
from ...spec.matrices import Matrices, Tensors
from .config import Grouping, KernelConfig, Role, Variant, form_of

# The encodings that PTX's createpolicy gives.
_EVICT_NORMAL, _EVICT_FIRST = 0x1000_0000_0000_0000, 0x12F0_0000_0000_0000

# Up to here memory is the limit, and `b` should start to flow during the launch. With more rows
# that only gets in the way of the first loads.
_STREAMING_ROWS = 128


@functools.cache
def load_kernel(device: Device, config: KernelConfig) -> tuple[Kernel, int]:
    """The kernel, and how many of its clusters the device holds at once."""
    module = load_module(cached_cubin(config.recipe()))
    kernel = Kernel(module, "distgemm_gemm", config.threads, config.shared_bytes)
    size = config.tiling.cluster_size
    return kernel, kernel.resident_clusters(size) if size > 1 else device.sms


def _grouping(bs: Tensors, encoding: Encoding) -> Grouping | None:
    return None if encoding.offsets is None else "rows" if bs[0].dim() == 3 else "depth"


def _layout(a: torch.Tensor, bs: Tensors, encoding: Encoding) -> tuple[bool, bool]:
    """Whether the kernel takes `a` and all `b` along K. It avoids copies where it has a choice."""
    if _grouping(bs, encoding) == "depth":  # along K, TMA could start only at whole 16 bytes
        return False, False
    if encoding.a_scale is not None or encoding.compressed:  # wgmma transposes only 16 bits
        return True, True
    prefers_k = tma_can_load(a) or not (tma_can_load(a.mT) or a.stride(-2) == 1)
    a_k_major = prefers_k or encoding.offsets is not None  # the same goes for groups of rows
    if all(tma_can_load(b.mT) for b in bs):
        return a_k_major, True
    return a_k_major, not (all(map(tma_can_load, bs)) or bs[0].stride(-1) == 1)


def addressable(frame: Frame, matrices: Matrices) -> Matrices:
    """With copies of the operands that TMA cannot load. All `b` end up in one layout."""
    a, bs, encoding = matrices.a, matrices.bs, matrices.epilogue.encoding
    if (leaves := matrices.epilogue.leaves) and not leaves.are_whole_blocks(a.shape[-1], TILE_K):
        a, bs = leaves.padded(frame, a, TILE_K), [leaves.padded(frame, b.mT, TILE_K).mT for b in bs]
    if a.shape[-1] == 0:  # TMA has no empty tensors, and zeros give the same product
        a = frame.full((*a.shape[:-1], 16), 0, a.dtype)
        bs = [frame.full((*b.shape[:-2], b.shape[-1], 16), 0, b.dtype).mT for b in bs]

    def loadable(matrix: torch.Tensor, by_rows: bool) -> torch.Tensor:
        if tma_can_load(matrix if by_rows else matrix.mT):
            return matrix
        return frame.aligned_copy_of(matrix) if by_rows else frame.aligned_copy_of(matrix.mT).mT

    a_k_major, b_k_major = _layout(a, bs, encoding)
    operand = encoding.indexed and encoding.indexed.operand
    if not (encoding.compressed or operand == "b"):
        bs = [loadable(b, not b_k_major) for b in bs]
    if encoding.indexed:
        rows = _in_whole_vectors(frame, encoding.indexed.rows)
        encoding = encoding._replace(indexed=encoding.indexed._replace(rows=rows))
    a = a if operand == "a" else loadable(a, a_k_major)
    return matrices._replace(a=a, bs=bs, epilogue=matrices.epilogue._replace(encoding=encoding))


def _in_whole_vectors(frame: Frame, rows: torch.Tensor) -> torch.Tensor:
    """Indexed rows are read in aligned 16 bytes, at a pitch of 32 bits. Others are padded."""
    if tma_can_store(rows) and rows.stride(0) * rows.itemsize < 1 << 32:
        return rows
    (count, width), grain = rows.shape, 16 // rows.itemsize
    padded = frame.full((count, -(-width // grain) * grain), 0, rows.dtype)
    frame.copy(padded[:, :width], rows)
    return padded


def variant_of(
    role: Role, a: torch.Tensor, bs: Tensors, output: torch.dtype, epilogue: Epilogue, outputs: int
) -> Variant:
    dtype, encoding = name_of(a.dtype), epilogue.encoding
    return Variant(
        dtype,
        name_of(output),
        role,
        *_layout(a, bs, encoding),
        activation=epilogue.activation,
        keeps_preactivations=epilogue.gated and outputs > 1,
        has_bias=bool(epilogue.biases),
        c_type=None if epilogue.c is None else name_of(epilogue.c.dtype),
        form=form_of(dtype, encoding.blocked, bool(encoding.compressed)),
        b_dtype=None if bs[0].dtype == a.dtype else name_of(bs[0].dtype),
        scales_columns=encoding.scales_columns,
        grouping=_grouping(bs, encoding),
        reports_amax=epilogue.amax is not None,
        leaves=epilogue.leaves.number if epilogue.leaves else 0,
        rounds_leaves=bool(epilogue.leaves and epilogue.leaves.rounded),
        indexed=encoding.indexed.operand if encoding.indexed else "",
        weighs_rows=epilogue.row_weights is not None,
    )


def _batches(tensor: torch.Tensor) -> int:
    """1 for an operand that every batch shares."""
    return tensor.shape[0] if tensor.dim() == 3 and tensor.stride(0) != 0 else 1


def _plan_l2(fields: arguments.GemmArguments, config: KernelConfig, rows: int) -> None:
    """With one row of tiles `b` is read once, and should not push `a` out of L2."""
    tiling, order = config.tiling, -1 if config.tiling.swapped else 1
    read_once = config.variant.role != "gather" and rows <= config.grid(1).height
    policies = _EVICT_NORMAL, _EVICT_FIRST if read_once else _EVICT_NORMAL
    fields.a_policy, fields.b_policy = policies[::order]
    if read_once and rows <= _STREAMING_ROWS and not tiling.swapped:
        fields.prefetched_steps = min(fields.k_blocks // (4 * tiling.splits), 512 // tiling.tile_m)


def describe_gemm(config: KernelConfig, matrices: Matrices) -> Launch:
    """For addressable matrices. The caller sets the order of tiles, then calls `size_grid`."""
    (a, bs, outputs, epilogue, *_), tiling, variant = matrices, config.tiling, config.variant
    launch = Launch(fields := arguments.aligned_gemm_arguments())
    fields.k_blocks = -(-a.shape[-1] // variant.tile_k)
    _plan_l2(fields, config, a.shape[-2])
    if tiling.swapped:
        a, bs = bs[0].mT, [a.mT]
    windowed, encoding = variant.grouping == "depth", epilogue.encoding
    fields.a_batched = windowed or _batches(a) > 1
    fields.b_batched = sum((windowed or _batches(b) > 1) << i for i, b in enumerate(bs))
    if encoding.offsets is not None:
        fields.groups, fields.grouped_extent = len(encoding.offsets), a.shape[windowed]
        fields.skips_padding = encoding.likely_rows > 0
        launch.point(fields, "offsets", encoding.offsets)
    if encoding.indexed:
        launch.place(fields.indexed, encoding.indexed.rows)
        launch.point(fields, "indices", encoding.indexed.indices)
    if epilogue.row_weights is not None:
        launch.point(fields, "row_weights", epilogue.row_weights)
    if encoding.a_scale is not None:
        launch.place(fields.a_scale, encoding.a_scale)
    for index, side in enumerate(encoding.b_scales or [b[..., 0] for b in encoding.compressed]):
        launch.place(fields.b_sides[index], side)
    if epilogue.out_scale is not None:
        launch.place(fields.d_scale, epilogue.out_scale)
    launch.place_epilogue(epilogue)

    def map_operand(
        field: arguments.Operand,
        rows: torch.Tensor,
        k_major: bool,
        extent: int,
        sharers: int,
        width: int,
    ) -> None:
        matrix, batches = describe(rows if k_major else rows.mT), _batches(rows)
        if windowed:  # a "batch" starts at each K, and sees one block from there
            batches, pitch = matrix.rows, matrix.row_stride if matrix.rows > 1 else 16
            matrix.rows, matrix.row_stride, matrix.batch_stride = TILE_K, pitch, pitch
        box_rows = (extent if k_major else TILE_K) // sharers
        field.rows, field.last_rows = matrix.rows, matrix.rows % box_rows if k_major else 0
        boxes = [(field.maps[0], box_rows)] * (field.rows > field.last_rows)
        boxes += [(field.maps[1], field.last_rows)] * (field.last_rows > 0)
        # With split K, the next block is another CTA's, which asks for it at the same time.
        alone = tiling.splits == 1
        for place, height in boxes:
            launch.map(TensorMap(place, matrix, batches, height, width, reads_ahead=alone), rows)

    if variant.indexed != "a":
        map_operand(fields.a, a, config.k_major[0], tiling.tile_m, tiling.cluster_n, 128)
    b_box = config.k_major[1], config.output_columns, config.loaders_of_b, config.b_row_bytes
    for index, b in enumerate(() if encoding.compressed or variant.indexed == "b" else bs):
        map_operand(fields.b[index], b.mT, *b_box)
    for destination, output in zip(fields.d, outputs, strict=False):
        launch.place(destination.matrix, output)
        # A scatter's result is written by its sums, and an FP8 one from registers.
        in_boxes = variant.role != "scatter" and not variant.quantizes
        destination.has_map = in_boxes and tma_can_store(output)
        if destination.has_map:
            box = _batches(output), 16, config.box_row_bytes
            launch.map(TensorMap(destination.map, destination.matrix, *box), output)
    return launch


def size_grid(launch: Launch, config: KernelConfig, device: Device, sms: int) -> Launch:
    kernel, resident = load_kernel(device, config)
    size = config.tiling.cluster_size
    clusters = max(1, min(launch.argument.tiles, resident, sms // size))
    # A launch that starts early would sit on the SMs that a limit is meant to leave free.
    return launch.configure(kernel, clusters * size, overlaps_launch=sms == device.sms)
