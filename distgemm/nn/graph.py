"""Finds, in the autograd graph, the parameters that see only a part of the data on each rank.

A tensor is either WHOLE, the same on every rank, or each rank's own PART. Each parallel layer marks
its result with what that is and with what it takes its inputs to be. Both spread through torch's
own operations, but not through a custom function, which may be a collective or a compiled graph.
"""

import collections
import contextlib
import enum
import functools
import graphlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from ..errors import DistGemmError
from .parameters import LOCAL_NODE

_KEY = "distgemm"
_running: list[Callable[[], dict[int, "Use"]]] = []


class Kind(enum.Enum):
    WHOLE = enum.auto()
    PART = enum.auto()


class _Mark(NamedTuple):
    name: str
    result: Kind
    takes: Kind
    inputs: list[Node]


class Use(NamedTuple):
    """What a leaf of the graph is applied to. No kind means that the graph does not tell."""

    leaf: torch.Tensor
    kinds: set[Kind]


def mark(result: Any, kind: Kind, takes: Kind, *inputs: torch.Tensor, name: str = "") -> Any:
    """Returns `result`, which is a tensor or a list of them."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return result
    nodes = [x.grad_fn or get_gradient_edge(x).node for x in inputs if x.requires_grad]
    for tensor in result if isinstance(result, list) else [result]:
        if (node := tensor.grad_fn) is not None and node not in nodes:
            node.metadata[_KEY] = _Mark(name, kind, takes, nodes)
    return result


@contextlib.contextmanager
def backward_pass(outputs: Sequence[Any]) -> Iterator[None]:
    """Lets the hooks of a backward pass read its graph."""
    analysis = functools.cache(functools.partial(_uses, outputs))
    _running.append(analysis)
    try:
        yield
    finally:
        _running.remove(analysis)


def uses() -> dict[int, Use]:
    """The leaves of the running backward pass, by their `id`."""
    return _running[-1]() if _running else {}


def _uses(outputs: Sequence[Any]) -> dict[int, Use]:
    roots = [x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in outputs]
    waiting: list[Any] = [root for root in roots if root is not None]
    edges: dict[Any, list[Any]] = {}
    marks: dict[Any, _Mark] = {}
    while waiting:
        if (node := waiting.pop()) not in edges:
            if found := node.metadata.get(_KEY):
                marks[node], edges[node] = found, found.inputs
            else:
                edges[node] = [source for source, _ in node.next_functions if source is not None]
            waiting += edges[node]
    nodes = list(graphlib.TopologicalSorter(edges).static_order())
    opaque = {n for n in nodes if isinstance(n, BackwardCFunction) and type(n) is not LOCAL_NODE}

    held = {node: found.result for node, found in marks.items()}
    for node in nodes:
        kinds = {held[source] for source in edges[node] if source in held}
        if kinds and node not in marks and node not in opaque:
            held[node] = Kind.PART if Kind.PART in kinds else Kind.WHOLE

    wanted: dict[Node, set[Kind]] = collections.defaultdict(set)
    for node in reversed(nodes):
        if node in marks:
            _check(marks[node], wanted[node])
        for source in edges[node]:
            if node in marks:
                wanted[source].add(marks[node].takes)
            elif node not in opaque:
                wanted[source] |= wanted[node]
                if not wanted[node] and node in held and source not in held:
                    wanted[source].add(held[node])
    leaves = (node for node in nodes if not edges[node] and hasattr(node, "variable"))
    return {id(node.variable): Use(node.variable, wanted[node]) for node in leaves}


def _check(found: _Mark, wanted: set[Kind]) -> None:
    if found.result is Kind.WHOLE and Kind.PART in wanted:
        raise DistGemmError(
            f"the result of {found.name or 'a parallel layer'} is the same on every rank, but each "
            "rank applies it to its own shard, so its gradient would lack the other ranks' terms; "
            "make the layers in between column-parallel, or take the shard with "
            "distgemm.functional.shard"
        )
