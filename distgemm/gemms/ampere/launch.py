"""Describes a call's matrices to the Ampere kernel, and binds a local GEMM.

cp.async asks of an operand what TMA does, which is rows that start at whole 16 bytes.
"""

import functools

import torch

from ...cuda import arguments
from ...cuda.driver import Device, Kernel, load_module
from ...cuda.jit import cached_cubin
from ...cuda.launch import Launch
from ...schedules.tiles import TILE_K
from ...spec.frame import Frame
from ...spec.matrices import Matrices
from ..hopper import tuning
from ..hopper.launch import addressable
from ..hopper.local import case_of, in_launches, order_tiles, shape_of
from .config import THREADS, TILINGS, AmpereConfig, lacks, ranked, shared_limit


@functools.cache
def load_kernel(device: Device, config: AmpereConfig) -> Kernel:
    limit = shared_limit(device.capability)
    module = load_module(cached_cubin(config.recipe(device.capability, limit)))
    return Kernel(module, "distgemm_gemm", THREADS, config.shared_bytes(limit))


def describe_gemm(config: AmpereConfig, matrices: Matrices) -> Launch:
    """For addressable matrices. The caller sets the order of tiles, then calls `size_grid`."""
    (a, bs, outputs, epilogue, *_), variant = matrices, config.variant
    if lacked := lacks(variant):
        raise TypeError(f"the Ampere kernel does not take {lacked}")
    launch = Launch(fields := arguments.AmpereArguments())
    fields.depth, fields.k_blocks = a.shape[-1], -(-a.shape[-1] // TILE_K)
    fields.is_plain = epilogue.is_identity
    launch.place_epilogue(epilogue)

    def place_operand(matrix: arguments.Matrix, rows: torch.Tensor) -> None:
        """An extent of one may have any stride, which would misalign the copies of zeros."""
        launch.place(matrix, rows)
        matrix.row_stride *= matrix.rows > 1
        matrix.batch_stride *= len(rows) > 1

    place_operand(fields.a, a if variant.a_k_major else a.mT)
    for matrix, b in zip(fields.b, bs, strict=False):
        place_operand(matrix, b.mT if variant.b_k_major else b)
    for matrix, output in zip(fields.d, outputs, strict=False):
        launch.place(matrix, output)
    return launch


def size_grid(launch: Launch, config: AmpereConfig, device: Device, sms: int) -> Launch:
    return launch.configure(load_kernel(device, config), max(1, min(launch.argument.tiles, sms)))


def prepare(device: Device, sms: int, matrices: Matrices, config: AmpereConfig) -> Launch:
    launch = describe_gemm(config, matrices)
    order_tiles(launch.argument, shape_of(matrices), config.grid(sms))
    return size_grid(launch, config, device, sms)


def tuned_config(device: Device, sms: int, matrices: Matrices) -> AmpereConfig | None:
    """What `distgemm tune` has seen beat cuBLAS. On a Hopper GPU it tunes the other kernel."""
    case = case_of(device.name, sms, matrices)
    if device.is_hopper or lacks(case.variant) or (tiling := tuning.stored(case)) not in TILINGS:
        return None
    return AmpereConfig(tiling, case.variant)


def bind(device: Device, sms: int, frame: Frame, matrices: Matrices) -> None:
    for part in in_launches(matrices):
        loadable = addressable(frame, part)
        _, _, shape, variant = case_of(device.name, sms, loadable)
        config = tuned_config(device, sms, loadable) or ranked(variant, shape, sms)[0]
        frame.add(prepare(device, sms, loadable, config))
