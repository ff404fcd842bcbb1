"""What follows a product: activation(alpha * product + beta * c + bias)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .encoding import PLAIN, Encoding

ELEMENTWISE: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda values: values,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
}


class Epilogue(NamedTuple):
    """`biases` is empty or has an entry for each `b`.

    With swiglu the outputs are the result and, if they are kept, the two pre-activations.
    `amax` is raised to the results' largest magnitude. `encoding` goes wherever the product does.
    """

    alpha: float = 1.0
    beta: float = 1.0
    c: torch.Tensor | None = None
    biases: tuple[torch.Tensor | None, ...] = ()
    activation: str | None = None
    amax: torch.Tensor | None = None
    encoding: Encoding = PLAIN

    @property
    def is_identity(self) -> bool:
        unscaled = self.alpha == 1 and self.c is None and not self.biases
        return unscaled and self.activation is None and self.amax is None

    def layout(self) -> tuple[object, ...]:
        """What a prepared launch depends on."""
        terms = (self.c, self.amax, *self.biases)
        described = [None if t is None else (t.dtype, t.stride()) for t in terms]
        return (self.activation, self.encoding.layout(), *described)

    def of_partials(self) -> "Epilogue":
        """For a reduction's products. The rest follows their sum."""
        return Epilogue(encoding=self.encoding)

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
        )

    def apply(self, products: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Finishes fp32 products with torch's operations, overwriting them."""
        for index, product in enumerate(products):
            if self.alpha != 1:
                product.mul_(self.alpha)
            if self.c is not None:
                product.add_(self.c, alpha=self.beta)
            if self.biases and (bias := self.biases[index]) is not None:
                product.add_(bias)
        if self.activation == "swiglu":
            gate, up = products
            results = [F.silu(gate) * up, gate, up]
        else:
            results = [ELEMENTWISE[self.activation](product) for product in products]
        for output, result in zip(outputs, results, strict=False):
            output.copy_(result)
        if self.amax is not None:
            for output in outputs[: 1 if self.activation == "swiglu" else None]:
                self.amax.copy_(torch.maximum(self.amax, output.abs().amax().float()))


IDENTITY = Epilogue()
