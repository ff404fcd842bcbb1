"""What torch offers for FP8, sparse and grouped products."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch

from .data import Data
from .rotation import rotated, rotating
from .timing import Contender

_Maker = Callable[[Data], Contender]

PER_TENSOR_NOTE = "torch multiplies the same FP8 values with a scale for each tensor, not in blocks"


def contenders(data: Data) -> dict[str, Contender]:
    """Adds to the data's notes whatever makes the comparison less direct."""
    found = {}
    for name, (label, make) in _libraries(data).items() if _has_libraries(data) else ():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that these are deprecated, or prototypes
                contender = make(data)
                with _as_in_a_graph(data.device):
                    contender(0)
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0][:200]
            data.notes.append(f"{label} is left out: {reason}")
        else:
            found[name] = contender
    if not found:
        found["torch"] = _plain(data)
        data.notes.append("torch multiplies plain dense matrices")
    elif data.case.scaling is not None and data.case.groups and data.case.scaling != "row":
        data.notes.append("torch multiplies the same FP8 values with a scale for each row")
    elif data.case.scaling == "block":
        data.notes.append(PER_TENSOR_NOTE)
    if data.case.sparse:
        found["dense"] = _plain(data)
    return found


def _has_libraries(data: Data) -> bool:
    return data.device.type == "cuda"


def _libraries(data: Data) -> dict[str, tuple[str, _Maker]]:
    case = data.case
    if case.sparse:
        return {
            "torch": ("cuSPARSELt", functools.partial(_sparse_mm, transposed=False)),
            "torch, transposed": (
                "cuSPARSELt with a transposed result",
                functools.partial(_sparse_mm, transposed=True),
            ),
        }
    if not case.groups:
        return {"torch": ("torch._scaled_mm", _scaled_mm)}
    if case.scaling is None:
        return {"torch": ("torch._grouped_mm", _grouped_mm)}
    return {"torch": ("torch._scaled_grouped_mm", _scaled_grouped_mm)}


@contextlib.contextmanager
def _as_in_a_graph(device: torch.device) -> Iterator[None]:
    """Some forms read their offsets on the host. That must raise here, not spoil a capture."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        yield


def _scaled_mm(data: Data) -> Contender:
    factors = data.factors.per_tensor() if data.case.scaling == "block" else data.factors
    # Fast accumulation is over ten times less accurate than our kernel.
    form = functools.partial(torch._scaled_mm, out_dtype=data.dtype, use_fast_accum=False)
    return rotating(form, rotated(*factors))


def _grouped_mm(data: Data) -> Contender:
    form = functools.partial(torch._grouped_mm, offs=data.offsets)
    return rotating(form, rotated(data.a, data.b))


def _scaled_grouped_mm(data: Data) -> Contender:
    case = data.case
    a, b, a_scale, b_scale = data.factors.per_tensor() if case.scaling == "block" else data.factors
    assert a_scale is not None
    assert b_scale is not None
    of_rows = a_scale.expand(case.m, 1).contiguous().view(case.m)
    of_columns = b_scale.expand(case.groups, 1, case.n).contiguous().view(case.groups, case.n)
    form = functools.partial(
        torch._scaled_grouped_mm, offs=data.offsets, out_dtype=data.dtype, use_fast_accum=False
    )
    return rotating(form, rotated(a, b, of_rows, of_columns))


def _sparse_mm(data: Data, *, transposed: bool) -> Contender:
    """cuSPARSELt computes `weight @ a.T`."""
    operands = torch._cslt_compress(data.b.mT), data.a.mT
    fastest = torch._cslt_sparse_mm_search(*operands, transpose_result=transposed)
    form = functools.partial(torch._cslt_sparse_mm, transpose_result=transposed, alg_id=fastest)
    return rotating(form, rotated(*operands))


def _plain(data: Data) -> Contender:
    """The operands are decoded beforehand, and the groups' sizes are known to the host."""
    # Most CPUs are a hundred times slower in 16 bits.
    operands = rotated(*data.factors.decoded(data.dtype if data.a.is_cuda else torch.float32))
    return rotating(data.multiply, operands)
