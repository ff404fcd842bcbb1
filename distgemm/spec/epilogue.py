"""What follows a product: activation(alpha * product + beta * c + bias)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .activations import ACTIVATIONS
from .encoding import PLAIN, Encoding
from .leaves import Leaves, add_columns, add_pairwise, widened


def activate(activation: str | None, values: torch.Tensor) -> torch.Tensor:
    """For a gated activation, `values` are the gate's."""
    name, _, options, squared = ACTIVATIONS[activation].function
    values = getattr(F, name)(values, **options) if name else values
    return values.square() if squared else values


class Epilogue(NamedTuple):
    """`biases` is empty or has an entry for each `b`.

    If it is gated, the outputs are the result and, if they are kept, the two pre-activations.
    `amax` is raised to the results' largest magnitude. `encoding` and `leaves` go wherever the
    product does.
    """

    alpha: float = 1.0
    beta: float = 1.0
    c: torch.Tensor | None = None
    biases: tuple[torch.Tensor | None, ...] = ()
    activation: str | None = None
    amax: torch.Tensor | None = None
    encoding: Encoding = PLAIN
    leaves: Leaves | None = None
    out_scale: torch.Tensor | None = None  # receives the 1x128 scales of an FP8 result
    row_weights: torch.Tensor | None = None  # with groups of rows: they multiply the result

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation].gated

    @property
    def is_identity(self) -> bool:
        unscaled = self.alpha == 1 and self.c is None and not self.biases
        return unscaled and self.activation is None and self.amax is self.row_weights is None

    def of_partials(self) -> "Epilogue":
        """For a reduction's products. The rest follows their sum."""
        return Epilogue(encoding=self.encoding, leaves=self.leaves)

    def of_panels(self, indices: Sequence[int]) -> "Epilogue":
        """For some of the `b`."""
        biases = tuple(self.biases[index] for index in indices if self.biases)
        return self._replace(biases=biases, encoding=self.encoding.of_panels(indices))

    def within(self, rows: slice, columns: slice) -> "Epilogue":
        """The epilogue of one part of the result."""
        return self._replace(
            c=None if self.c is None else self.c[rows, columns],
            biases=tuple(None if bias is None else bias[columns] for bias in self.biases),
            encoding=self.encoding.within(rows, columns),
            out_scale=None if self.out_scale is None else self.out_scale[rows],  # of whole rows
        )

    def apply(self, products: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Finishes fp32 products with torch's operations, overwriting them."""
        if self.leaves:
            products = [widened(self.leaves.round(product)) for product in products]
        for index, product in enumerate(products):
            if self.alpha != 1:
                product.mul_(self.alpha)
            if self.biases and (bias := self.biases[index]) is not None:
                product.add_(bias)
            if self.c is not None:
                product.add_(self.c, alpha=self.beta)
        if self.gated:
            gate, up = products
            results = [activate(self.activation, widened(gate)) * up, gate, up]
        elif self.activation:
            results = [activate(self.activation, widened(product)) for product in products]
        else:
            results = [*products]
        if self.row_weights is not None:
            results[0].mul_(self.row_weights[:, None])
        for output, result in zip(outputs, results, strict=False):
            output.copy_(result)
        if self.amax is not None:
            for output in outputs[: 1 if self.gated else None]:
                self.amax.copy_(torch.maximum(self.amax, output.abs().amax().float()))

    def apply_to_sum(self, layers: torch.Tensor, output: torch.Tensor) -> None:
        """Adds the layers in fp32."""
        if self.leaves:
            self.apply([add_pairwise(layers.to(torch.float32, copy=True).unbind())], [output])
            return
        first, *others = layers
        total = first.to(torch.float32, copy=True)
        for layer in others:
            total += layer
        self.apply([total], [output])


class Norm(NamedTuple):
    """An RMS norm of each row of the rounded result."""

    weight: torch.Tensor
    eps: float
    output: torch.Tensor
    invariant: bool = False
    scale: torch.Tensor | None = None  # receives the 1x128 scales of an FP8 output

    def apply(self, result: torch.Tensor) -> None:
        if not self.invariant:
            self.output.copy_(rms_norm(result, self.weight, self.eps))
            return
        wide = widened(result)
        scale = torch.rsqrt(add_columns(wide * wide) / wide.shape[-1] + self.eps)
        self.output.copy_(wide * scale * self.weight)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """In fp32, rounded once."""
    if weight.dtype == x.dtype and x.is_cuda:
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


IDENTITY = Epilogue()
