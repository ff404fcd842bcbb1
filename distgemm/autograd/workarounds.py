"""What distgemm does about faults and gaps in torch. All are in 2.11 and in 2.13.

None of these changes the result of a call that was right without it. Importing `distgemm.nn`
applies those for DTensors, whose modules take too long to import for a program without layers.
"""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library.effects import EffectType


@functools.cache
def keep_in_order(name: str) -> None:
    """Makes Inductor keep an op in the order in which it was traced. Call it while tracing.

    Inductor means to chain ops with ordered effects, but files each link under a buffer's name and
    looks it up by the operation's. It then reorders them to save memory, differently on ranks with
    other sizes.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    op = getattr(torch.ops.distgemm, name).default
    fall_back = lowering.fallback_handler(op, add_to_fallback_set=False)  # type: ignore[no-untyped-call]

    def lower(*arguments: Any, **keywords: Any) -> Any:
        graph = V.graph
        previous, first = graph.effectful_ops.get(EffectType.ORDERED), len(graph.operations)
        results = fall_back(*arguments, **keywords)
        if previous is not None:
            for created in graph.operations[first:]:
                graph.additional_star_deps[created.get_operation_name()].add(previous.get_name())
        return results

    lowering.lowerings[op] = lower


def forbid_recomputation() -> None:
    """Takes the collectives traced so far out of checkpoints. For use in a backward pass.

    torch would repeat them outside the order that it keeps for ops with effects, and Inductor
    refuses the graph that results.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is None:
        return
    ordered = torch.ops.higher_order.with_effects
    for node in mode.tracer.graph.find_nodes(op="call_function", target=ordered):
        if "recompute" in node.meta and getattr(node.args[1], "namespace", None) == "distgemm":
            _untag(node)


def _untag(node: torch.fx.Node) -> None:
    node.meta.pop("recompute", None)
    for user in node.users:
        if user.target is operator.getitem:
            _untag(user)


def share_overflows() -> None:
    """GradScaler's check tells the other ranks only if the first gradient is a shard."""
    from torch.distributed.tensor import DTensor

    def unscale(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        grads, found, scale = arguments
        operation([getattr(grad, "_local_tensor", grad) for grad in grads], found, scale)
        for mesh in dict.fromkeys(grad.device_mesh for grad in grads if isinstance(grad, DTensor)):
            for group in mesh.get_all_groups():
                torch.distributed.all_reduce(found, torch.distributed.ReduceOp.MAX, group)

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers[torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default] = unscale


def show_roots(during: Callable[[Any], contextlib.AbstractContextManager[None]]) -> None:
    """A hook can follow the graph towards the leaves, but torch does not tell it the roots."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(outputs: Any, *arguments: Any, **keywords: Any) -> Any:
        with during(outputs):
            return run(outputs, *arguments, **keywords)

    torch.autograd._engine_run_backward = run_backward  # type: ignore[attr-defined,assignment]


def count_tokens_in_styles(counted: Callable[..., Any], gathered: Callable[..., Any]) -> None:
    """torch's styles take every rank to have as many tokens as this one, and overlap nothing."""
    from torch.distributed.tensor import Replicate, parallel

    sequence: Any = parallel.SequenceParallel
    preparing: Any = parallel.PrepareModuleInput
    prepare_norm, prepare_input = sequence._prepare_input_fn, preparing._prepare_input_arg
    apply = preparing._apply

    def for_norm(placements: Any, module: Any, inputs: Any, mesh: Any) -> Any:
        x = counted(inputs[0], mesh, placements[0])
        return prepare_norm(placements, module, (x, *inputs[1:]), mesh)

    def for_block(style: Any, x: Any, mesh: Any, layout: Any, desired: Any) -> Any:
        x = counted(x, mesh, layout)
        is_gather = layout is not None and desired == Replicate()
        # A style that was applied before this work-around does not know its block.
        if not (is_gather and hasattr(style, "block")) or torch.compiler.is_compiling():
            return prepare_input(style, x, mesh, layout, desired)
        usual = functools.partial(prepare_input, style, x, mesh, layout, desired)
        return gathered(x, style.block, usual)

    def apply_to_block(style: Any, block: torch.nn.Module, mesh: Any) -> Any:
        style = copy.copy(style)
        style.block = block
        return apply(style, block, mesh)

    sequence._prepare_input_fn = staticmethod(for_norm)
    preparing._prepare_input_arg, preparing._apply = for_block, apply_to_block


def keep_parameters_in_ddp(is_ours: Callable[[torch.nn.Module], object]) -> None:
    """Given `device_mesh`, DDP takes the DTensors out of `parameters()` and `state_dict()`."""
    from torch.distributed.tensor.parallel import ddp

    transform = ddp._pre_dp_module_transform

    def unless_ours(module: torch.nn.Module) -> None:
        if not is_ours(module):
            transform(module)

    ddp._pre_dp_module_transform = unless_ours


def save_packed_weights(pieces_of: Callable[[Any], dict[torch.Size, torch.Tensor]]) -> None:
    """torch.distributed.checkpoint takes a rank's two parts for one, and so scrambles the rows."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.metadata import TensorProperties as Properties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.placement_types import _StridedShard

    def if_packed(tensor: DTensor) -> dict[torch.Size, torch.Tensor] | None:
        return pieces_of(tensor) if isinstance(tensor.placements[-1], _StridedShard) else None

    chunks, items = DTensor.__create_chunk_list__, DTensor.__create_write_items__
    shard = DTensor.__get_tensor_shard__

    def chunk_list(self: DTensor) -> Any:
        if (pieces := if_packed(self)) is None:
            return chunks(self)  # type: ignore[no-untyped-call]
        return [ChunkStorageMetadata(offsets, piece.shape) for offsets, piece in pieces.items()]

    def write_items(self: DTensor, key: str, value: Any) -> Any:
        if if_packed(self) is None:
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
        pieces = if_packed(self)
        return shard(self, index) if pieces is None else pieces[index.offset]  # type: ignore[no-untyped-call]

    for name, method in [
        ("__create_chunk_list__", chunk_list),
        ("__create_write_items__", write_items),
        ("__get_tensor_shard__", tensor_shard),
    ]:
        setattr(DTensor, name, method)


def draw_shards_apart() -> None:
    """On a CPU, ranks with one seed would fill their shards of a DTensor with the same numbers."""
    from torch.distributed.tensor import _random

    if not torch.accelerator.is_available() and _random._rng_tracker is None:
        _random._rng_tracker = _CpuRandomness()  # type: ignore[assignment]


class _CpuRandomness:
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
