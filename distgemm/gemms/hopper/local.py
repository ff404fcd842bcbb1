"""The GEMM on one device."""

import itertools
import math

import torch

from ...cuda.arguments import MAX_PANELS
from ...cuda.driver import Device
from ...runtime.recent import Recent
from ...spec.epilogue import Epilogue
from ...spec.work import Tensors, layouts_of
from . import tuning
from .choice import Shape, cluster_count, cluster_tile
from .config import KernelConfig
from .launch import GemmLaunch, addressable, variant_of

_launches: Recent[object, GemmLaunch] = Recent(1024)


def shape_of(a: torch.Tensor, bs: Tensors, outputs: Tensors, epilogue: Epilogue) -> Shape:
    panels = bs[:1] if epilogue.activation == "swiglu" else bs
    batches = math.prod(outputs[0].shape[:-2])
    shape = Shape(a.shape[-2], tuple(b.shape[-1] for b in panels), a.shape[-1], batches)
    if (offsets := epilogue.encoding.offsets) is None:
        return shape
    if bs[0].dim() == 3:  # an average group stands for all
        return shape._replace(rows=-(-shape.rows // len(offsets)), batches=len(offsets))
    return shape._replace(depth=-(-shape.depth // len(offsets)))


def prepare(
    device: Device,
    sms: int,
    a: torch.Tensor,
    bs: Tensors,
    outputs: Tensors,
    epilogue: Epilogue,
    config: KernelConfig | None = None,
) -> GemmLaunch:
    shape = shape_of(a, bs, outputs, epilogue)
    if config is None:
        variant = variant_of("local", a, bs, outputs[0].dtype, epilogue, len(outputs))
        crowded = sms < device.sms and sms < device.sms_in_context()
        config = tuning.choose(tuning.Case(device.name, sms, shape, variant), crowded=crowded)
    launch = GemmLaunch(config, a, bs, outputs, epilogue)
    fields, (height, width) = launch.arguments, cluster_tile(config)
    ends = list(itertools.accumulate(-(-columns // width) for columns in shape.columns))
    fields.panel_ends[:] = ends + ends[-1:] * (MAX_PANELS - len(ends))
    fields.tile_rows, fields.tile_columns = -(-shape.rows // height), ends[-1]
    fields.tiles = shape.batches * fields.tile_rows * fields.tile_columns
    if config.variant.grouping == "rows":  # at most; this only sizes the grid
        fields.tiles += (shape.batches + 1) * fields.tile_columns
    fields.band = band_of(fields.tile_rows, height, width, cluster_count(config.tiling, sms))
    launch.size_grid(device, sms)
    return launch


def band_of(tile_rows: int, height: int, width: int, clusters: int) -> int:
    """How many rows of tiles to sweep together, so that a wave covers a near-square."""
    ideal = max(1.0, math.sqrt(clusters * width / height))
    return -(-tile_rows // max(1, round(tile_rows / ideal)))


def multiply(
    device: Device, sms: int, a: torch.Tensor, bs: Tensors, outputs: Tensors, epilogue: Epilogue
) -> GemmLaunch | None:
    """No output is empty. Returns the launch if it can serve these very layouts again."""
    key = device, sms, layouts_of(a, *bs, *outputs), epilogue.layout()
    launch = _launches.get(key)
    if launch is None:
        loadable_a, loadable_bs = addressable(a, bs, epilogue.encoding)
        if loadable_a is not a or loadable_bs is not bs:
            multiply(device, sms, loadable_a, loadable_bs, outputs, epilogue)
            return None
        with device.current():
            launch = _launches.put(key, prepare(device, sms, a, bs, outputs, epilogue))
    launch(a, bs, outputs, epilogue)
    return launch
