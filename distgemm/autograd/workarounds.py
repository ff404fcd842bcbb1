"""What distgemm does about faults in torch. Both are in 2.11 and in 2.13."""

import functools
import operator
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
