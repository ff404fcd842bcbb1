"""The contenders for a local GEMM: ours, and the ways to write it in torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...errors import DistGemmError
from ...functional import gemm, grouped_gemm
from ...ops.local import Gemm
from ...runtime.runtime import run_locally
from ...spec.epilogue import activate
from ...spec.spec import describe
from . import rivals
from .case import COMPILED, ORDINARY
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


def _gemm_on(backend: str | None, a: Any, b: Any, invariant: bool = False, **keywords: Any) -> Any:
    """`gemm` has no argument for a `backend`, so one that is named is called below it."""
    if backend is None:
        return gemm(a, b, invariant=invariant, **keywords)
    call = describe("gemm", a, b, keywords | {"invariant": invariant}, {})
    return run_locally(Gemm, *call, backend)[0]


def contenders(data: Data, backend: str | None = None) -> dict[str, Contender]:
    if not data.case.is_plain:
        return {"distgemm": _ours_in_form(data, backend)} | rivals.contenders(data)
    operands, keywords = rotated(data.a, data.b), keywords_of(data)
    gated = data.case.gated
    if gated and data.bias is not None:
        keywords["bias"] = data.bias.chunk(2)

    def ours(a: torch.Tensor, b: torch.Tensor, invariant: bool = data.case.invariant) -> Any:
        return _gemm_on(backend, a, b.chunk(2, -1) if gated else b, invariant, **keywords)

    forms: dict[str, _Form] = {"distgemm": ours}
    if data.case.invariant:
        forms[ORDINARY] = functools.partial(ours, invariant=False)
    return {name: rotating(form, operands) for name, form in (forms | _torch_forms(data)).items()}


def _ours_in_form(data: Data, backend: str | None) -> Contender:
    operation: Callable[..., Any] = functools.partial(_gemm_on, backend)
    if data.case.groups:
        is_hopper = data.a.is_cuda and torch.cuda.get_device_capability(data.device) == (9, 0)
        if backend == "portable" or (data.a.is_cuda and not is_hopper):
            raise DistGemmError("--groups needs the hopper backend: no graph can hold another's")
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
        return activate(case.activation, gate).mul_(up)

    def finish(product: torch.Tensor) -> torch.Tensor:
        return gate(*product.chunk(2, -1)) if case.gated else activate(case.activation, product)

    forms: dict[str, _Form] = {"torch": lambda a, b: finish(linear(a, b))}
    if case.gated:
        halves = (None, None) if bias is None else bias.chunk(2)
        forms["torch, two GEMMs"] = lambda a, b: gate(*map(linear, (a, a), b.chunk(2, -1), halves))
    if case.activation and data.a.is_cuda:
        try:
            compiled = _compiled(finish, linear(data.a, data.b))
            forms[COMPILED] = lambda a, b: compiled(linear(a, b))
        except torch._dynamo.exc.ShortenTraceback as error:  # no Triton or no C compiler
            data.notes.append(f"torch.compile failed: {str(error).splitlines()[0]}")
    # cuBLASLt's own gelu is the tanh form, which is another function.
    if case.activation == "relu" and bias is not None and c is None and case.batches == 1:
        forms["torch, fused"] = lambda a, b: torch._addmm_activation(bias, a, b, alpha=case.alpha)
    return forms


def _compiled(
    function: Callable[[torch.Tensor], torch.Tensor], example: torch.Tensor
) -> Callable[[torch.Tensor], torch.Tensor]:
    torch.compiler.reset()  # or earlier cases would use up the function's recompilations
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    compiled(example)
    return compiled
