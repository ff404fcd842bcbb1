"""Binds a call to a local GEMM and the one kernel of kernels/low_latency.cu."""

import itertools

import torch

from ..comm.mapped import MappedTransport
from ..cuda import arguments, round_kernels
from ..cuda.launch import Launch
from ..schedules.inbox import Layout, Mode, layout_of
from ..spec.dtypes import DTYPES
from ..spec.frame import Frame, Slots, misalignment
from ..spec.matrices import Matrices
from .executors import Binding

_FEWEST_WARPS, _LARGEST_TEAM = 4, 32
_TEAM_BLOCKS = (8, 4, 2)


def bind(binding: Binding, mode: Mode, matrices: Matrices) -> None:
    frame, transport, multiply, task, *_ = binding
    assert isinstance(transport, MappedTransport)
    whole, dtype = task.problem.whole, DTYPES[task.sent_type]
    layout = layout_of(task.problem, mode, task.element_size)
    launch = Launch(fields := arguments.ExchangeArguments())
    if matrices.shard is not None:
        source, result = matrices.shard, _padded(frame, whole.rows, whole.columns, dtype)
    elif matrices.bs or matrices.a.dtype != dtype:
        source, (result,) = _padded(frame, whole.rows, whole.columns, dtype), matrices.outputs
        multiply(
            frame, Matrices(matrices.a, matrices.bs, [source], matrices.epilogue.of_partials())
        )
    else:
        source, (result,) = matrices.a, matrices.outputs
    launch.place(fields.source, _in_vectors(frame, source))
    launch.place(fields.result, result)
    if matrices.shard is None:
        launch.place_epilogue(matrices.epilogue)
    if norm := matrices.norm:
        launch.place(fields.weight, norm.weight)
        launch.place(fields.normed, norm.output)
        fields.eps = norm.eps

    fields.rank, fields.ranks, fields.rows = transport.rank, transport.size, whole.rows
    fields.first_rows[1 : transport.size + 1] = [*itertools.accumulate(task.problem.sizes)]
    fields.row_vectors, fields.row_pieces, fields.part_bytes, fields.second_trip = layout[:4]
    transport.describe_inboxes(fields)
    _configure(launch, binding, mode, layout, whole_rows=norm is not None)

    def exchange(slots: Slots) -> None:
        transport.take_turn(launch)
        fields.plan = transport.agreement.call
        launch(slots)

    frame.add(exchange)
    if matrices.shard is not None:
        multiply(frame, matrices.with_gathered(result))
        if matrices.gathered is not None:
            frame.copy(matrices.gathered, result)


def _padded(frame: Frame, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    grain = 16 // dtype.itemsize
    if columns % grain == 0:
        return frame.empty((rows, columns), dtype)
    return frame.empty((rows, -(-columns // grain) * grain), dtype)[:, :columns]


def _in_vectors(frame: Frame, matrix: torch.Tensor) -> torch.Tensor:
    """The kernel loads whole, aligned 16 bytes, which may reach into a row's padding."""
    (rows, columns), (pitch, step) = matrix.shape, matrix.stride()
    end = (matrix.storage_offset() + rows * pitch) * matrix.itemsize
    has_room = columns * matrix.itemsize % 16 == 0 or (
        pitch > columns and end <= matrix.untyped_storage().nbytes()
    )
    if step == 1 and has_room and (misalignment(matrix) | pitch * matrix.itemsize) % 16 == 0:
        return matrix
    frame.copy(padded := _padded(frame, rows, columns, matrix.dtype), matrix)
    return padded


def _configure(
    launch: Launch, binding: Binding, mode: Mode, layout: Layout, *, whole_rows: bool
) -> None:
    """Spreads the pieces over the SMs that all ranks have, so that all cut the work alike."""
    fields, gpu, sms = launch.argument, binding.transport.gpu, binding.sms
    assert gpu is not None
    pieces, blocks = fields.rows * layout.row_pieces, 1
    if whole_rows:
        # Some SMs lie where no whole cluster fits.
        fitting = (n for n in _TEAM_BLOCKS if n * fields.rows <= sms * 7 // 8)
        wanted = min(next(fitting, 1), max(1, layout.row_pieces // _FEWEST_WARPS))
        blocks = 1 << wanted.bit_length() - 1 if binding.has_clusters else 1
        warps = _share(layout.row_pieces, blocks, _LARGEST_TEAM // blocks)
        fields.batch_pieces, fields.batches = layout.row_pieces, fields.rows
    else:
        warps = max(_FEWEST_WARPS, _share(pieces, sms, _LARGEST_TEAM))
        fields.batch_pieces, fields.batches = warps, -(-pieces // warps)
    fields.team_blocks, fields.team_warps = blocks, blocks * warps
    fields.teams = min(fields.batches, sms // blocks)
    fields.has_gpu_to_itself = alone = binding.transport.sms == gpu.sms
    kernel = round_kernels.load_exchange(gpu, binding.task.sent_type, mode, fields.ranks)
    launch.configure(
        kernel,
        fields.teams * blocks,
        overlaps_launch=alone and gpu.is_hopper,
        threads=32 * (warps + 1),
        cluster=blocks,
    )


def _share(pieces: int, blocks: int, most: int) -> int:
    """The fewest warps in each block that take no more turns than the most would."""
    turns = -(-pieces // (blocks * min(most, round_kernels.EXCHANGE_WARPS)))
    return -(-pieces // (blocks * turns))
