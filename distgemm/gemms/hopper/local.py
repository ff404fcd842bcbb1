"""The GEMM on one device."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from ...cuda.arguments import MAX_PANELS
from ...cuda.driver import Device
from ...cuda.launch import Launch
from ...schedules.tables import band_of
from ...schedules.tiles import Grid
from ...spec.frame import Frame
from ...spec.matrices import Matrices
from . import tuning
from .choice import Shape, cluster_count
from .config import KernelConfig
from .launch import addressable, describe_gemm, size_grid, variant_of


def shape_of(matrices: Matrices) -> Shape:
    a, bs, outputs, epilogue, *_ = matrices
    panels = bs[:1] if epilogue.gated else bs
    batches = math.prod(outputs[0].shape[:-2])
    shape = Shape(a.shape[-2], tuple(b.shape[-1] for b in panels), a.shape[-1], batches)
    if (offsets := epilogue.encoding.offsets) is None:
        return shape
    if bs[0].dim() == 3:  # an average group stands for all
        rows = epilogue.encoding.likely_rows or shape.rows
        return shape._replace(rows=-(-rows // len(offsets)), batches=len(offsets))
    return shape._replace(depth=-(-shape.depth // len(offsets)))


def case_of(gpu: str, sms: int, matrices: Matrices) -> tuning.Case:
    """What a call with these addressable matrices looks up in the tuning file."""
    a, bs, outputs, epilogue, *_ = matrices
    variant = variant_of("local", a, bs, outputs[0].dtype, epilogue, len(outputs))
    return tuning.Case(gpu, sms, shape_of(matrices), variant)


def prepare(device: Device, sms: int, matrices: Matrices, config: KernelConfig) -> Launch:
    launch, shape = describe_gemm(config, matrices), shape_of(matrices)
    fields = launch.argument
    order_tiles(fields, shape, config.grid(cluster_count(config.tiling, sms)))
    if config.variant.grouping == "rows":  # at most; this only sizes the grid
        fields.tiles += (shape.batches + 1) * fields.tile_columns
    return size_grid(launch, config, device, sms)


def order_tiles(fields: Any, shape: Shape, grid: Grid) -> None:
    """Fills in the fields of a kernel's argument that kernels/tile_order.cuh reads."""
    ends = list(itertools.accumulate(-(-columns // grid.width) for columns in shape.columns))
    fields.panel_ends[:] = ends + ends[-1:] * (MAX_PANELS - len(ends))
    fields.tile_rows, fields.tile_columns = -(-shape.rows // grid.height), ends[-1]
    fields.tiles = shape.batches * fields.tile_rows * fields.tile_columns
    fields.band = int(band_of(fields.tile_rows, grid))


def in_launches(matrices: Matrices) -> Iterator[Matrices]:
    if len(matrices.bs) <= MAX_PANELS:
        yield matrices
        return
    for first in range(0, len(matrices.bs), MAX_PANELS):
        yield matrices.of_panels(range(len(matrices.bs))[first : first + MAX_PANELS])


def bind(device: Device, sms: int, frame: Frame, matrices: Matrices) -> None:
    crowded = sms < device.sms and sms < device.sms_in_context()
    for part in in_launches(matrices):
        loadable = addressable(frame, part)
        config = tuning.choose(case_of(device.name, sms, loadable), crowded=crowded)
        frame.add(prepare(device, sms, loadable, config))
