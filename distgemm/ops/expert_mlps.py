"""What one rank's experts make of the tokens that it has, forward and backward. Nothing travels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..gemms.quantization import quantize
from ..runtime.group import Group
from ..spec.dtypes import is_fp8
from ..spec.epilogue import activate
from ..spec.quantized import Quantized
from ..spec.spec import Operand, Spec
from . import routed_gemm
from .routing import Routes

Tensors = Sequence[torch.Tensor]


class Experts(NamedTuple):
    """This rank's experts, which are those from `first` on of `total`.

    `activation` is the name of a gated one, or a function of each row of the inward products.
    """

    inward: Tensors  # [experts, features, hidden]: gate and up, or one that holds both
    down: torch.Tensor  # [experts, hidden, features]
    activation: str | Callable[..., torch.Tensor]
    total: int
    first: int = 0
    inward_biases: Tensors = ()
    down_bias: torch.Tensor | None = None
    scales: Tensors = ()  # of FP8 weights: a `b_scale` for each inward one, and for `down`
    input_scaling: str = ""

    def tensors(self) -> list[torch.Tensor]:
        down_bias = [] if self.down_bias is None else [self.down_bias]
        return [self.down, *self.inward, *self.inward_biases, *down_bias]

    def panels(self, tensors: Tensors) -> Tensors:
        """The inward weights or biases, as the activation takes their products."""
        is_joined = isinstance(self.activation, str) and len(tensors) == 1
        return tensors[0].tensor_split(2, 1) if is_joined else tensors

    def as_bs(self) -> Sequence[Operand]:
        """The inward panels, and then `down`."""
        bs = [weight.mT for weight in [*self.panels(self.inward), self.down]]
        if len(self.scales) == 0:
            return bs
        return [Quantized(b, scale) for b, scale in zip(bs, self.scales, strict=True)]

    def activate(self, products: Tensors) -> torch.Tensor:
        if isinstance(self.activation, str):
            return activate(self.activation, products[0]) * products[1]
        return self.activation(*products).to(products[0].dtype)


class Mlps:
    """The experts, and the routes to them. `indices` count all ranks' experts.

    Tokens and results have one type, which may be wider than the one that is multiplied. `record`
    applies a grouped GEMM where autograd or a compiler must see it.
    """

    def __init__(
        self,
        experts: Experts,
        routes: Routes,
        group: Group,
        record: Callable[[Spec, Tensors, None], Tensors] | None = None,
    ) -> None:
        self._experts, self._routes, self._group, self._record = experts, routes, group, record

    def _multiply(
        self,
        a: Operand,
        bs: Sequence[Operand],
        keeps: bool = False,
        tokens: str = "",
        **keywords: Any,
    ) -> Tensors:
        """As `routed_gemm.multiply`."""
        experts, routes = self._experts, self._routes
        if self._record is None:
            share = len(experts.down) / experts.total
            return routed_gemm.multiply(
                a, bs, routes, self._group, keeps=keeps, tokens=tokens, share=share, **keywords
            )
        if isinstance(a, Quantized):
            if tokens:
                values = routes.spread(a.values.view(torch.uint8)).view(a.values.dtype)
                a = Quantized(values, routes.spread_scales(a.scale))
        elif tokens:
            a = routes.spread(a)
        return self._record(*routed_gemm.described(a, bs, routes, keeps, keywords), None)

    def _one_hot(self, dtype: torch.dtype) -> torch.Tensor:
        """A product with it picks each route's bias, and its gradient needs no atomics."""
        own = self._routes.experts
        every = torch.arange(len(self._experts.down), dtype=own.dtype, device=own.device)
        return (own[:, None] == every).to(dtype)

    def _operand(self, x: torch.Tensor) -> Operand:
        """Rows as they are multiplied."""
        experts = self._experts
        return quantize(x, experts.input_scaling) if experts.scales else x.to(experts.down.dtype)

    def _inward(self, tokens: Operand, keeps: bool = False, **keywords: Any) -> Tensors:
        return self._multiply(tokens, self._experts.as_bs()[:-1], keeps, "a", **keywords)

    def _products(self, tokens: Operand, **keywords: Any) -> Tensors:
        experts, products = self._experts, self._inward(tokens, **keywords)
        if not experts.inward_biases:
            return products
        one_hot = self._one_hot(products[0].dtype)
        pairs = zip(products, experts.panels(experts.inward_biases), strict=True)
        return [torch.addmm(product, one_hot, bias.to(product.dtype)) for product, bias in pairs]

    def forward(
        self, x: torch.Tensor, weights: torch.Tensor, keeps: bool = False
    ) -> tuple[torch.Tensor, Tensors]:
        """The result, and with `keeps` the inward products."""
        experts = self._experts
        tokens = self._operand(x)
        keywords: dict[str, Any] = {"out_dtype": x.dtype} if experts.scales else {}
        weighs = self._record is None and routed_gemm.can_weigh(x.dtype, experts.down.dtype)
        # The first epilogue has fewer columns to weigh, if the activation is its own.
        weighing = {"weights": weights} if weighs else {}
        if isinstance(experts.activation, str) and not experts.inward_biases:
            keywords |= {"activation": experts.activation, **weighing}
            # An epilogue rounds FP8 products to bf16, so only then are the bits the same.
            if experts.input_scaling == "1x128" and x.dtype == torch.bfloat16:
                keywords["out_dtype"] = torch.float8_e4m3fn
            features, *products = self._inward(tokens, keeps, **keywords)
            keywords = {"out_dtype": x.dtype}
        else:
            products = [*self._products(tokens, **keywords)]
            features = experts.activate(products)
            keywords = {"out_dtype": x.dtype, **weighing}
        operand: Operand = features
        if is_fp8(features.dtype):
            operand = Quantized(features, products.pop())
        elif experts.scales:
            operand = self._operand(features)
        (results,) = self._multiply(operand, experts.as_bs()[-1:], **keywords)
        return self._routes.collect(results, None if weighs else weights), products if keeps else ()

    def _gradient_of(self, weight: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor) -> Any:
        """Of a weight as `[experts, features, hidden]`, and laid out like it to save a copy."""
        if weight.stride(1) == 1:
            return self._multiply(tokens.T, [rows], tokens="a")[0].mT
        return self._multiply(rows.T, [tokens], tokens="b")[0]

    def _through_activation(
        self, grad: torch.Tensor, products: Tensors, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """As `Routes.through_gate`, for any activation."""
        if isinstance(activation := self._experts.activation, str):
            return self._routes.through_gate(activation, grad, products, weights)
        with torch.enable_grad():
            leaves = [product.detach().requires_grad_() for product in products]
            features = self._experts.activate(leaves)
        weighted = features.detach().clone()
        of_weights = self._routes.weigh(grad, weighted, weights)
        first, *others = torch.autograd.grad(features, leaves, grad)
        return weighted, torch.cat([first, *others], 1) if others else first, of_weights

    def backward(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        kept: Tensors,
        grad: torch.Tensor,
        *,
        needs_x: bool,
        trains: bool,
    ) -> list[torch.Tensor | None]:
        """The gradients of `x` and `weights`, and of down, the inward weights and their biases."""
        experts, routes = self._experts, self._routes
        inward, biases = experts.inward, experts.inward_biases
        tokens, grad = x.to(experts.down.dtype), grad.to(experts.down.dtype)
        (of_features,) = self._multiply(grad, [experts.down], tokens="a")
        features, joined, of_weights = self._through_activation(
            of_features, kept or self._products(tokens), weights
        )
        of_x, of_experts = None, [None] * (1 + len(inward) + len(biases))
        if trains:
            of_experts = [self._gradient_of(experts.down.mT, grad, features).mT]
            parts = joined.tensor_split(len(inward), 1)
            of_experts += [
                self._gradient_of(w, tokens, p) for w, p in zip(inward, parts, strict=True)
            ]
        if trains and biases:
            is_own = (routes.experts < len(experts.down))[:, None]
            sums = self._one_hot(joined.dtype).T @ joined.where(is_own, 0)
            of_experts += sums.tensor_split(len(biases), 1)  # type: ignore[arg-type]
        if needs_x:
            both = torch.cat([*inward], 1) if len(inward) > 1 else inward[0]
            of_x = routes.collect(self._multiply(joined, [both], out_dtype=x.dtype)[0])
        return [of_x, of_weights, *of_experts]
