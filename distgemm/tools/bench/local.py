"""The contenders for a local GEMM: ours, and the ways to write it in eager torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...errors import DistGemmError
from ...functional import gemm, grouped_gemm
from ...ops.local import Gemm
from ...runtime.runtime import run_locally
from ...spec.epilogue import activate
from ...spec.spec import describe
from . import rivals
from .data import Data
from .rotation import rotated, rotating
from .timing import Contender

_Form = Callable[[torch.Tensor, torch.Tensor], Any]


def keywords_of(data: Data) -> dict[str, Any]:
    case = data.case
    given = {
        "alpha": None if case.alpha == 1 else case.alpha,
        "beta": case.beta or None,
        "c": data.c,
        "bias": data.bias,
        "activation": case.activation,
    }
    return {name: value for name, value in given.items() if value is not None}


def contenders(data: Data, backend: str | None = None) -> dict[str, Contender]:
    """`gemm` has no argument for a `backend`, so one that is named is called below it."""
    if not data.case.is_plain:
        return {"distgemm": _ours_in_form(data)} | rivals.contenders(data)
    operands, keywords = rotated(data.a, data.b), keywords_of(data)
    gated = data.case.gated
    if gated and data.bias is not None:
        keywords["bias"] = data.bias.chunk(2)

    def ours(a: torch.Tensor, b: torch.Tensor) -> Any:
        panels = b.chunk(2, -1) if gated else b
        if backend is None:
            return gemm(a, panels, **keywords)
        return run_locally(Gemm, *describe("gemm", a, panels, keywords, {}), backend)[0]

    forms = {"distgemm": ours} | _torch_forms(data)
    return {name: rotating(form, operands) for name, form in forms.items()}


def _ours_in_form(data: Data) -> Contender:
    operation: Callable[..., Any] = gemm
    if data.case.groups:
        if data.a.is_cuda and torch.cuda.get_device_capability(data.device) != (9, 0):
            raise DistGemmError("--groups needs a Hopper GPU: on others no graph can hold the call")
        operation = functools.partial(grouped_gemm, offs=data.offsets)
    return rotating(
        lambda a, b, a_scale, b_scale: operation(a, b, a_scale=a_scale, b_scale=b_scale),
        rotated(*data.arguments),
    )


def _torch_forms(data: Data) -> dict[str, _Form]:
    case, c, bias = data.case, data.c, data.bias

    def linear(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = bias) -> torch.Tensor:
        fused = torch.addmm if a.dim() == 2 else torch.baddbmm
        if c is not None:
            product = fused(c, a, b, beta=case.beta, alpha=case.alpha)
            return product if bias is None else product.add_(bias)
        if bias is not None:
            return fused(bias, a, b, alpha=case.alpha)
        return a @ b if case.alpha == 1 else fused(a.new_empty(()), a, b, beta=0, alpha=case.alpha)

    def gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return F.silu(gate).mul_(up)

    if case.gated:
        halves = (None, None) if bias is None else bias.chunk(2)
        return {
            "torch": lambda a, b: gate(*linear(a, b).chunk(2, -1)),
            "torch, two GEMMs": lambda a, b: gate(*map(linear, (a, a), b.chunk(2, -1), halves)),
        }
    forms: dict[str, _Form] = {"torch": lambda a, b: activate(case.activation, linear(a, b))}
    # cuBLASLt's own gelu is the tanh form, which is another function.
    if case.activation == "relu" and bias is not None and c is None and case.batches == 1:
        forms["torch, fused"] = lambda a, b: torch._addmm_activation(bias, a, b, alpha=case.alpha)
    return forms
