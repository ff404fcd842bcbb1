"""Binds a program to one persistent launch, by giving its tables their addresses."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..comm.mapped import MappedRound
from ..comm.transport import DATA_OFFSET, Round
from ..cuda import arguments, round_kernels
from ..cuda.launch import Launch, TensorMap, takes_a_copy
from ..gemms.families import HOPPER, Config, Persistent
from ..gemms.hopper.choice import cluster_count
from ..gemms.hopper.config import KernelConfig, Tiling
from ..gemms.hopper.launch import addressable, variant_of
from ..schedules.program import Chunk
from ..schedules.tables import Integers, Tables, lay_gather, lay_reduction
from ..schedules.tiles import TILE_K
from ..spec.dtypes import name_of
from ..spec.frame import Frame
from ..spec.matrices import Matrices
from ..spec.scaled_rows import ScaledRows
from .stepwise import keep_gathered

_PREFETCHED_BYTES = 24 << 20  # what L2 can be trusted to keep

# As in kernels/pusher.cuh.
_PUSHING_WARPS, _VECTORS_PER_PASS = 3, 128  # one warp fewer with scales to load
_MOST_PASSES = 4

_DESTINATION, _SUM = np.dtype(arguments.Destination), np.dtype(arguments.Sum)


def bind(
    frame: Frame, round: Round, tiling: Tiling, matrices: Matrices, family: Persistent[Any] = HOPPER
) -> None:
    assert isinstance(round, MappedRound)
    gathers = round.program.problem.collective == "gather"
    # Everything that needs an SM or the host comes before the kernel that spins.
    gemm = (_gather if gathers else _reduction)(frame, round, tiling, matrices, family)
    round.begin(frame, matrices.sent())
    if gemm is None or not round.program.pushed:
        round.send_copies(frame)
    if gemm is not None:
        frame.add(gemm)
    if matrices.gathered is not None:
        keep_gathered(frame, round, matrices.gathered)
    round.finish(frame, matrices.results())
    matrices.normalise(frame)


def _gather(
    frame: Frame, round: MappedRound, tiling: Tiling, matrices: Matrices, family: Persistent[Any]
) -> Launch | None:
    """Copy engines or spare warps move the shards, and the kernel waits for each as it needs it."""
    program, sms, gathers_b = round.program, round.transport.sms, matrices.gathers_b
    if not matrices.outputs:
        return None
    assert program.staged is not None
    loaded = addressable(frame, matrices.with_gathered(round.layers(program.staged.buffer)[0]))
    a, bs, outputs, epilogue, *_ = loaded
    variant = variant_of("gather", a, bs, outputs[0].dtype, epilogue, len(outputs))
    config, shard = family.config(tiling, variant), matrices.sent()
    panels = [b.shape[1] for b in (bs[:1] if variant.gated else bs)]
    lead = shard.lead_bytes // 2 if isinstance(shard, ScaledRows) else 0
    grid = config.grid(cluster_count(tiling, sms))
    tables = lay_gather(
        program, grid, [len(a)] if gathers_b else panels, gathers_b=gathers_b, lead=lead
    )
    gemm = family.describe(config, loaded)
    if isinstance(config, KernelConfig) and not gathers_b:
        columns = min(sms * tiling.tile_n, sum(b.shape[1] for b in bs))
        steps = _PREFETCHED_BYTES // (columns * tiling.splits * TILE_K * 2)
        gemm.argument.prefetched_steps = steps
    pushes: list[arguments.Push] = []
    if program.pushed:
        ctas = min(grid.clusters * tiling.cluster_size, len(tables.tiles) * tiling.splits)
        pushes = describe_pushes(round, ctas, tables.words + 1)
        gemm.argument.tables.claimed_pushes = tables.words
        gemm.argument.tables.pushed_pieces = _queue(pushes)
        tables = tables._replace(words=tables.words + 1 + len(pushes))
    return _install(round, family, gemm, config, tables, {"pushes": b"".join(map(bytes, pushes))})


def describe_pushes(round: MappedRound, ctas: int, first_counter: int) -> list[arguments.Push]:
    """What the kernel copies in place of a copy engine. A row's padding may go along."""
    transport, staged, size = round.transport, round.program.staged, round.dtype.itemsize
    assert staged is not None
    copies = round.program.copies
    vectors = sum(chunk.box.area for chunk in copies) * size // 16
    # Every piece costs a fence, but all spare warps should have one.
    passes = min(_MOST_PASSES, max(1, vectors // (_PUSHING_WARPS * ctas * _VECTORS_PER_PASS)))
    return [
        arguments.Push(
            source=transport.address_of(staged._replace(box=chunk.box), size),
            target=transport.address_of(chunk, size),
            flag=transport.flag_of(chunk),
            pitch=chunk.buffer.pitch * size,
            vectors_per_row=(width := -(-chunk.box.columns * size // 16)),
            vectors=chunk.box.rows * width,
            piece_vectors=passes * _VECTORS_PER_PASS,
            counter=counter,
        )
        for counter, chunk in enumerate(copies, first_counter)
    ]


def _queue(pushes: Sequence[arguments.Push]) -> int:
    """Numbers all pieces, and returns how many there are. A counter's last raises its flag."""
    total = 0
    for _, group in itertools.groupby(pushes, lambda push: push.counter):
        first, counted = total, list(group)
        for push in counted:
            push.first_piece, push.pieces = total, -(-push.vectors // push.piece_vectors)
            total += push.pieces
        for push in counted:
            push.parts = total - first
    return total


def _reduction(
    frame: Frame, round: MappedRound, tiling: Tiling, matrices: Matrices, family: Persistent[Any]
) -> Launch:
    """The kernel stores its tiles into their owners' memory, and adds what arrives meanwhile."""
    loaded, size = addressable(frame, matrices), round.dtype.itemsize
    partial = matrices.epilogue.of_partials()
    config = family.config(
        tiling, variant_of("scatter", loaded.a, loaded.bs, round.dtype, partial, 1)
    )
    grid = config.grid(cluster_count(tiling, round.transport.sms))
    tables = lay_reduction(round.program, grid, size)
    assert tables.destinations is not None
    assert tables.sums is not None

    # Their tensor maps cover the template's rows, so they serve every size.
    box_bytes = config.box_row_bytes if isinstance(config, KernelConfig) else 0
    if (key := (round.dtype, box_bytes)) not in round.prepared:
        round.prepared[key] = _describe_destinations(round, tables.written, box_bytes)
    destinations = np.frombuffer(content := bytearray(round.prepared[key]), _DESTINATION)
    for name in ("row", "parts", "counter"):
        destinations[name] = tables.destinations[name]
    chunks = destinations["matrix"]
    chunks["rows"] = tables.destinations["rows"]
    chunks["data"] += (tables.destinations["offset"] * size).astype(np.uint64)

    sums = np.zeros(len(tables.sums["row"]), _SUM)
    for name, column in tables.sums.items():
        if name != "offset":
            sums[name] = column
    if takes_a_copy(matrices.outputs[0], round.dtype, matrices.epilogue):
        sums["copies"] = (sums["sources"] == 1) & (sums["destinations"] == 0)
    sums["first_source"] = tables.sums["offset"] * size + round.transport.window.base + DATA_OFFSET

    gemm = family.describe(config, loaded)
    gemm.argument.tables.sum_count = len(sums)
    round.last_kernel.place_epilogue(matrices.epilogue)
    round.last_blocks = round_kernels.blocks_for(int(tables.sums["pieces"].max(initial=0)))
    return _install(
        round, family, gemm, config, tables, {"destinations": content, "sums": sums.tobytes()}
    )


def _describe_destinations(round: MappedRound, chunks: Sequence[Chunk], box_bytes: int) -> bytes:
    """Each one's `data` is where its rank's buffers start. Without boxes there are no maps."""
    transport, size = round.transport, round.dtype.itemsize
    entries = []
    for chunk in chunks:
        box, pitch, address = chunk.box, chunk.buffer.pitch, transport.address_of(chunk, size)
        entry = arguments.Destination(column=box.left, flag=transport.flag_of(chunk))
        # Storing into the padding of a row is harmless, and keeps its end aligned.
        entry.matrix = arguments.Matrix(
            address - chunk.offset * size, pitch * size, size, 0, box.rows, pitch
        )
        entry.matrix.type = arguments.TYPES.index(name_of(round.dtype))
        if box_bytes and chunk.terms == 1 and box.left * size % 16 == 0:  # a product's, not a sum's
            entry.has_map = True
            TensorMap(entry.map, entry.matrix, 1, 16, box_bytes).point_at(address)
        entries.append(bytes(entry))
    return b"".join(entries)


def _install(
    round: MappedRound,
    family: Persistent[Any],
    gemm: Launch,
    config: Config,
    tables: Tables,
    parts: dict[str, Any],
) -> Launch:
    """The structures of `parts` come first, because they need more alignment."""
    arrays: dict[str, Integers] = {
        name: getattr(tables, name) for name in ("tiles", "waits", "routes")
    }
    parts |= {name: array.tobytes() for name, array in arrays.items()}
    fields, address = gemm.argument.tables, round.upload(b"".join(parts.values()))
    fields.control = round.transport.window.base
    for name, content in parts.items():
        setattr(fields, name, address)
        address += len(content)
    gemm.argument.tiles = len(tables.tiles) // (config.tiling.cluster_m * config.tiling.cluster_n)
    round.last_kernel.argument.tables, round.words = fields, tables.words
    return family.size_grid(gemm, config, round.transport.gpu, round.transport.sms)
