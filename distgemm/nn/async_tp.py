"""Runs torch's fused tensor-parallel operations, `torch.ops.symm_mem.fused_*`, on distgemm.

Inductor asserts that results have the strides of torch's fallbacks, so these keep to them.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import ProcessGroup, _symmetric_memory

from .. import functional
from ..runtime.group import Group, init

# A library that is collected takes its kernels with it, and callers need not keep the handle.
_active: set["AsyncTPHandle"] = set()


class AsyncTPHandle:
    """Undoes `replace_async_tp`, by `remove()` or at the end of a `with` block.

    `groups` has the distgemm group of each process group and device that the operations have met.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.groups: dict[tuple[ProcessGroup, torch.device], Group] = {}
        self._options = options
        self._undo = contextlib.ExitStack()
        library = torch.library.Library("symm_mem", "IMPL")  # type: ignore[no-untyped-call]
        self._undo.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, (operation, position) in _OPERATIONS.items():
                kernel = functools.partial(self._run, operation, position)
                for device in ("CPU", "CUDA"):
                    library.impl(name, kernel, device, allow_override=True)  # type: ignore[no-untyped-call]
        _active.add(self)

    def _run(
        self, operation: Callable[..., Any], position: int, *arguments: Any, **keywords: Any
    ) -> Any:
        device = arguments[0].device
        key = _resolve_process_group(arguments[position]), device
        if key not in self.groups:
            with torch.inference_mode(False):  # the group outlives this call
                group = init(process_group=key[0], device=device, **self._options)
            self.groups[key] = self._undo.enter_context(group)
        others = *arguments[:position], *arguments[position + 1 :]
        # torch's own kernels neither cast nor record gradients.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return operation(self.groups[key], *others, **keywords)

    def remove(self) -> None:
        """Closes the groups, and gives the operations back to torch."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *ending: Any) -> None:
        _active.discard(self)
        self.groups.clear()
        self._undo.__exit__(*ending)


def replace_async_tp(*, timeout: float = 300, backend: str | None = None) -> AsyncTPHandle:
    """Makes torch's four `torch.ops.symm_mem.fused_*` operations run on distgemm.

    Every rank must call this. A process group gets its distgemm group, with these arguments of
    `init`, at its first operation.
    """
    return AsyncTPHandle({"timeout": timeout, "backend": backend})


def _all_gather_matmul(
    group: Group,
    a: Tensor,
    bs: list[Tensor],
    dim: int,
    *,
    return_A: bool = True,  # noqa: N803
) -> tuple[Tensor | None, list[Tensor]]:
    with _refusing(group):
        along_k = _check_dim("gather_dim", dim, a) == a.dim() - 1
    # Except along K, the results have the gathered dimension outermost in memory.
    moved = 0 if along_k else dim
    outcome = functional.all_gather_gemm(
        a.movedim(moved, 0), bs, group, -1 if along_k else 0, return_gathered=return_A
    )
    gathered, results = outcome if return_A else (None, outcome)
    results = [result.movedim(0, moved) for result in results]
    return None if gathered is None else gathered.movedim(0, moved), results


def _all_gather_scaled_matmul(
    group: Group,
    a: Tensor,
    bs: list[Tensor],
    a_scale: Tensor,
    b_scales: list[Tensor],
    dim: int,
    biases: list[Tensor | None],
    result_scales: list[Tensor | None],
    out_dtypes: list[Any],
    _use_fast_accum: list[bool],
) -> tuple[Tensor, list[Tensor]]:
    with _refusing(group):
        if _check_dim("gather_dim", dim, a) == a.dim() - 1:
            raise ValueError("gather_dim cannot be the last dimension of an FP8 A")
        if not len(bs) == len(result_scales) == len(out_dtypes):
            raise ValueError("Bs, result_scales and out_dtypes must be equally long")
        given = _symmetric_memory._maybe_convert_scalar_types_to_dtypes(out_dtypes)
        dtypes = [_result_dtype(a, *pair) for pair in zip(given, result_scales, strict=True)]
        mode = _symmetric_memory._check_and_verify_fp8_all_gather_scale_mode(
            a, a_scale, dim, group.size
        )
    if mode.name == "ROW_WISE_REPLICATED":
        a_scale = group.shard(a_scale, dim)  # distgemm sends each row with its scale
    (gathered, _), results = functional.all_gather_gemm(
        a.movedim(dim, 0),
        bs,
        group,
        return_gathered=True,
        a_scale=a_scale if mode.name == "TENSOR_WISE" else a_scale.movedim(dim, 0),
        b_scale=b_scales,
        bias=[None if bias is None else bias.float() for bias in biases],
        out_dtype=_computed_in(dtypes),
    )
    results = [_cast(*pair).movedim(0, dim) for pair in zip(results, dtypes, strict=True)]
    return gathered.movedim(0, dim), results


def _matmul_reduce_scatter(group: Group, a: Tensor, b: Tensor, reduce_op: str, dim: int) -> Tensor:
    with _refusing(group):
        alpha = _weight_of_a_rank(reduce_op, group)
    return functional.gemm_reduce_scatter(a, b, group, dim, alpha=alpha)


def _scaled_matmul_reduce_scatter(
    group: Group,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    reduce_op: str,
    dim: int,
    _dim_after_reshape: int,
    output_shape: list[int] | None,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    _use_fast_accum: bool = False,
) -> Tensor:
    """`a` may have been flattened. `output_shape` is the whole product's, and `dim` indexes it."""
    with _refusing(group):
        alpha, dtype = (
            _weight_of_a_rank(reduce_op, group),
            _result_dtype(a, out_dtype, result_scale),
        )
        rows = torch.Size(output_shape or a.shape)[:-1]
        if rows.numel() != a.shape[:-1].numel():
            raise ValueError(f"output_shape is {output_shape}, but A has shape {tuple(a.shape)}")
        if a_scale.numel() != 1:
            if a_scale.shape[:-1] != a.shape[:-1]:
                raise ValueError(f"A_scale has shape {tuple(a_scale.shape)}, not one for each row")
            a_scale = a_scale.reshape(*rows, a_scale.shape[-1])
        a = a.reshape(*rows, a.shape[-1])
        along_n = _check_dim("scatter_dim", dim, a) == a.dim() - 1
    if bias is not None:
        # torch adds each rank's bias before the reduction, and distgemm adds one after it.
        bias = alpha * functional.all_reduce(bias.float(), group)
        bias = group.shard(bias) if along_n else bias
    computed = _computed_in([dtype])
    result = functional.gemm_reduce_scatter(
        a,
        b,
        group,
        dim,
        reduce_dtype=None if computed == torch.bfloat16 else torch.float32,
        a_scale=a_scale,
        b_scale=b_scale,
        alpha=alpha,
        bias=bias,
        out_dtype=computed,
    )
    return _cast(result, dtype)


# Each with the position of `group_name` among torch's arguments.
_OPERATIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "fused_all_gather_matmul": (_all_gather_matmul, 3),
    "fused_all_gather_scaled_matmul": (_all_gather_scaled_matmul, 5),
    "fused_matmul_reduce_scatter": (_matmul_reduce_scatter, 4),
    "fused_scaled_matmul_reduce_scatter": (_scaled_matmul_reduce_scatter, 7),
}


@contextlib.contextmanager
def _refusing(group: Group) -> Iterator[None]:
    """Raises a bad argument on the other ranks too, which would otherwise wait for this one."""
    try:
        yield
    except ValueError as error:
        group.runtime.reject(error)


def _check_dim(name: str, dim: int, a: Tensor) -> int:
    if not -a.dim() <= dim < a.dim():
        raise ValueError(f"{name} is {dim}, but there are {a.dim()} dimensions")
    return dim % a.dim()


def _weight_of_a_rank(reduce_op: str, group: Group) -> float:
    if reduce_op not in ("sum", "avg"):
        raise ValueError(f"reduce_op must be 'sum' or 'avg', not {reduce_op!r}")
    return 1.0 if reduce_op == "sum" else 1 / group.size


def _result_dtype(a: Tensor, dtype: torch.dtype | None, scale: Tensor | None) -> torch.dtype:
    """As in `torch._scaled_mm`, which has a use for `scale` only if the result is FP8."""
    dtype = dtype or a.dtype
    if scale is not None and dtype.itemsize == 1:
        raise ValueError("an FP8 result cannot have a result_scale; fold it into B's scale")
    return dtype


def _computed_in(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """One call has one dtype, from which each result must be rounded only once."""
    return dtypes[0] if len(set(dtypes)) == 1 and dtypes[0].itemsize > 1 else torch.float32


def _cast(result: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize == 1:
        result.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)  # as cuBLAS does
    return result.to(dtype)
