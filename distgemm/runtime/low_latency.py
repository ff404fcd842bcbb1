"""Binds a call to a local GEMM and the one kernel of kernels/low_latency.cu."""

import itertools

import torch

from ..comm.mapped import MappedTransport
from ..cuda import arguments, round_kernels, sm_limit
from ..cuda.launch import Launch, tma_can_store
from ..cuda.round_kernels import Exchange
from ..schedules.inbox import Mode, layout_of
from ..spec.dtypes import DTYPES, name_of
from ..spec.frame import Frame, Slots
from ..spec.matrices import Matrices
from .executors import Binding

_FEWEST_WARPS, _LARGEST_TEAM = 4, 32  # in a block, and in a team of blocks
_LARGEST_CLUSTER = 8


def bind(binding: Binding, mode: Mode, matrices: Matrices) -> None:
    frame, transport, multiply, task, *_ = binding
    assert isinstance(transport, MappedTransport)
    whole, dtype = task.problem.whole, DTYPES[task.sent_type]
    layout = layout_of(task.problem, mode, task.element_size)
    launch = Launch(fields := arguments.ExchangeArguments())
    pitch = 16 * layout.row_vectors // dtype.itemsize
    scratch = transport.scratch.view(dtype).as_strided((whole.rows, whole.columns), (pitch, 1))
    frame.add(lambda _: transport.take_turn(launch))
    if matrices.shard is not None:
        source, result = _in_vectors(frame, matrices.shard), scratch
    elif matrices.bs or matrices.a.dtype != dtype:
        source, (result,) = scratch, matrices.outputs
        multiply(
            frame, Matrices(matrices.a, matrices.bs, [source], matrices.epilogue.of_partials())
        )
        fields.follows_own_gemm = isinstance(frame.steps[-1], Launch)
    else:
        source, (result,) = _in_vectors(frame, matrices.a), matrices.outputs
    launch.place(fields.source, source)
    launch.place(fields.result, result)
    if matrices.shard is None:
        launch.place_epilogue(matrices.epilogue)
    # This kernel's order for a row's squares depends on how many rows there are.
    norm, quantized_to = None if matrices.epilogue.leaves else matrices.norm, None
    if norm and norm.scale is not None:
        if transport.gpu.capability >= (8, 9):
            launch.place(fields.normed_scale, norm.scale)
            quantized_to = name_of(norm.output.dtype)
        else:  # it has no instruction that rounds to FP8
            norm = None
    if norm:
        launch.place(fields.weight, norm.weight)
        launch.place(fields.normed, norm.output)
        fields.eps = norm.eps

    fields.rank, fields.ranks, fields.rows = transport.rank, transport.size, whole.rows
    fields.first_rows[1 : transport.size + 1] = [*itertools.accumulate(task.problem.sizes)]
    fields.row_vectors, fields.row_pieces, fields.part_bytes, fields.second_trip = layout[:4]
    transport.describe_inboxes(fields)
    plain = _is_plain(matrices, dtype)
    build = Exchange.of(task.sent_type, mode, transport.size, norms=norm is not None, plain=plain)
    _configure(launch, binding, build._replace(quantized_to=quantized_to))

    def exchange(slots: Slots) -> None:
        fields.plan = transport.agreement.call
        launch(slots)

    frame.add(exchange)
    if norm is None:
        matrices.normalise(frame)
    if matrices.shard is not None:
        multiply(frame, matrices.with_gathered(result))
        if matrices.gathered is not None:
            frame.copy(matrices.gathered, result)


def _is_plain(matrices: Matrices, dtype: torch.dtype) -> bool:
    """As kernels/low_latency.cu means it."""
    epilogue, norm = matrices.epilogue, matrices.norm
    terms = [*matrices.outputs, *([] if epilogue.c is None else [epilogue.c])]
    if norm:
        terms += [norm.weight[None], *([norm.output] if norm.scale is None else [])]
    in_vectors = all(term.dtype == dtype and tma_can_store(term) for term in terms)
    return in_vectors and epilogue._replace(c=None).is_identity and not epilogue.leaves


def _in_vectors(frame: Frame, matrix: torch.Tensor) -> torch.Tensor:
    """The kernel loads whole, aligned 16 bytes."""
    return matrix if tma_can_store(matrix) else frame.aligned_copy_of(matrix)


def _configure(launch: Launch, binding: Binding, build: Exchange) -> None:
    """Spreads the pieces over the SMs that all ranks have, so that all cut the work alike."""
    fields, gpu, sms = launch.argument, binding.transport.gpu, binding.sms
    assert gpu is not None
    pieces, blocks = fields.rows * fields.row_pieces, 1
    if build.norms:
        most = min(_LARGEST_CLUSTER, sms // fields.rows, fields.row_pieces // _FEWEST_WARPS)
        blocks = 1 << max(1, most * binding.has_clusters).bit_length() - 1
        warps = _share(fields.row_pieces, blocks, _LARGEST_TEAM // blocks)
        fields.batch_pieces, fields.batches = fields.row_pieces, fields.rows
    else:
        warps = max(_FEWEST_WARPS, _share(pieces, sms, _LARGEST_TEAM))
        fields.batch_pieces, fields.batches = warps, -(-pieces // warps)
    fields.team_blocks, fields.team_warps = blocks, blocks * warps
    fields.teams = min(fields.batches, sms // blocks)
    fields.has_gpu_to_itself = binding.transport.sms == gpu.sms
    launch.configure(
        round_kernels.load_exchange(gpu, build),
        fields.teams * blocks,
        overlaps_launch=gpu.is_hopper and sm_limit.limit is None,
        threads=32 * (warps + 1),
        cluster=blocks,
    )


def _share(pieces: int, blocks: int, most: int) -> int:
    """The fewest warps in each block that take no more turns than the most would."""
    turns = -(-pieces // (blocks * min(most, round_kernels.EXCHANGE_WARPS)))
    return -(-pieces // (blocks * turns))
