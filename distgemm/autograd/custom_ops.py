"""Registers each operation with torch, for compilers and dispatch modes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from ..ops.table import LOCAL, OPERATIONS
from ..runtime.group import group_with_id
from ..runtime.runtime import run_locally
from ..spec.spec import Spec
from .workarounds import keep_in_order

_TYPES = {
    str: "str",
    float: "float",
    bool: "bool",
    int: "int",
    str | None: "str?",
    float | None: "float?",
    torch.dtype | None: "ScalarType?",
    Sequence[int] | None: "SymInt[]?",
}
# The tensors, the `id` of the group, and the spec without its operation.
_FIELDS = [f"{_TYPES[kind]} {name}" for name, kind in Spec.__annotations__.items()][1:]
_SCHEMA = f"(Tensor[] tensors, int? group, {', '.join(_FIELDS)}) -> Tensor[]"

NO_TRANSFORMS = (
    "does not support torch.func's transforms or forward-mode derivatives; use "
    "torch.autograd.grad, with create_graph=True for higher orders"
)


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, collective: bool
) -> CustomOpDef:
    # Inductor's own CUDA graphs are recorded when each rank sees fit, so ranks would disagree.
    tags = (torch.Tag.cudagraph_unsafe,) if collective else ()
    op = torch.library.custom_op(
        f"distgemm::{name}", run, mutates_args=(), schema=schema, tags=tags
    )

    def trace(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:  # a custom op would drop the tangents in silence
            raise NotImplementedError(f"{name} {NO_TRANSFORMS}")
        if collective:
            keep_in_order(name)
        return fake(*arguments)

    op.register_fake(trace)
    if collective:  # the compiler may neither move nor drop what other ranks wait for
        op.register_effect(EffectType.ORDERED)
    return op


def spec_of(name: str, fields: Sequence[Any]) -> Spec:
    return Spec._make([name, *[tuple(field) if type(field) is list else field for field in fields]])


def _run(name: str, tensors: list[torch.Tensor], group: int, *fields: Any) -> list[torch.Tensor]:
    run = run_locally if name in LOCAL else group_with_id(group).runtime.run
    return run(OPERATIONS[name], spec_of(name, fields), tensors)


def _fake(name: str, tensors: list[torch.Tensor], group: int, *fields: Any) -> list[torch.Tensor]:
    spec, place = spec_of(name, fields), (0, 1)
    if name not in LOCAL:
        place = group_with_id(group).rank, group_with_id(group).size
    amax = [tensors[0].new_empty((), dtype=torch.float32)] if spec.return_amax else []
    return OPERATIONS[name].fake(spec, tensors, *place) + amax


OPS = {
    name: define(
        name,
        _SCHEMA,
        functools.partial(_run, name),
        functools.partial(_fake, name),
        collective=name not in LOCAL,
    )
    for name in OPERATIONS
}
