"""Registers the four operations with torch: how each runs, and the shapes that it returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._library.effects import EffectType

from ..ops import gather, local, reduce
from ..ops.operands import Keywords, Tensors
from ..ops.scales import encode_scales
from ..runtime.group import Group
from ..schedules.program import Collective
from ..spec.dtypes import result_dtype
from ..spec.encoding import blocks_in
from ..spec.sparse import SparseWeight
from .call import ENCODED_SCHEMA, PLAIN_FIELDS, PLAIN_SCHEMA, Call, widths_of
from .handles import group_of
from .ordering import keep_in_order

Results = list[torch.Tensor]

# For each operation, its op for plain calls and that for scales, sparse weights and amax.
OPS: dict[str, tuple[CustomOpDef, CustomOpDef]] = {}


def define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, collective: bool
) -> CustomOpDef:
    # Inductor's own CUDA graphs are recorded when each rank sees fit, so ranks would disagree.
    tags = (torch.Tag.cudagraph_unsafe,) if collective else ()
    op = torch.library.custom_op(
        f"distgemm::{name}", run, mutates_args=(), schema=schema, tags=tags
    )

    def trace(*arguments: Any) -> Any:
        if collective:
            keep_in_order(name)
        return fake(*arguments)

    op.register_fake(trace)
    if collective:  # the compiler may neither move nor drop what other ranks wait for
        op.register_effect(EffectType.ORDERED)
    return op


def apply(name: str, call: Call) -> Results:
    """A new list, because torch.compile does not let an op's own be changed."""
    plain, encoded = OPS[name]
    if call.a_scale is not None or call.b_scales or call.sparse_shapes or call.return_amax:
        return list(encoded(*call))
    return list(plain(*call[:PLAIN_FIELDS]))


def _operation(
    name: str, run: Callable[[Call, Keywords], Any], fake: Callable[[Call], Results]
) -> None:
    """An op that has a gradient may not change its arguments, so `amax` is one of its results."""

    def run_call(*arguments: Any) -> Results:
        call = Call(*arguments)
        keywords = _keywords(call)
        if not call.return_amax:
            return _listed(run(call, keywords))
        amax = keywords["amax"] = _empty_amax(call)
        return [*_listed(run(call, keywords)), amax]

    def fake_call(*arguments: Any) -> Results:
        call = Call(*arguments)
        return [*fake(call), _empty_amax(call)] if call.return_amax else fake(call)

    OPS[name] = (
        define(name, PLAIN_SCHEMA, run_call, fake_call, collective=name != "gemm"),
        define(f"{name}_encoded", ENCODED_SCHEMA, run_call, fake_call, collective=name != "gemm"),
    )


def _listed(results: Tensors) -> Results:
    return [results] if isinstance(results, torch.Tensor) else list(results)


def _unlisted(tensors: Sequence[object]) -> Any:
    """So that an error names `b` rather than `b[0]`."""
    return tensors[0] if len(tensors) == 1 else tensors


def _group(call: Call) -> Group:
    assert call.group is not None
    return group_of(call.group)


def sparse_weights(call: Call) -> list[SparseWeight]:
    assert call.sparse_shapes is not None
    shapes = zip(call.sparse_shapes[::2], widths_of(call), strict=True)
    return [SparseWeight(blocks, shape) for blocks, shape in zip(call.bs, shapes, strict=True)]


def _b(call: Call) -> Any:
    return _unlisted(sparse_weights(call) if call.sparse_shapes else call.bs)


def _keywords(call: Call) -> Keywords:
    keywords: Keywords = {
        "bias": _unlisted(call.biases) if call.biases else None,
        "c": call.c,
        "alpha": call.alpha,
        "beta": call.beta,
        "activation": call.activation,
        "out_dtype": call.out_dtype,
    }
    if call.a_scale is not None:
        keywords["a_scale"] = call.a_scale
    if call.b_scales:
        keywords["b_scale"] = _unlisted(call.b_scales)
    return keywords


def _empty_amax(call: Call) -> torch.Tensor:
    return call.a.new_empty((), dtype=torch.float32)


def _empty_results(call: Call, leading: Sequence[int], widths: Sequence[int]) -> Results:
    if call.activation == "swiglu":
        widths = [widths[0]] * (3 if call.return_preactivations else 1)
    dtype = call.out_dtype or result_dtype(call.a.dtype)
    return [call.a.new_empty((*leading, width), dtype=dtype) for width in widths]


def _run_gemm(call: Call, keywords: Keywords) -> Any:
    return local.gemm(
        call.a, _b(call), return_preactivations=call.return_preactivations, **keywords
    )


def _fake_gemm(call: Call) -> Results:
    a, b = call.a, call.bs[0]
    leading: Sequence[int] = a.shape[:-1]
    if b.dim() > 2 and not call.sparse_shapes:
        leading = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2])  # type: ignore[no-untyped-call]
    return _empty_results(call, leading, widths_of(call))


def _run_gather(call: Call, keywords: Keywords) -> Any:
    if call.column_major:
        keywords["out"] = _fake_gather(call)[0]
    results = gather.all_gather_gemm(
        call.a,
        _b(call),
        _group(call),
        call.dim,
        gather=call.gather,
        schedule=call.schedule,
        sizes=call.sizes,
        return_gathered=call.return_gathered,
        return_preactivations=call.return_preactivations,
        **keywords,
    )
    return [*_listed(results[1]), *_listed(results[0])] if call.return_gathered else results


def _fake_gather(call: Call) -> Results:
    assert call.sizes is not None
    a, total = call.a, sum(call.sizes)
    shape, widths = list(a.shape), widths_of(call)
    if call.gather == "b":
        widths = [total]
    else:
        shape[call.dim] = total
    if call.column_major:
        results = [a.new_empty((widths[0], shape[0]), dtype=call.out_dtype).mT]
    else:
        results = _empty_results(call, shape[:-1], widths)
    if not call.return_gathered:
        return results
    results.append(
        call.bs[0].new_empty((total, shape[-1])).mT if call.gather == "b" else a.new_empty(shape)
    )
    if call.a_scale is not None:
        results.append(_empty_gathered_scale(call, call.a_scale, results[-1].shape))
    return results


def _empty_gathered_scale(call: Call, a_scale: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """For gathered values of this shape."""
    named = [("b_scale", scale) for scale in call.b_scales or ()]
    blocked = encode_scales(call.a, call.bs, a_scale, named).blocked
    along_k = blocks_in(call.a.shape[-1]) if blocked else 1
    if call.gather == "b":
        return a_scale.new_empty((blocks_in(shape[1]) if blocked else shape[1], along_k)).mT
    return a_scale.new_empty((*shape[:-1], along_k))


def _run_reduction(collective: Collective, call: Call, keywords: Keywords) -> torch.Tensor:
    return reduce.reduce(
        collective,
        call.a,
        _b(call),
        _group(call),
        call.dim,
        schedule=call.schedule,
        sizes=call.sizes,
        reduce_dtype=call.reduce_dtype,
        **keywords,
    )


def scattered_sizes(call: Call, shape: Sequence[int]) -> Sequence[int]:
    """Each rank's part of a sum of that shape."""
    return call.sizes or _group(call).split(shape[call.dim])


def _fake_scatter(call: Call) -> Results:
    shape = [*call.a.shape[:-1], widths_of(call)[0]]
    shape[call.dim] = scattered_sizes(call, shape)[_group(call).rank]
    return _empty_results(call, shape[:-1], shape[-1:])


_operation("gemm", _run_gemm, _fake_gemm)
_operation("all_gather_gemm", _run_gather, _fake_gather)
_operation("gemm_reduce_scatter", functools.partial(_run_reduction, "scatter"), _fake_scatter)
_operation("gemm_all_reduce", functools.partial(_run_reduction, "all-reduce"), _fake_gemm)


def _fake_regather(
    a: torch.Tensor, b: torch.Tensor, shard: torch.Tensor, group: int, sizes: Sequence[int]
) -> Results:
    return [shard.new_empty(shard.shape), shard.new_empty((sum(sizes), shard.shape[1]))]


def _run_regather(
    a: torch.Tensor, b: torch.Tensor, shard: torch.Tensor, group: int, sizes: Sequence[int]
) -> Results:
    gathered = shard.new_empty((sum(sizes), shard.shape[1]))
    part = reduce.reduce("scatter", a, b, group_of(group), sizes=sizes, regather=(shard, gathered))
    return [part, gathered]


# A gather's backward pass: the scatter of `a @ b`, with the shards gathered again meanwhile.
scatter_and_regather = define(
    "scatter_and_regather",
    "(Tensor a, Tensor b, Tensor shard, int group, SymInt[] sizes) -> Tensor[]",
    _run_regather,
    _fake_regather,
    collective=True,
)
