"""The experts' grouped GEMM, which reads tokens where they lie and applies the router's weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..runtime.call import Agreed
from ..runtime.group import Group
from ..runtime.runtime import run_locally
from ..spec.dtypes import name_of
from ..spec.encoding import Indexed
from ..spec.frame import Frame
from ..spec.matrices import Matrices
from ..spec.quantized import Quantized, unpack
from ..spec.spec import Operand, Spec, describe
from .local import GroupedGemm
from .routing import Routes

Tensors = Sequence[torch.Tensor]


class _RoutedGemm(GroupedGemm):
    """Leaves the rows of other ranks' routes unwritten. `sizes` is how many others are likely."""

    any_dtype = "offs", "a_indices", "b_indices"

    def check(self) -> None:
        assert self.spec.sizes is not None
        indexed = None
        if (indices := self.single("b_indices")) is not None:
            indexed = Indexed("b", self.bs[0], indices)
            self.bs = [_stand_in(indexed)]
        elif (indices := self.single("a_indices")) is not None:
            is_transposed = self.bs[0].dim() == 2
            indexed = Indexed("a", self.a.T if is_transposed else self.a, indices)
            self.a = _stand_in(indexed).T if is_transposed else _stand_in(indexed)
        super().check()
        self.encoding = self.encoding._replace(
            likely_rows=self.spec.sizes[0], indexed=indexed if self.a.shape[-1] else None
        )

    def bind(
        self,
        frame: Frame,
        agreed: Agreed | None,
        aliased: tuple[bool, ...],
        execute: Callable[[Matrices], None],
    ) -> list[torch.Tensor]:
        def weighted(matrices: Matrices) -> None:
            epilogue = matrices.epilogue._replace(row_weights=self.single("row_weights"))
            execute(matrices._replace(epilogue=epilogue))

        return super().bind(frame, agreed, aliased, weighted)


def _stand_in(indexed: Indexed) -> torch.Tensor:
    return indexed.rows.as_strided((len(indexed.indices), indexed.rows.shape[1]), (0, 0))


def can_weigh(*dtypes: torch.dtype) -> bool:
    """A weighted term may leave fp16's range though its sum does not, so that sum weighs them."""
    return torch.float16 not in dtypes


def described(
    a: Operand,
    bs: Sequence[Operand],
    routes: Routes,
    keeps: bool,
    keywords: dict[str, Any],
    others: Sequence[tuple[str, torch.Tensor]] = (),
) -> tuple[Spec, list[torch.Tensor]]:
    """Without `others` it is a call of the public `grouped_gemm`."""
    b, options = bs if len(bs) > 1 else bs[0], {"return_preactivations": keeps}
    if isinstance(a, Quantized):
        a, b, keywords = unpack(a, b, keywords)
    return describe("grouped_gemm", a, b, keywords, options, [("offs", routes.ends), *others])


def multiply(
    a: Operand,
    bs: Sequence[Operand],
    routes: Routes,
    group: Group,
    *,
    keeps: bool = False,
    tokens: str = "",
    weights: torch.Tensor | None = None,
    share: float = 1,
    **keywords: Any,
) -> Tensors:
    """With a group for each expert, on the ranks' backend and SMs.

    The operand that `tokens` names, "a" or "b", runs over the tokens where it would over their
    routes. `weights` are fp32 and `[tokens, top_k]`, and multiply the result's rows. This rank is
    likely to serve that `share` of the routes.
    """
    others = [(f"{tokens}_indices", routes.tokens)] if tokens else []
    if weights is not None:
        others.append(("row_weights", routes.sort(weights)))
    spec, tensors = described(a, bs, routes, keeps, keywords, others)
    spec = spec._replace(sizes=(max(1, int(share * len(routes.tokens))),))
    backend = group.runtime.backend_for(name_of(tensors[0].dtype), "rows")
    return run_locally(_RoutedGemm, spec, tensors, backend, group.runtime.transport.sms)
