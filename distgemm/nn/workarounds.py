"""Mends what torch 2.11 to 2.13 get wrong, or refuse, for a sharded model.

None of these changes the result of a call that was right without it.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.metadata import TensorProperties as Properties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor, Replicate, _random, parallel
from torch.distributed.tensor.parallel import ddp
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import optimizer

from . import graph, styles, training
from .parameters import pieces_of

_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def install() -> None:
    optimizer.register_optimizer_step_pre_hook(training.before_step)
    optimizer.register_optimizer_step_post_hook(training.after_step)
    register_module_module_registration_hook(training.on_registration)
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers[_UNSCALE] = _unscale
    _show_graphs_to_hooks()
    _count_tokens_in_styles()
    _keep_parameters_in_ddp()
    _save_packed_weights_in_pieces()
    if not torch.accelerator.is_available() and _random._rng_tracker is None:
        _random._rng_tracker = _CpuRandomness()  # type: ignore[assignment]


def _unscale(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """GradScaler's check. torch's tells the other ranks only if the first gradient is a shard."""
    grads, found, scale = arguments
    operation([getattr(grad, "_local_tensor", grad) for grad in grads], found, scale)
    meshes = dict.fromkeys(grad.device_mesh for grad in grads if isinstance(grad, DTensor))
    for mesh in meshes:
        for group in mesh.get_all_groups():
            dist.all_reduce(found, dist.ReduceOp.MAX, group)


def _show_graphs_to_hooks() -> None:
    """A hook can follow the graph towards the leaves, but torch does not tell it the roots."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(outputs: Any, *arguments: Any, **keywords: Any) -> Any:
        with graph.backward_pass(outputs):
            return run(outputs, *arguments, **keywords)

    torch.autograd._engine_run_backward = run_backward  # type: ignore[attr-defined,assignment]


def _count_tokens_in_styles() -> None:
    """torch's styles take every rank to have as many tokens as this one, and overlap nothing."""
    sequence: Any = parallel.SequenceParallel
    preparing: Any = parallel.PrepareModuleInput
    prepare_norm, prepare_input = sequence._prepare_input_fn, preparing._prepare_input_arg
    apply = preparing._apply

    def for_norm(placements: Any, module: Any, inputs: Any, mesh: Any) -> Any:
        x = styles.counted(inputs[0], mesh, placements[0])
        return prepare_norm(placements, module, (x, *inputs[1:]), mesh)

    def for_block(style: Any, x: Any, mesh: Any, layout: Any, desired: Any) -> Any:
        x = styles.counted(x, mesh, layout)
        if layout is None or desired != Replicate() or torch.compiler.is_compiling():
            return prepare_input(style, x, mesh, layout, desired)
        usual = functools.partial(prepare_input, style, x, mesh, layout, desired)
        return styles.gathered_lazily(x, style.block, usual)

    def apply_to_block(style: Any, block: torch.nn.Module, mesh: Any) -> Any:
        style = copy.copy(style)
        style.block = block
        return apply(style, block, mesh)

    sequence._prepare_input_fn = staticmethod(for_norm)
    preparing._prepare_input_arg, preparing._apply = for_block, apply_to_block


def _keep_parameters_in_ddp() -> None:
    """Given `device_mesh`, DDP takes the DTensors out of `parameters()` and `state_dict()`."""
    transform = ddp._pre_dp_module_transform

    def unless_ours(module: torch.nn.Module) -> None:
        if training.first_layout(module) is None:
            transform(module)

    ddp._pre_dp_module_transform = unless_ours


def _pieces(tensor: DTensor) -> dict[torch.Size, torch.Tensor] | None:
    return pieces_of(tensor) if isinstance(tensor.placements[-1], _StridedShard) else None


def _save_packed_weights_in_pieces() -> None:
    """torch.distributed.checkpoint takes a rank's two parts for one, and so scrambles the rows."""
    chunks, items = DTensor.__create_chunk_list__, DTensor.__create_write_items__
    shard = DTensor.__get_tensor_shard__

    def chunk_list(self: DTensor) -> Any:
        if (pieces := _pieces(self)) is None:
            return chunks(self)  # type: ignore[no-untyped-call]
        return [ChunkStorageMetadata(offsets, piece.shape) for offsets, piece in pieces.items()]

    def write_items(self: DTensor, key: str, value: Any) -> Any:
        if _pieces(self) is None:
            return items(self, key, value)
        properties = Properties.create_from_tensor(self._local_tensor)
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in chunk_list(self)
        ]

    def tensor_shard(self: DTensor, index: Any) -> Any:
        pieces = _pieces(self)
        return shard(self, index) if pieces is None else pieces[index.offset]  # type: ignore[no-untyped-call]

    for name, method in [
        ("__create_chunk_list__", chunk_list),
        ("__create_write_items__", write_items),
        ("__get_tensor_shard__", tensor_shard),
    ]:
        setattr(DTensor, name, method)


class _CpuRandomness:
    """On a CPU, ranks with one seed would fill their shards of a DTensor with the same numbers."""

    distribute_region_enabled = True

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        seed = int(torch.randint(1 << 31, (), generator=generator, device="cpu"))
        for axis, placement in enumerate(spec.placements):
            if not placement.is_replicate():
                seed = seed * spec.mesh.size(axis) + spec.mesh.get_local_rank(axis)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
